// The sum of each key's weights, one cell of keys at a time.
#pragma once

#include "cpu/scores.h"

namespace anymask::cpu::ANYMASK_ISA {

struct KeyWeightsWorkspace {
  Buffer<kMaxHeadDim, kCell> queries;
  Buffer<kCell, kMaxHeadDim> keys;
  CellScores cell;
};

[[gnu::flatten]] inline void key_weights(const KeyWeightsProblem& problem, int batch, int head, int column,
                                         void* workspace) {
  auto& [query_buffer, key_buffer, cell] = *static_cast<KeyWeightsWorkspace*>(workspace);
  const Setting& setting = problem.setting;
  const HeadPlan plan{setting, batch, head};
  const Head q(problem.q, batch, head), k(problem.k, batch, setting.kv_head(head));
  const Matrix queries = query_buffer.whole(), keys = key_buffer.with_columns(k.dim());
  const Range live = plan.live_keys(column);
  k.read(keys, live, live.begin);

  Floats totals[kCell] = {};
  const Range rows = planning::cells_of(plan.band.seen_from<planning::Major::kKey>().seen_by(live));
  for (int row = rows.begin; row < rows.end; ++row) {
    const int slot = plan.slot(row, column);
    if (slot == planning::kEmptySlot) continue;
    plan.read_transposed(q, queries, row);
    cell.compute(plan, row, column, slot, keys, queries, q.dim());
    float lse[kCell];
    for (int n = 0; n < kCell; ++n) lse[n] = lse_or_infinity(setting, problem.lse, batch, head, row * kCell + n);
    cell.update([&](Floats score, int key, int query) {
      const Floats exponent = (score - load(lse + query)) * kLog2E;
      totals[(live.begin + key) % kCell] += exp2(exponent > 0.0F ? Floats{} : exponent);
      return score;
    });
  }
  const Range own = planning::tokens_of(column) & Range{0, setting.shape.kv_len};
  for (int j = own.begin; j < own.end; ++j)
    problem.totals.store(problem.totals.offset(batch, head, j), sum_of_lanes(totals[j % kCell]));
}

}  // namespace anymask::cpu::ANYMASK_ISA
