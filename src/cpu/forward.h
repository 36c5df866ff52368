// The forward pass over one tile of queries. Each cell of keys and values is converted once for both of its rows.
#pragma once

#include "cpu/scores.h"

namespace anymask::cpu::ANYMASK_ISA {

/// Online softmax for one cell's queries.
struct RunningRows {
  Buffer<kMaxHeadDim, kCell> queries, out;  // [dim, query]
  float max[kCell], sum[kCell];

  void start(int value_dim) {
    clear(out.whole(), value_dim, kCell);
    for (int query = 0; query < kCell; ++query) max[query] = -kInfinity, sum[query] = 0;
  }

  /// Turns the scores into weights, and brings the output so far to their scale.
  void weigh(CellScores& cell, int value_dim) {
    const Matrix scores = cell.values(), sums = out.whole();
    const int keys = cell.keys().size();
    for (int query = 0; query < cell.width(); query += kLanes) {
      const Floats old_max = load(max + query);
      Floats new_max = old_max;
      for (int key = 0; key < keys; ++key) {
        const Floats score = load(scores[key] + query);
        new_max = score > new_max ? score : new_max;
      }
      const Floats reference = new_max == -kInfinity ? Floats{} : new_max;
      Floats added{};
      for (int key = 0; key < keys; ++key) {
        const Floats weight = exp2((load(scores[key] + query) - reference) * kLog2E);
        store(scores[key] + query, weight);
        added += weight;
      }
      const Floats factor = exp2((old_max - reference) * kLog2E);
      store(max + query, new_max);
      store(sum + query, load(sum + query) * factor + added);
      for (int d = 0; d < value_dim; ++d) store(sums[d] + query, load(sums[d] + query) * factor);
    }
  }
};

struct ForwardWorkspace {
  RunningRows rows[planning::kTileCells];
  Buffer<kCell, kMaxHeadDim> keys, values;
  CellScores cell;
};

inline void write_rows(const ForwardProblem& problem, const HeadPlan& plan, int row, RunningRows& rows) {
  const Setting& setting = problem.setting;
  const Head out(problem.out, plan.batch, plan.head);
  const Range queries = plan.queries(row);
  for (int n = 0; n < queries.size(); ++n) {
    const score::RowTotal total = score::finish_row({rows.max[n], rows.sum[n]}, setting.scoring.sink(plan.head));
    out.write(queries.begin + n, rows.out.whole().transposed(), n, total.factor * setting.dropout.gain);
    if (problem.lse) problem.lse.store(problem.lse.offset(plan.batch, plan.head, queries.begin + n), total.lse);
  }
}

[[gnu::flatten]] inline void forward(const ForwardProblem& problem, int batch, int head, int rank, void* workspace) {
  auto& memory = *static_cast<ForwardWorkspace*>(workspace);
  auto& rows = memory.rows;
  CellScores& scores = memory.cell;
  const Setting& setting = problem.setting;
  const HeadPlan plan{setting, batch, head};
  const Head q(problem.q, batch, head), k(problem.k, batch, setting.kv_head(head)),
      v(problem.v, batch, setting.kv_head(head));
  const Matrix keys = memory.keys.with_columns(k.dim()), values = memory.values.with_columns(v.dim());
  const planning::Piece piece = setting.plan.longest<planning::Major::kQuery>(plan.band, plan.plane, rank);
  const int first_row = piece.tile * planning::kTileCells;
  const int row_count = lesser(planning::kTileCells, setting.plan.rows - first_row);

  for (int n = 0; n < row_count; ++n) {
    plan.read_transposed(q, rows[n].queries.whole(), first_row + n);
    rows[n].start(v.dim());
  }
  for (int column = piece.cells.begin; column < piece.cells.end; ++column) {
    bool loaded = false;
    for (int n = 0; n < row_count; ++n) {
      const int slot = plan.slot(first_row + n, column);
      if (slot == planning::kEmptySlot) continue;
      const Range live = plan.live_keys(column);
      if (!loaded) k.read(keys, live, live.begin), v.read(values, live, live.begin), loaded = true;
      scores.compute(plan, first_row + n, column, slot, keys, rows[n].queries.whole(), q.dim());
      rows[n].weigh(scores, v.dim());
      if (setting.dropout) {
        scores.update([&](Floats weight, int key, int query) { return scores.after_dropout(weight, key, query); });
      }
      multiply(rows[n].out.whole(), values.transposed(), scores.values(), {v.dim(), scores.width(), live.size()},
               Into::kAdd);
    }
  }
  for (int n = 0; n < row_count; ++n) write_rows(problem, plan, first_row + n, rows[n]);
}

}  // namespace anymask::cpu::ANYMASK_ISA
