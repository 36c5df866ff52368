// What the forward kernels of every architecture share: their order of work tiles, and the start of their epilogue.
#pragma once

#include "gpu/common/raster_order.h"
#include "gpu/common/tile_fragment.cuh"
#include "gpu/tile/softmax.cuh"

namespace anymask::gpu {

/// For CTAs of `q_mask_tiles` rows of mask tiles. The query heads that share a KV head run together, for the sake of
/// L2.
inline RasterOrder forward_order(const AttentionParams& attn, int q_mask_tiles, int last_work_tiles) {
  const int64_t ranks = int64_t{attn.plan.tile_index<Major::kQuery>().tiles} * kMaskTilesPerTile / q_mask_tiles;
  return {attn.shape.batch, attn.shape.heads, ranks, attn.group(), last_work_tiles};
}

/// One row of mask tiles, among `all` the rows of q that its batch entry or request has.
struct RowsOfQ {
  int entry, head;
  Range all;
  int row;
};

/// Writes a number for each of a thread's rows to a tensor [B, H, Lq]. Two of the four lanes that share them write one
/// each.
ANYMASK_DEVICE void store_for_rows(const View& to, const AttentionParams& attn, const RowsOfQ& rows, float top,
                                   float bottom) {
  const int thread = ptx::thread_in_warpgroup(), half = thread % 4;
  const int query = rows.row * kMaskTile + fragment_row(thread, 0) + 8 * half;
  ptx::store_if(to.as<float>() + to.offset(rows.entry, rows.head, rows.all.begin + attn.plan.permutation.token(query)),
                half < 2 && query < rows.all.end - rows.all.begin, half == 0 ? top : bottom);
}

/// A warpgroup ends a row of mask tiles: it writes the LSE, if that is wanted, and gives what O must be multiplied by.
template <class Softmax>
ANYMASK_DEVICE void finish_rows(float (&normaliser)[2], const Softmax& softmax, float scale,
                                const AttentionParams& attn, const View& lse, const RowsOfQ& rows) {
  const SoftmaxState states[2] = {softmax.row(0, scale), softmax.row(1, scale)};
  RowResult results[2] = {finish_row(states[0]), finish_row(states[1])};
  if (ANYMASK_RARELY(attn.score_options.sinks)) {
    const float sink = attn.score_options.sink(rows.head);
    results[0] = finish_row(states[0], sink), results[1] = finish_row(states[1], sink);
    ptx::fence_registers(results[0].normaliser);
  }
  normaliser[0] = results[0].normaliser * attn.dropout.gain, normaliser[1] = results[1].normaliser * attn.dropout.gain;
  if (lse) store_for_rows(lse, attn, rows, results[0].lse, results[1].lse);
}

}  // namespace anymask::gpu
