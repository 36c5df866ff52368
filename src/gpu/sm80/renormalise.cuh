// Finds the row max and row sum again where the LSE is huge (attention/row_statistics.h). Most calls have no such row,
// so a CTA first looks at several rows of mask tiles at once, and most often ends there.
#pragma once

#include "gpu/sm80/scores_only.cuh"

namespace anymask::sm80 {

struct RenormaliseParams {
  AsyncTensor q, k;
  AttentionParams attn;
  RowStatistics* statistics;
  int* any_huge;
  int q_tiles;
};

template <class Variant>
struct RenormaliseKernel {
  using Params = RenormaliseParams;
  using Shared = ScoreOperands<typename Variant::Element, Major::kQuery>;
  static constexpr int kThreads = Shared::kThreads, kThreadsPerTile = kMaskTile / 4;
  static constexpr int kTilesPerCta = kThreads / kThreadsPerTile;

  static void launch(Executor& executor, const RenormaliseProblem& problem, const Target& /*target*/) {
    const auto q_tiles = static_cast<int>(problem.attn.q_tile_count());
    gpu::launch<run_cta<RenormaliseKernel>>(
        executor, ceil_div(q_tiles, kTilesPerCta), kThreads, Shared::bytes(problem.k),
        Params{problem.q, problem.k, problem.attn, problem.statistics, problem.any_huge, q_tiles});
  }

  /// A CTA's tiles lie far apart, since those that need work tend to be neighbours.
  ANYMASK_DEVICE void run() {
    const int thread = ptx::thread_index(), own = blockIdx.x + thread / kThreadsPerTile * gridDim.x;
    bool is_huge = false;
    for (int n = 0; n < 4 && own < params.q_tiles; ++n)
      is_huge |= params.statistics[own].is_huge(thread % kThreadsPerTile * 4 + n);
    if (!__syncthreads_or(is_huge)) return;
    if (thread == 0 && params.any_huge != nullptr) *params.any_huge = 1;
    for (int index = blockIdx.x; index < params.q_tiles; index += gridDim.x) {
      if (__syncthreads_or(is_huge && own == index)) renormalise(index);
    }
  }

  ANYMASK_DEVICE void renormalise(int index) {
    const AttentionParams& attn = params.attn;
    const int thread = ptx::thread_index(), row = index % attn.plan.rows, batch_head = index / attn.plan.rows;
    const HeadMask head = attn.head_mask(batch_head / attn.shape.heads, batch_head % attn.shape.heads);
    TileIterator<Major::kQuery> tiles(attn.plan, row, head);
    if (!tiles.done()) shared.template load<Major::kQuery>(params.q, attn.plan, head.batch, head.head, row);
    SoftmaxState states[2] = {{-kInfinity, 0}, {-kInfinity, 0}};
    while (!tiles.done()) {
      const auto [column, refs] = tiles.next(head);
      shared.template load<Major::kKey>(params.k, attn.plan, head.batch, attn.kv_head(head.head), column);
      tile::Accumulator<kMaskTile> scores[1];
      shared.compute(scores, {attn, head, row, column, thread}, refs[0], params.k.row_bytes);
#pragma unroll
      for (int n = 0; n < 32; ++n) states[half_of(n)].add(scores[0][n]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = tile::row_max(states[half].max);
      const SoftmaxState whole{top, tile::row_sum(states[half].sum * states[half].rescale(top))};
      if (thread % 4 != 0) continue;
      params.statistics[index].renormalise(fragment_row(thread, 2 * half), whole, attn.score_options.sink(head.head));
    }
  }

  const Params& params;
  Shared& shared;
};

}  // namespace anymask::sm80
