// The backward pass over one row of mask tiles at a time. With P and its gradient dP = dO Vᵀ:
//
//   dS = P (dP - delta)      dQ += dS K      dK += dSᵀ Q      dV += Pᵀ dO
#pragma once

#include "cpu/scores.h"

namespace anymask::cpu::ANYMASK_ISA {

class BackwardWorkspace {
 public:
  void run_row(const BackwardProblem& problem, const HeadPlan& plan, int row, KeyGradients sums) {
    const AttentionParams& attn = problem.attn;
    const int kv_head = attn.kv_head(plan.head);
    const Head q(problem.q, plan.batch, plan.head), d_out(problem.d_out, plan.batch, plan.head);
    const Head k(problem.k, plan.batch, kv_head), v(problem.v, plan.batch, kv_head);
    const int dim = q.dim(), value_dim = v.dim();
    const Matrix queries = queries_.with_columns(dim), d_outs = d_outs_.with_columns(value_dim);
    const Matrix keys = keys_.with_columns(dim), values = values_.with_columns(value_dim);
    const Matrix dk{sums.dk, round_up(dim, kPadding)}, dv{sums.dv, round_up(value_dim, kPadding)};
    const Matrix dq = dq_.whole(), ds = ds_.whole();

    const auto read_both_ways = [&](const Head& from, Matrix by_query, Matrix by_dim) {
      clear(by_query, kMaskTile, from.dim());
      from.read(by_query, tokens_of(row) & plan.valid.queries, row * kMaskTile);
      plan.read_transposed(from, by_dim, row);
    };
    read_both_ways(q, queries, queries_by_dim_.whole());
    read_both_ways(d_out, d_outs, d_outs_by_dim_.whole());
    clear(dq, dim, kMaskTile);

    const Range own = plan.queries(row);
    for (TileIterator<Major::kQuery> tiles(attn.plan, row, plan); !tiles.done();) {
      const auto [column, refs] = tiles.next(plan);
      const Range valid = plan.valid_keys(column);
      k.read(keys, valid, valid.begin);
      v.read(values, valid, valid.begin);
      scores_.compute(plan, row, column, refs[0], keys, queries_by_dim_.whole(), dim);
      gemm(ds, values, d_outs_by_dim_.whole(), {valid.size(), own.size(), value_dim}, Into::kOverwrite);
      compute_p_and_ds(problem, plan, row);
      gemm(dq, keys.transposed(), ds, {dim, own.size(), valid.size()}, Into::kAdd);
      gemm(dk.from_row(valid.begin), ds, queries, {valid.size(), dim, own.size()}, Into::kAdd);
      gemm(dv.from_row(valid.begin), scores_.values(), d_outs, {valid.size(), value_dim, own.size()}, Into::kAdd);
    }
    const Head result(problem.dq, plan.batch, plan.head);
    for (int n = 0; n < own.size(); ++n) result.write(own.begin + n, dq.transposed(), n, attn.score_options.scale);
  }

 private:
  /// Turns S into P after dropout, and dP into the gradient of scale * q·k.
  void compute_p_and_ds(const BackwardProblem& problem, const HeadPlan& plan, int row) {
    const AttentionParams& attn = problem.attn;
    const RowStatistics& rows = problem.preprocess.statistics[attn.q_tile_index(plan.batch, plan.head, row)];
    const Matrix ds = ds_.whole();
    const bool drops = static_cast<bool>(attn.dropout), caps = attn.score_options.softcap != 0;
    scores_.update([&](Floats score, int key, int query) {
      const auto after_dropout = [&](Floats value) {
        return drops ? scores_.after_dropout(value * attn.dropout.gain, key, query) : value;
      };
      const Floats weight = recompute_p(rows, score, query);
      const Floats d_score = weight * (after_dropout(load(ds[key] + query)) - load(rows.delta + query));
      if (const int first = scores_.queries().begin + query; problem.d_biases) {
        add_to_biases(problem.d_biases, d_score, scores_.queries().end - first,
                      [&](int lane) { return attn.pair(plan, first + lane, scores_.keys().begin + key); });
      }
      store(ds[key] + query, caps ? d_score * load(scores_.derivatives()[key] + query) : d_score);
      return after_dropout(weight);
    });
  }

  Buffer<kMaskTile, kMaxTiledDim> queries_, d_outs_, keys_, values_;
  Buffer<kMaxTiledDim, kMaskTile> queries_by_dim_, d_outs_by_dim_, dq_;
  Buffer<kMaskTile, kMaskTile> ds_;
  TileScores scores_;
};

[[gnu::flatten]] inline void backward(const BackwardProblem& problem, Share share, KeyGradients sums, void* workspace) {
  const AttentionParams& attn = problem.attn;
  const int rows = attn.plan.rows;
  for (int64_t n = share.index; n < int64_t{attn.group()} * rows; n += share.count) {
    const HeadPlan plan{attn, share.batch, share.kv_head * attn.group() + static_cast<int>(n / rows)};
    static_cast<BackwardWorkspace*>(workspace)->run_row(problem, plan, static_cast<int>(n % rows), sums);
  }
}

}  // namespace anymask::cpu::ANYMASK_ISA
