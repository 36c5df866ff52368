// The column sums of P. A CTA owns 64 keys and streams queries past them, as the backward pass does. S is transposed,
// so a key's sum stays in the registers of four lanes.
#pragma once

#include "gpu/common/raster_order.h"
#include "gpu/sm80/scores_only.cuh"

namespace anymask::sm80 {

struct KeyWeightsParams {
  AsyncTensor q, k;
  AttentionParams attn;
  const RowStatistics* statistics;
  View totals;
  gpu::RasterOrder order;
};

template <class Variant>
struct KeyWeightsKernel {
  using Params = KeyWeightsParams;
  using Shared = ScoreOperands<typename Variant::Element, Major::kKey>;
  static constexpr int kThreads = Shared::kThreads;

  static void launch(Executor& executor, const KeyWeightsProblem& problem, const Target& /*target*/) {
    const AttentionParams& attn = problem.attn;
    const gpu::RasterOrder order(attn.shape.batch, attn.shape.heads, attn.plan.columns, attn.group(), 0);
    gpu::launch<run_cta<KeyWeightsKernel>>(
        executor, order.work_count(), kThreads, Shared::bytes(problem.k),
        Params{problem.q, problem.k, attn, problem.statistics, problem.totals, order});
  }

  ANYMASK_DEVICE void run() {
    const AttentionParams& attn = params.attn;
    const auto [batch, head_index, column] = params.order.at(blockIdx.x);
    const HeadMask head = attn.head_mask(batch, head_index);
    const int thread = ptx::thread_index();
    TileIterator<Major::kKey> tiles(attn.plan, column, head);
    if (!tiles.done()) shared.template load<Major::kKey>(params.k, attn.plan, batch, attn.kv_head(head_index), column);
    float totals[2] = {};
    while (!tiles.done()) {
      const auto [row, refs] = tiles.next(head);
      shared.template load<Major::kQuery>(params.q, attn.plan, batch, head_index, row);
      tile::Accumulator<kMaskTile> scores[1];
      shared.compute(scores, {attn, head, row, column, thread}, refs[0], params.k.row_bytes);
      const RowStatistics& rows = params.statistics[attn.q_tile_index(batch, head_index, row)];
#pragma unroll
      for (int n = 0; n < 32; ++n)
        totals[half_of(n)] += ptx::exp2(rows.log2_p(scores[0][n], fragment_column(thread, n)));
    }
    for (int half = 0; half < 2; ++half) {
      const float total = tile::row_sum(totals[half]);
      const int key = column * kMaskTile + fragment_row(thread, 2 * half);
      if (thread % 4 == 0 && key < attn.shape.kv_len)
        params.totals.as<float>()[params.totals.offset(batch, head_index, key)] = total;
    }
  }

  const Params& params;
  Shared& shared;
};

}  // namespace anymask::sm80
