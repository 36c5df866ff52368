// Moving rows between a tensor and a shared tile with TMA.
#pragma once

#include "gpu/ptx/tma.cuh"
#include "mask/token_permutation.h"
#include "plan/mask_tile.h"

namespace anymask::sm90 {

inline constexpr int kSlabColumns = 64;

/// A tensor [B, H, L, dim] with its TMA tensor map, whose boxes are some rows of one slab. The map has the tokens as a
/// 2-D grid, so that a box may be a square of a token permutation, which is then read in place.
struct TmaTensor {
  ptx::TensorMap<5> map;
  /// 0 along an axis that broadcasts, which TMA knows as one of size 1.
  int batch_step, head_step;
  mask::TokenPermutation permutation;

  TmaTensor() = default;
  TmaTensor(const Tensor& tensor, int box_rows, mask::TokenPermutation order)
      : TmaTensor(tensor, box_rows, order ? order.width() : 0) {
    permutation = order;
  }

  /// With a `width`, the tokens are rows of that length, and a box is 8 tokens of each of some.
  TmaTensor(const Tensor& tensor, int box_rows, int width = 0)
      : batch_step(tensor.strides[0] != 0), head_step(tensor.strides[1] != 0) {
    Tensor grid = tensor.unsqueeze(2);
    if (batch_step == 0) grid.shape[0] = 1;
    if (head_step == 0) grid.shape[1] = 1;
    if (width > 0) {
      grid.shape[2] = tensor.shape[2] / width, grid.strides[2] = tensor.strides[2] * width;
      grid.shape[3] = width;
    }
    const int across = width > 0 ? mask::TokenPermutation::kSide : box_rows, columns = 128 / size_of(tensor.dtype);
    map = ptx::make_tensor_map<5>(grid, {1, 1, box_rows / across, across, columns}, ptx::Swizzle::k128);
  }

  struct Box {
    int batch, head, y, x;
  };

  /// The fences make a loader compute this before it waits for a stage, and not after, when every cycle counts.
  ANYMASK_DEVICE Box box(int batch, int head, int token) const {
    const auto [y, x] = permutation.place(token);
    Box box{batch * batch_step, head * head_step, y, x};
    for (int* index : {&box.batch, &box.head, &box.y, &box.x}) ptx::fence_registers(*index);
    return box;
  }

  /// The same with no permutation. The token may be out of range on either side.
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

  /// Loads one box into the slab at `column` of the tile, from column `from_column` of the tensor.
  template <class Tile>
  ANYMASK_DEVICE void load_slab(Tile& tile, int column, const Box& box, int from_column, ptx::Mbarrier& barrier) const {
    ptx::tma_load(tile.bytes + Tile::plain_offset(0, column), map, {box.batch, box.head, box.y, box.x, from_column},
                  barrier);
  }

  ANYMASK_DEVICE void store(const void* box, int batch, int head, int token, int column) const {
    const auto [y, x] = permutation.place(token);
    ptx::tma_store_evict_first(map, {batch, head, y, x, column}, box);
  }

  /// Stores `kColumns` of a warp's 16 rows, from (row, column) of a tile to (token, to_column). One lane calls it.
  template <int kColumns, class Tile>
  ANYMASK_DEVICE void store_rows(const Tile& tile, int row, int column, int batch, int head, int token,
                                 int to_column) const {
#pragma unroll
    for (int slab = 0; slab < kColumns; slab += kSlabColumns)
      store(tile.bytes + Tile::plain_offset(row, column + slab), batch, head, token, to_column + slab);
  }
};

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

}  // namespace anymask::sm90
