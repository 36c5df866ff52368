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

/// A warpgroup ends a row of mask tiles: it writes the LSE, if that is wanted, and gives what O must be multiplied by.
template <class Softmax>
ANYMASK_DEVICE void finish_rows(float (&normaliser)[2], const Softmax& softmax, float scale,
                                const AttentionParams& attn, const View& lse, int batch, int head, int row) {
  const SoftmaxState states[2] = {softmax.row(0, scale), softmax.row(1, scale)};
  RowResult results[2] = {finish_row(states[0]), finish_row(states[1])};
  if (ANYMASK_RARELY(attn.score_options.sinks)) {
    const float sink = attn.score_options.sink(head);
    results[0] = finish_row(states[0], sink), results[1] = finish_row(states[1], sink);
    ptx::fence_registers(results[0].normaliser);
  }
  normaliser[0] = results[0].normaliser * attn.dropout.gain, normaliser[1] = results[1].normaliser * attn.dropout.gain;
  if (!lse) return;
  // Two of the four lanes that share the rows write one each.
  const int thread = ptx::thread_in_warpgroup(), half = thread % 4;
  const int query = row * kMaskTile + fragment_row(thread, 0) + 8 * half;
  ptx::store_if(lse.as<float>() + lse.offset(batch, head, attn.plan.permutation.token(query)),
                half < 2 && query < attn.shape.q_len, half == 0 ? results[0].lse : results[1].lse);
}

}  // namespace anymask::gpu
