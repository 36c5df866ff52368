// The forward pass over one Q tile. K and V are converted to float once for both of its rows of mask tiles.
#pragma once

#include "cpu/scores.h"

namespace anymask::cpu::ANYMASK_ISA {

/// Online softmax for 64 queries.
struct RunningRows {
  Buffer<kMaxDim, kMaskTile> queries, out;  // [dim, query]
  float max[kMaskTile], sum[kMaskTile];

  void start(int value_dim) {
    clear(out.whole(), value_dim, kMaskTile);
    for (int query = 0; query < kMaskTile; ++query) max[query] = -kInfinity, sum[query] = 0;
  }

  /// Turns S into P, and rescales O.
  void softmax_step(Matrix scores, int keys, int width, int value_dim) {
    const Matrix sums = out.whole();
    for (int query = 0; query < width; query += kLanes) {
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
  RunningRows rows[kMaskTilesPerTile];
  Buffer<kMaskTile, kMaxTiledDim> keys, values;
  TileScores tile_scores;
};

inline void write_rows(const ForwardProblem& problem, const HeadPlan& plan, int row, RunningRows& rows) {
  const AttentionParams& attn = problem.attn;
  const Head out(problem.out, plan.batch, plan.head);
  const Range queries = plan.queries(row);
  for (int n = 0; n < queries.size(); ++n) {
    const RowResult total = finish_row({rows.max[n], rows.sum[n]}, attn.score_options.sink(plan.head));
    out.write(queries.begin + n, rows.out.whole().transposed(), n, total.normaliser * attn.dropout.gain);
    if (problem.lse) problem.lse.store(problem.lse.offset(plan.batch, plan.head, queries.begin + n), total.lse);
  }
}

[[gnu::flatten]] inline void forward(const ForwardProblem& problem, int batch, int head, int rank, void* workspace) {
  auto& memory = *static_cast<ForwardWorkspace*>(workspace);
  auto& rows = memory.rows;
  TileScores& scores = memory.tile_scores;
  const AttentionParams& attn = problem.attn;
  const HeadPlan plan{attn, batch, head};
  const Head q(problem.q, batch, head), k(problem.k, batch, attn.kv_head(head)),
      v(problem.v, batch, attn.kv_head(head));
  const Matrix keys = memory.keys.with_columns(k.dim()), values = memory.values.with_columns(v.dim());
  const planning::WorkTile work = attn.plan.longest<Major::kQuery>(plan, rank);
  const int first_row = work.tile * kMaskTilesPerTile;
  const int row_count = min(kMaskTilesPerTile, attn.plan.rows - first_row);

  for (int n = 0; n < row_count; ++n) {
    plan.read_transposed(q, rows[n].queries.whole(), first_row + n);
    rows[n].start(v.dim());
  }
  TileIterator<Major::kQuery, kMaskTilesPerTile> tiles(attn.plan, first_row);
  for (tiles.start(plan, work.mask_tiles); !tiles.done();) {
    const auto [column, refs] = tiles.next(plan);
    const Range valid = plan.valid_keys(column);
    k.read(keys, valid, valid.begin), v.read(values, valid, valid.begin);
    for (int n = 0; n < row_count; ++n) {
      if (refs[n] == kEmptyRef) continue;
      scores.compute(plan, first_row + n, column, refs[n], keys, rows[n].queries.whole(), q.dim());
      rows[n].softmax_step(scores.values(), valid.size(), scores.width(), v.dim());
      if (attn.dropout) {
        scores.update([&](Floats weight, int key, int query) { return scores.after_dropout(weight, key, query); });
      }
      gemm(rows[n].out.whole(), values.transposed(), scores.values(), {v.dim(), scores.width(), valid.size()},
           Into::kAdd);
    }
  }
  for (int n = 0; n < row_count; ++n) write_rows(problem, plan, first_row + n, rows[n]);
}

}  // namespace anymask::cpu::ANYMASK_ISA
