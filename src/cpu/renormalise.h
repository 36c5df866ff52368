// Finds the row max and row sum again where the LSE is huge (attention/row_statistics.h).
#pragma once

#include "cpu/key_weights.h"

namespace anymask::cpu::ANYMASK_ISA {

[[gnu::flatten]] inline void renormalise(const RenormaliseProblem& problem, int batch, int head, int row,
                                         void* workspace) {
  auto& [query_buffer, key_buffer, tile_scores] = *static_cast<ScoresWorkspace*>(workspace);
  const AttentionParams& attn = problem.attn;
  RowStatistics& rows = problem.statistics[attn.q_tile_index(batch, head, row)];
  bool any_huge = false;
  for (int n = 0; n < kMaskTile; ++n) any_huge |= rows.is_huge(n);
  if (!any_huge) return;

  const HeadPlan plan{attn, batch, head};
  const Head q(problem.q, batch, head), k(problem.k, batch, attn.kv_head(head));
  const Matrix queries = query_buffer.whole(), keys = key_buffer.with_columns(k.dim());
  plan.read_transposed(q, queries, row);
  SoftmaxState states[kMaskTile];
  for (SoftmaxState& state : states) state = {-kInfinity, 0};
  for (TileIterator<Major::kQuery> tiles(attn.plan, row, plan); !tiles.done();) {
    const auto [column, refs] = tiles.next(plan);
    const Range valid = plan.valid_keys(column);
    k.read(keys, valid, valid.begin);
    tile_scores.compute(plan, row, column, refs[0], keys, queries, q.dim());
    for (int key = 0; key < valid.size(); ++key) {
      for (int n = 0; n < tile_scores.queries().size(); ++n) states[n].add(tile_scores.values()[key][n]);
    }
  }
  for (int n = 0; n < kMaskTile; ++n) rows.renormalise(n, states[n], attn.score_options.sink(head));
}

}  // namespace anymask::cpu::ANYMASK_ISA
