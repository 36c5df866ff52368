// The column sums of P, 64 keys at a time.
#pragma once

#include "cpu/scores.h"

namespace anymask::cpu::ANYMASK_ISA {

struct ScoresWorkspace {
  Buffer<kMaxTiledDim, kMaskTile> queries;
  Buffer<kMaskTile, kMaxTiledDim> keys;
  TileScores tile_scores;
};

[[gnu::flatten]] inline void key_weights(const KeyWeightsProblem& problem, int batch, int head, int column,
                                         void* workspace) {
  auto& [query_buffer, key_buffer, tile_scores] = *static_cast<ScoresWorkspace*>(workspace);
  const AttentionParams& attn = problem.attn;
  const HeadPlan plan{attn, batch, head};
  const Head q(problem.q, batch, head), k(problem.k, batch, attn.kv_head(head));
  const Matrix queries = query_buffer.whole(), keys = key_buffer.with_columns(k.dim());
  const Range valid = plan.valid_keys(column);
  k.read(keys, valid, valid.begin);

  Floats totals[kMaskTile] = {};
  for (TileIterator<Major::kKey> tiles(attn.plan, column, plan); !tiles.done();) {
    const auto [row, refs] = tiles.next(plan);
    plan.read_transposed(q, queries, row);
    tile_scores.compute(plan, row, column, refs[0], keys, queries, q.dim());
    const RowStatistics& rows = problem.statistics[attn.q_tile_index(batch, head, row)];
    tile_scores.update([&](Floats score, int key, int query) {
      totals[(valid.begin + key) % kMaskTile] += recompute_p(rows, score, query);
      return score;
    });
  }
  const Range own = tokens_of(column) & Range{0, attn.shape.kv_len};
  for (int j = own.begin; j < own.end; ++j)
    problem.totals.store(problem.totals.offset(batch, head, j), sum_of_lanes(totals[j % kMaskTile]));
}

}  // namespace anymask::cpu::ANYMASK_ISA
