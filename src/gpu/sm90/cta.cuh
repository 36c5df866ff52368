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

namespace anymask::sm90 {

inline constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = 32 * kWarpgroupWarps;
inline constexpr int kSlabColumns = 64;

struct CtaShape {
  int producer_registers;
  int consumer_warpgroups = 2;
  /// How many such blocks share a multiprocessor.
  int ctas_per_sm = 1;

  ANYMASK_HD constexpr int consumer_warps() const { return consumer_warpgroups * kWarpgroupWarps; }
  ANYMASK_HD constexpr int threads() const { return (consumer_warpgroups + 1) * kWarpgroupThreads; }
  ANYMASK_HD constexpr int shared_bytes() const { return (228 / ctas_per_sm - 1) * 1024; }

  /// Threads start with equal shares of the registers, and the producers then give theirs up.
  ANYMASK_HD constexpr int consumer_registers() const {
    const int at_start = 64 * 1024 / (ctas_per_sm * threads()) / 8 * 8;
    return (at_start * (consumer_warpgroups + 1) - producer_registers) / consumer_warpgroups;
  }
};

/// A tensor [B, H, L, dim] for TMA, whose boxes are some rows of one slab. TMA knows its tokens as a grid, so that a
/// box may be a patch.
struct TmaTensor {
  ptx::TensorMap<5> map;
  /// 0 along an axis that broadcasts, which TMA knows as one of size 1.
  int batch_step, head_step;
  mask::TokenPermutation permutation;

  static TmaTensor of(const Tensor& tensor, int box_rows, mask::TokenPermutation permutation = {}) {
    const int batch_step = tensor.strides[0] != 0, head_step = tensor.strides[1] != 0;
    Tensor grid = tensor.unsqueeze(2);
    if (batch_step == 0) grid.shape[0] = 1;
    if (head_step == 0) grid.shape[1] = 1;
    if (permutation) {
      grid.shape[2] = tensor.shape[2] / permutation.width(), grid.strides[2] = tensor.strides[2] * permutation.width();
      grid.shape[3] = permutation.width();
    }
    const int across = permutation ? mask::TokenPermutation::kSide : box_rows, columns = 128 / size_of(tensor.dtype);
    return {ptx::make_tensor_map<5>(grid, {1, 1, box_rows / across, across, columns}, ptx::Swizzle::k128), batch_step,
            head_step, permutation};
  }

  struct Box {
    int batch, head, y, x;
  };

  /// A loader works this out before it waits for a stage, since the wait ends none too soon.
  ANYMASK_DEVICE Box box(int batch, int head, int token) const {
    const auto [y, x] = permutation.place(token);
    Box box{batch * batch_step, head * head_step, y, x};
    ptx::fence_registers(box.batch), ptx::fence_registers(box.head), ptx::fence_registers(box.y),
        ptx::fence_registers(box.x);
    return box;
  }

  /// The same without patches. The token may be out of range on either side.
  ANYMASK_DEVICE Box row_box(int batch, int head, int token) const {
    return {batch * batch_step, head * head_step, 0, token};
  }

  /// Loads a box into each slab of the tile, from `row` on.
  template <class Tile>
  ANYMASK_DEVICE void load(Tile& tile, int row, const Box& box, ptx::Mbarrier& barrier,
                           ptx::Reuse reuse = ptx::Reuse::kLikely) const {
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += Tile::kSlabColumns) {
      void* slab = tile.bytes + Tile::plain_offset(row, column);
      const ptx::Corner<5> corner{box.batch, box.head, box.y, box.x, column};
      reuse == ptx::Reuse::kNone ? ptx::tma_load_evict_first(slab, map, corner, barrier)
                                 : ptx::tma_load(slab, map, corner, barrier);
    }
  }

  /// Fills a tile of one or two cells.
  template <class Tile>
  ANYMASK_DEVICE void load_tiles(Tile& tile, const Box& first, const Box& last, ptx::Mbarrier& barrier,
                                 ptx::Reuse reuse = ptx::Reuse::kLikely) const {
    load(tile, 0, first, barrier, reuse);
    if constexpr (Tile::kRows > kMaskTile) load(tile, kMaskTile, last, barrier, reuse);
  }

  ANYMASK_DEVICE void store(const void* box, int batch, int head, int token, int column) const {
    const auto [y, x] = permutation.place(token);
    ptx::tma_store_evict_first(map, {batch, head, y, x, column}, box);
  }
};

/// Where a warp's 16 rows go in a tensor.
struct Destination {
  const TmaTensor& tensor;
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
  ptx::fence_proxy_async();
  __syncwarp();
  if (ptx::elect_one()) send(), ptx::bulk_commit();
  __syncwarp();
}

ANYMASK_DEVICE void wait_for_stores() {
  ptx::bulk_wait_read();
  __syncwarp();
}

/// Whether some of a cell's tokens are in the tensor but not live.
ANYMASK_DEVICE bool has_invalid_tokens(Range tokens, Range valid, int length) {
  tokens = tokens & Range{0, length};
  return !tokens.empty() && (tokens.begin < valid.begin || tokens.end > valid.end);
}

/// A warp zeroes the rows that are not live, among `count` of a tile from `first` on. `live` counts from there too.
template <class Tile>
ANYMASK_DEVICE void zero_invalid_rows(Tile& tile, int first, int count, Range valid) {
  constexpr int kChunks = Tile::kRowBytes / 16;
  valid = valid & Range{0, count};
  const int lane = ptx::lane();
#pragma unroll 1
  for (int invalid = lane / kChunks; invalid < count - valid.size(); invalid += 32 / kChunks) {
    const int row = invalid < valid.begin ? invalid : invalid + valid.size();
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += kSlabColumns) {
      const uint32_t start = ptx::shared_address(&tile) + Tile::plain_offset(first + row, column);
      ptx::zero_shared_chunk(start + lane % kChunks * 16);
    }
  }
}

/// A producer warp's way to fill a stage. A weight of 0 times NaN is NaN, so rows outside the live extent must be
/// zeroed, not just masked. A stage that has some lands on a barrier of the warp's own and is then handed over.
class ZeroFillingLoad {
 public:
  ANYMASK_DEVICE explicit ZeroFillingLoad(ptx::Mbarrier& landed) : landed_(landed) {}

  template <class Load, class ZeroFill>
  ANYMASK_DEVICE void fill(ptx::Mbarrier& full, uint32_t bytes, bool has_invalid_rows, Load load, ZeroFill zero_fill) {
    ptx::Mbarrier& target = has_invalid_rows ? landed_ : full;
    if (ptx::elect_one()) {
      load(target);
      target.arrive_expect_tx(bytes);
    }
    if (!has_invalid_rows) return;
    landed_.wait(parity_);
    parity_ ^= 1;
    zero_fill();
    ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::elect_one()) full.arrive();
  }

 private:
  ptx::Mbarrier& landed_;
  uint32_t parity_ = 0;
};

/// `Kernel` has the types Params and Shared, the BlockShape kBlock, and the functions prepare, produce and
/// compute.
template <class Kernel>
__global__ __launch_bounds__(Kernel::kCta.threads(),
                             Kernel::kCta.ctas_per_sm) void run_cta(const __grid_constant__
                                                                    typename Kernel::Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  // The shuffle keeps the address in a register; the compiler would otherwise work it out again in every turn.
  const uint32_t address = ptx::uniform(ptx::shared_address(memory));
  __builtin_assume(address % 1024 == 0);
  auto& shared = *static_cast<typename Kernel::Shared*>(__cvta_shared_to_generic(address));
  if (threadIdx.x == 0) {
    Kernel::init(params, shared);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  const int warp = ptx::warp();
  if (warp < kWarpgroupWarps) {
    ptx::setmaxnreg_dec<Kernel::kCta.producer_registers>();
    Kernel::produce(params, shared, warp);
  } else {
    ptx::setmaxnreg_inc<Kernel::kCta.consumer_registers()>();
    Kernel::consume(params, shared, warp - kWarpgroupWarps);
  }
}

template <class Kernel>
void launch_ctas(const Executor& executor, int ctas, const typename Kernel::Params& params) {
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  static_assert(kBytes <= Kernel::kCta.shared_bytes());
  gpu::launch<run_cta<Kernel>>(executor, ctas, Kernel::kCta.threads(), kBytes, params);
}

}  // namespace anymask::sm90
