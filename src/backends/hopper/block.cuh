// What the forward and backward kernels have in common: a persistent block of one producer warpgroup, which moves
// data, and two math warpgroups.
#pragma once

#include <cstdint>

#include "backends/gpu/launch.cuh"
#include "plan/cell.h"
#include "ptx/tma.cuh"
#include "tile/pipeline.cuh"
#include "tile/product.cuh"

namespace anymask::hopper {

using planning::kCell;
using planning::Major;

inline constexpr int kProducerWarps = 4, kMathWarps = 8;
inline constexpr int kMathThreads = 32 * kMathWarps, kThreads = 32 * kProducerWarps + kMathThreads;
/// What the three warpgroups may divide among them, in registers for each thread.
inline constexpr int kRegisters = 504;
inline constexpr int kSharedBytes = 227 * 1024;
inline constexpr int kSlabColumns = 64;

/// A tensor [B, H, L, dim] for TMA, whose boxes are some rows of one slab.
struct HeadsMap {
  ptx::TensorMap<4> map;
  /// 0 along an axis that broadcasts, which TMA knows as one of size 1.
  int batch_step, head_step;

  static HeadsMap of(Tensor tensor, int box_rows) {
    const int batch_step = tensor.strides[0] != 0, head_step = tensor.strides[1] != 0;
    if (batch_step == 0) tensor.shape[0] = 1;
    if (head_step == 0) tensor.shape[1] = 1;
    return {ptx::make_tensor_map<4>(tensor, {1, 1, box_rows, 128 / size_of(tensor.dtype)}, ptx::Swizzle::k128),
            batch_step, head_step};
  }

  /// Loads one box for each slab of the tile, into its rows from `row` on.
  template <class Tile>
  ANYMASK_DEVICE void load(Tile& tile, int row, int batch, int head, int token, ptx::Barrier& barrier) const {
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += Tile::kSlabColumns) {
      ptx::load_box(tile.bytes + Tile::plain_offset(row, column), map,
                    {batch * batch_step, head * head_step, token, column}, barrier);
    }
  }
};

/// Where a warp's 16 rows go in a tensor.
struct Destination {
  const HeadsMap& tensor;
  int batch, head, token, column;
};

/// Scales a warp's rows, rounds them into its own rows of a tile, and has TMA store them from there. No other warp is
/// involved. The tile must not be reused before `wait_for_stores`.
template <int kColumns, class Tile>
ANYMASK_DEVICE void store_rows(const Destination& to, Tile& tile, int row, int column, const float* values,
                               const float (&factor)[2]) {
  tile::write_scaled_rows<kColumns>(tile, row, column, values, factor);
  ptx::publish_shared_writes();
  __syncwarp();
  if (ptx::elect()) {
#pragma unroll
    for (int slab = 0; slab < kColumns; slab += kSlabColumns) {
      ptx::store_box(to.tensor.map, {to.batch, to.head, to.token, to.column + slab},
                     tile.bytes + Tile::plain_offset(row, column + slab));
    }
    ptx::commit_stores();
  }
  __syncwarp();
}

ANYMASK_DEVICE void wait_for_stores() {
  ptx::wait_for_store_sources();
  __syncwarp();
}

/// Whether some of a cell's tokens are in the tensor but not live.
ANYMASK_DEVICE bool has_dead_tokens(Range tokens, Range live, int length) {
  tokens = tokens & Range{0, length};
  return !tokens.empty() && (tokens.begin < live.begin || tokens.end > live.end);
}

/// A warp zeroes the rows that are not live, among `count` of a tile from `first` on. `live` counts from there too.
template <class Tile>
ANYMASK_DEVICE void zero_dead_rows(Tile& tile, int first, int count, Range live) {
  constexpr int kChunks = Tile::kRowBytes / 16;
  live = live & Range{0, count};
  const int lane = ptx::lane();
#pragma unroll 1
  for (int dead = lane / kChunks; dead < count - live.size(); dead += 32 / kChunks) {
    const int row = dead < live.begin ? dead : dead + live.size();
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += kSlabColumns) {
      const uint32_t start = ptx::shared_address(&tile) + Tile::plain_offset(first + row, column);
      ptx::zero_shared_chunk(start + lane % kChunks * 16);
    }
  }
}

/// A producer warp's way to fill a stage. A weight of 0 times NaN is NaN, so rows outside the live extent must be
/// zeroed, not just masked. A stage that has some lands on a barrier of the warp's own and is then handed over.
class Filler {
 public:
  ANYMASK_DEVICE explicit Filler(ptx::Barrier& landed) : landed_(landed) {}

  template <class Load, class Trim>
  ANYMASK_DEVICE void fill(ptx::Barrier& full, uint32_t bytes, bool has_dead_rows, Load load, Trim trim) {
    ptx::Barrier& target = has_dead_rows ? landed_ : full;
    if (ptx::elect()) {
      target.arrive_expecting(bytes);
      load(target);
    }
    if (!has_dead_rows) return;
    landed_.wait(parity_);
    parity_ ^= 1;
    trim();
    ptx::publish_shared_writes();
    __syncwarp();
    if (ptx::elect()) full.arrive();
  }

 private:
  ptx::Barrier& landed_;
  uint32_t parity_ = 0;
};

/// `Kernel` has the types Params and Shared, the number kProducerRegisters, and the functions prepare, produce and
/// compute.
template <class Kernel>
__global__ __launch_bounds__(kThreads, 1) void run_block(const __grid_constant__ typename Kernel::Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  // The shuffle keeps the address in a register; the compiler would otherwise work it out again in every turn.
  const uint32_t address = ptx::uniform(ptx::shared_address(memory));
  __builtin_assume(address % 1024 == 0);
  auto& shared = *static_cast<typename Kernel::Shared*>(__cvta_shared_to_generic(address));
  if (threadIdx.x == 0) {
    Kernel::prepare(params, shared);
    ptx::publish_shared_writes();
  }
  __syncthreads();
  const int warp = ptx::warp();
  if (warp < kProducerWarps) {
    ptx::shrink_registers<Kernel::kProducerRegisters>();
    Kernel::produce(params, shared, warp);
  } else {
    ptx::grow_registers<(kRegisters - Kernel::kProducerRegisters) / 2>();
    Kernel::compute(params, shared, warp - kProducerWarps);
  }
}

template <class Kernel>
void launch_blocks(const Executor& executor, int blocks, const typename Kernel::Params& params) {
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  static_assert(kBytes <= kSharedBytes);
  gpu::launch<run_block<Kernel>>(executor, blocks, kThreads, kBytes, params);
}

}  // namespace anymask::hopper
