// What the forward and backward kernels have in common: a persistent block of one producer warpgroup, which moves
// data, and one or two math warpgroups.
#pragma once

#include <cstdint>

#include "gpu/common/launch.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/tile/pipeline.cuh"
#include "gpu/tile/warpgroup_gemm.cuh"
#include "mask/token_permutation.h"
#include "plan/mask_tile.h"

namespace anymask::hopper {

using planning::kCell;
using planning::Major;

inline constexpr int kGroupWarps = 4, kGroupThreads = 32 * kGroupWarps;
inline constexpr int kSlabColumns = 64;

struct BlockShape {
  int producer_registers;
  int math_groups = 2;
  /// How many such blocks share a multiprocessor.
  int neighbours = 1;

  ANYMASK_HD constexpr int math_warps() const { return math_groups * kGroupWarps; }
  ANYMASK_HD constexpr int threads() const { return (math_groups + 1) * kGroupThreads; }
  ANYMASK_HD constexpr int shared_bytes() const { return (228 / neighbours - 1) * 1024; }

  /// Threads start with equal shares of the registers, and the producers then give theirs up.
  ANYMASK_HD constexpr int math_registers() const {
    const int at_start = 64 * 1024 / (neighbours * threads()) / 8 * 8;
    return (at_start * (math_groups + 1) - producer_registers) / math_groups;
  }
};

/// A tensor [B, H, L, dim] for TMA, whose boxes are some rows of one slab. TMA knows its tokens as a grid, so that a
/// box may be a patch.
struct HeadsMap {
  ptx::TensorMap<5> map;
  /// 0 along an axis that broadcasts, which TMA knows as one of size 1.
  int batch_step, head_step;
  mask::Patches patches;

  static HeadsMap of(const Tensor& tensor, int box_rows, mask::Patches patches = {}) {
    const int batch_step = tensor.strides[0] != 0, head_step = tensor.strides[1] != 0;
    Tensor grid = tensor.unsqueeze(2);
    if (batch_step == 0) grid.shape[0] = 1;
    if (head_step == 0) grid.shape[1] = 1;
    if (patches) {
      grid.shape[2] = tensor.shape[2] / patches.width(), grid.strides[2] = tensor.strides[2] * patches.width();
      grid.shape[3] = patches.width();
    }
    const int across = patches ? mask::Patches::kSide : box_rows, columns = 128 / size_of(tensor.dtype);
    return {ptx::make_tensor_map<5>(grid, {1, 1, box_rows / across, across, columns}, ptx::Swizzle::k128), batch_step,
            head_step, patches};
  }

  struct Box {
    int batch, head, y, x;
  };

  /// A loader works this out before it waits for a stage, since the wait ends none too soon.
  ANYMASK_DEVICE Box box(int batch, int head, int token) const {
    const auto [y, x] = patches.place(token);
    Box box{batch * batch_step, head * head_step, y, x};
    ptx::pin(box.batch), ptx::pin(box.head), ptx::pin(box.y), ptx::pin(box.x);
    return box;
  }

  /// The same without patches. The token may be out of range on either side.
  ANYMASK_DEVICE Box row_box(int batch, int head, int token) const {
    return {batch * batch_step, head * head_step, 0, token};
  }

  /// Loads a box into each slab of the tile, from `row` on.
  template <class Tile>
  ANYMASK_DEVICE void load(Tile& tile, int row, const Box& box, ptx::Barrier& barrier,
                           ptx::Reuse reuse = ptx::Reuse::kLikely) const {
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += Tile::kSlabColumns) {
      void* slab = tile.bytes + Tile::plain_offset(row, column);
      const ptx::Corner<5> corner{box.batch, box.head, box.y, box.x, column};
      reuse == ptx::Reuse::kNone ? ptx::load_box_once(slab, map, corner, barrier)
                                 : ptx::load_box(slab, map, corner, barrier);
    }
  }

  /// Fills a tile of one or two cells.
  template <class Tile>
  ANYMASK_DEVICE void load_cells(Tile& tile, const Box& first, const Box& last, ptx::Barrier& barrier,
                                 ptx::Reuse reuse = ptx::Reuse::kLikely) const {
    load(tile, 0, first, barrier, reuse);
    if constexpr (Tile::kRows > kCell) load(tile, kCell, last, barrier, reuse);
  }

  ANYMASK_DEVICE void store(const void* box, int batch, int head, int token, int column) const {
    const auto [y, x] = patches.place(token);
    ptx::store_box_once(map, {batch, head, y, x, column}, box);
  }
};

/// Where a warp's 16 rows go in a tensor.
struct Destination {
  const HeadsMap& tensor;
  int batch, head, token, column;
};

/// Has TMA store a warp's 16 rows of a tile. One lane calls it.
template <int kColumns, class Tile>
ANYMASK_DEVICE void send_rows(const Destination& to, const Tile& tile, int row, int column) {
#pragma unroll
  for (int slab = 0; slab < kColumns; slab += kSlabColumns) {
    to.tensor.store(tile.bytes + Tile::plain_offset(row, column + slab), to.batch, to.head, to.token, to.column + slab);
  }
}

/// Calls `send` in one lane, once TMA can see what the warp has written. No other warp is involved. The rows must not
/// be reused before `wait_for_stores`.
template <class Send>
ANYMASK_DEVICE void start_stores(Send send) {
  ptx::publish_shared_writes();
  __syncwarp();
  if (ptx::elect()) send(), ptx::commit_stores();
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
      load(target);
      target.arrive_expecting(bytes);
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

/// `Kernel` has the types Params and Shared, the BlockShape kBlock, and the functions prepare, produce and
/// compute.
template <class Kernel>
__global__ __launch_bounds__(Kernel::kBlock.threads(),
                             Kernel::kBlock.neighbours) void run_block(const __grid_constant__
                                                                       typename Kernel::Params params) {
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
  if (warp < kGroupWarps) {
    ptx::shrink_registers<Kernel::kBlock.producer_registers>();
    Kernel::produce(params, shared, warp);
  } else {
    ptx::grow_registers<Kernel::kBlock.math_registers()>();
    Kernel::compute(params, shared, warp - kGroupWarps);
  }
}

template <class Kernel>
void launch_blocks(const Executor& executor, int blocks, const typename Kernel::Params& params) {
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  static_assert(kBytes <= Kernel::kBlock.shared_bytes());
  gpu::launch<run_block<Kernel>>(executor, blocks, Kernel::kBlock.threads(), kBytes, params);
}

}  // namespace anymask::hopper
