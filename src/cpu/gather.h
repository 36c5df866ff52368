// The gather kernels, each for one work tile of up to 64 rows.
#pragma once

#include <numeric>

#include "core/for_each.h"
#include "cpu/forward.h"
#include "cpu/gathered_scores.h"

namespace anymask::cpu::ANYMASK_ISA {

struct GatherWorkspace {
  RunningRows rows;  // whose `out` is dQ in the backward pass
  Buffer<kMaskTile, kMaxDim> keys, values, queries, d_outs, terms;
  Buffer<kMaxDim, kMaskTile> d_outs_by_dim;
  Buffer<kMaskTile, kMaskTile> ds;
  GatheredScores scores;

  /// Calls `visit(step)` once each step's scores are there.
  template <class Visit>
  void for_each_step(const gather::Inputs& inputs, const gather::WorkTile& work, Visit visit) {
    scores.read_rows(inputs.q, rows.queries.whole().transposed());
    for (int step = work.steps.end - 1; step >= work.steps.begin; --step) {
      scores.compute(step, keys.whole(), rows.queries.whole());
      visit(step);
    }
  }
};

inline GatherWorkspace& start(const gather::Inputs& inputs, const gather::WorkTile& work, void* workspace) {
  auto& memory = *static_cast<GatherWorkspace*>(workspace);
  memory.scores.start(inputs, work);
  return memory;
}

[[gnu::flatten]] inline void gather_forward(const gather::ForwardProblem& problem, const gather::WorkTile& work,
                                            void* workspace) {
  GatherWorkspace& memory = start(problem, work, workspace);
  const GatheredScores& scores = memory.scores;
  RunningRows& rows = memory.rows;
  const gather::Results& results = problem.results;
  const bool shares_keys = aliases(problem.v, problem.k);
  const Matrix values = (shares_keys ? memory.keys : memory.values).whole();

  rows.start(results.dim);
  memory.for_each_step(problem, work, [&](int /*step*/) {
    if (!shares_keys) scores.read_keys(problem.v, values);
    rows.softmax_step(scores.values(), scores.keys(), scores.width(), results.dim);
    if (problem.call.attn.dropout)
      scores.for_each([&](Floats weight, int key, int row) { return weight * scores.kept(key, row); });
    gemm(rows.out.whole(), values.transposed(), scores.values(), {results.dim, scores.width(), scores.keys()},
         Into::kAdd);
  });
  for (int n = 0; n < scores.rows(); ++n) {
    const Pair row = scores.pair(n);
    const float factor = results.finish_row(problem.call, work, work.rows.begin + n, {rows.max[n], rows.sum[n]}, true);
    for (int d = 0; d < results.dim; ++d)
      results.out.store(results.out.offset(row.entry, row.head, row.query, d),
                        factor == 0 ? 0 : rows.out.whole()[d][n] * factor);
  }
}

/// With the formulas of backward.h. `copy` is the copy of the sums that this thread owns.
[[gnu::flatten]] inline void gather_backward(const gather::BackwardProblem& problem, const gather::WorkTile& work,
                                             int copy, void* workspace) {
  GatherWorkspace& memory = start(problem, work, workspace);
  const GatheredScores& scores = memory.scores;
  const AttentionParams& attn = problem.call.attn;
  const gather::GradientSums& sums = problem.sums;
  const auto dim = static_cast<int>(problem.k.shape[3]), value_dim = static_cast<int>(problem.v.shape[3]);
  const Matrix queries = memory.queries.whole(), d_outs = memory.d_outs.whole(), values = memory.values.whole();
  const Matrix dq = memory.rows.out.whole(), ds = memory.ds.whole(), terms = memory.terms.whole();
  const RowStatistics rows = scores.statistics(problem.statistics);

  const auto add_to_keys = [&](Matrix weights, Matrix of_rows, int first_column, int columns) {
    gemm(terms, weights, of_rows, {scores.keys(), columns, scores.rows()}, Into::kOverwrite);
    for (int key = 0; key < scores.keys(); ++key) {
      const int64_t row = copy * sums.rows + sums.row(work.batch, work.kv_head, scores.key(key));
      float* to = static_cast<float*>(sums.data) + row * sums.width + first_column;
      for (int d = 0; d < columns; ++d) to[d] += terms[key][d];
    }
  };

  clear(queries, kMaskTile, dim), clear(d_outs, kMaskTile, value_dim), clear(dq, dim, kMaskTile);
  scores.read_rows(problem.q, queries), scores.read_rows(problem.d_out, d_outs);
  scores.read_rows(problem.d_out, memory.d_outs_by_dim.whole().transposed());
  memory.for_each_step(problem, work, [&](int /*step*/) {
    scores.read_keys(problem.v, values);
    gemm(ds, values, memory.d_outs_by_dim.whole(), {scores.keys(), scores.rows(), value_dim}, Into::kOverwrite);
    scores.for_each([&](Floats score, int key, int row) {
      const Floats weight = recompute_p(rows, score, row), survives = scores.kept(key, row) * attn.dropout.gain;
      const Floats d_score = weight * (load(ds[key] + row) * survives - load(rows.delta + row));
      if (problem.d_biases)
        add_to_biases(problem.d_biases, d_score, scores.rows() - row,
                      [&](int lane) { return scores.pair(row + lane, key); });
      store(ds[key] + row, d_score * load(scores.derivatives()[key] + row) * attn.score_options.scale);
      return weight * survives;
    });
    gemm(dq, memory.keys.whole().transposed(), ds, {dim, scores.rows(), scores.keys()}, Into::kAdd);
    add_to_keys(ds, queries, 0, dim);
    add_to_keys(scores.values(), d_outs, sums.value_column, value_dim);
  });
  for (int n = 0; n < scores.rows(); ++n) {
    const Pair row = scores.pair(n);
    Head(problem.dq, row.entry, row.head).write(row.query, dq.transposed(), n, 1);
  }
}

[[gnu::flatten]] inline void gather_weights(const gather::WeightsProblem& problem, const gather::WorkTile& work,
                                            void* workspace) {
  GatherWorkspace& memory = start(problem, work, workspace);
  const GatheredScores& scores = memory.scores;
  const gather::Unions& unions = problem.call.unions;
  const RowStatistics rows = scores.statistics(problem.statistics);
  const auto list_of = [&](int row) { return problem.sums.list(work.first_token, scores.pair(row).query); };
  memory.for_each_step(problem, work, [&](int step) {
    scores.for_each([&](Floats score, int /*key*/, int row) { return recompute_p(rows, score, row); });
    if (const View& totals = problem.key_totals) {
      for (int key = 0; key < scores.keys(); ++key) {
        const float* weights = scores.values()[key];
        atomic_add(totals.as<float>() + totals.offset(work.batch, work.first_head, scores.key(key)),
                   std::accumulate(weights, weights + scores.rows(), 0.0F));
      }
      return;
    }
    for (int first = 0, end = 0; first < scores.rows(); first = end) {
      while (end < scores.rows() && list_of(end) == list_of(first)) ++end;
      float* sums = problem.sums.of(unions, work.index, list_of(first));
      for (int key = 0; key < scores.keys(); ++key) {
        float total = 0;
        for (int row = first; row < end; ++row) total += scores.values()[key][row];
        if (total != 0)
          atomic_add(sums + (unions.tiles != nullptr ? step : step * kMaskTile + scores.place(key)), total);
      }
    }
  });
}

[[gnu::flatten]] inline void gather_renormalise(const gather::RenormaliseProblem& problem, const gather::WorkTile& work,
                                                void* workspace) {
  GatherWorkspace& memory = start(problem, work, workspace);
  const GatheredScores& scores = memory.scores;
  const auto statistics_of = [&](const Pair& row) -> RowStatistics& {
    return problem.statistics[problem.call.statistics_tile(row)];
  };
  const View& max_score = problem.max_score;
  bool is_wanted = static_cast<bool>(max_score);
  for (int n = 0; n < scores.rows() && !is_wanted; ++n)
    is_wanted = statistics_of(scores.pair(n)).is_huge(scores.pair(n).query % kMaskTile);
  if (!is_wanted) return;

  SoftmaxState states[kMaskTile];
  for (SoftmaxState& state : states) state = {-kInfinity, 0};
  memory.for_each_step(problem, work, [&](int /*step*/) {
    for (int key = 0; key < scores.keys(); ++key) {
      for (int n = 0; n < scores.rows(); ++n) states[n].add(scores.values()[key][n]);
    }
  });
  for (int n = 0; n < scores.rows(); ++n) {
    const Pair row = scores.pair(n);
    max_score ? max_score.store(max_score.offset(row.entry, row.head, row.query), states[n].max)
              : statistics_of(row).renormalise(row.query % kMaskTile, states[n],
                                               problem.call.attn.score_options.sink(row.head));
  }
}

}  // namespace anymask::cpu::ANYMASK_ISA
