// The backward pass over one row of cells at a time. With weights P and their gradient dP = dO Vᵀ:
//
//   dS = P (dP - delta)      dQ += dS K      dK += dSᵀ Q      dV += Pᵀ dO
#pragma once

#include "core/for_each.h"
#include "cpu/scores.h"

namespace anymask::cpu::ANYMASK_ISA {

class BackwardWorkspace {
 public:
  void run_row(const BackwardProblem& problem, const HeadPlan& plan, int row, KeyGradients sums) {
    const Setting& setting = problem.setting;
    const int kv_head = setting.kv_head(plan.head);
    const Head q(problem.q, plan.batch, plan.head), d_out(problem.d_out, plan.batch, plan.head);
    const Head k(problem.k, plan.batch, kv_head), v(problem.v, plan.batch, kv_head);
    const int dim = q.dim(), value_dim = v.dim();
    const Matrix queries = queries_.with_columns(dim), d_outs = d_outs_.with_columns(value_dim);
    const Matrix keys = keys_.with_columns(dim), values = values_.with_columns(value_dim);
    const Matrix dk{sums.dk, round_up(dim, kPadding)}, dv{sums.dv, round_up(value_dim, kPadding)};
    const Matrix dq = dq_.whole(), d_scores = d_scores_.whole();

    const auto read_both_ways = [&](const Head& from, Matrix by_query, Matrix by_dim) {
      clear(by_query, kCell, from.dim());
      from.read(by_query, planning::tokens_of(row) & plan.live.queries, row * kCell);
      plan.read_transposed(from, by_dim, row);
    };
    read_both_ways(q, queries, queries_by_dim_.whole());
    read_both_ways(d_out, d_outs, d_outs_by_dim_.whole());
    clear(dq, dim, kCell);

    const Range own = plan.queries(row), columns = planning::cells_of(plan.band.seen_by(own) & plan.live.keys);
    for (int column = columns.begin; column < columns.end; ++column) {
      const int slot = plan.slot(row, column);
      if (slot == planning::kEmptySlot) continue;
      const Range live = plan.live_keys(column);
      k.read(keys, live, live.begin);
      v.read(values, live, live.begin);
      cell_.compute(plan, row, column, slot, keys, queries_by_dim_.whole(), dim);
      multiply(d_scores, values, d_outs_by_dim_.whole(), {live.size(), own.size(), value_dim}, Into::kOverwrite);
      differentiate(problem, plan, row);
      multiply(dq, keys.transposed(), d_scores, {dim, own.size(), live.size()}, Into::kAdd);
      multiply(dk.from_row(live.begin), d_scores, queries, {live.size(), dim, own.size()}, Into::kAdd);
      multiply(dv.from_row(live.begin), cell_.values(), d_outs, {live.size(), value_dim, own.size()}, Into::kAdd);
    }
    const Head result(problem.dq, plan.batch, plan.head);
    for (int n = 0; n < own.size(); ++n) result.write(own.begin + n, dq.transposed(), n, setting.scoring.scale);
  }

 private:
  /// Turns the scores into weights after dropout, and dP into the gradient of scale * q·k.
  void differentiate(const BackwardProblem& problem, const HeadPlan& plan, int row) {
    const Setting& setting = problem.setting;
    const RowStatistics& rows =
        problem.rows.statistics[int64_t{setting.unit(plan.batch, plan.head)} * setting.plan.rows + row];
    const Matrix d_scores = d_scores_.whole();
    const bool drops = static_cast<bool>(setting.dropout), caps = setting.scoring.softcap != 0;
    cell_.update([&](Floats score, int key, int query) {
      const auto after_dropout = [&](Floats value) {
        return drops ? cell_.after_dropout(value * setting.dropout.gain, key, query) : value;
      };
      // No weight is above 1, however a huge `lse` was rounded.
      const Floats exponent = score * kLog2E - load(rows.lse_in_bits + query);
      const Floats weight = exp2(exponent > 1.0F ? Floats{} : exponent);
      const Floats d_score = weight * (after_dropout(load(d_scores[key] + query)) - load(rows.delta + query));
      if (problem.d_bias) add_to_bias(problem.d_bias, plan, d_score, key, query);
      store(d_scores[key] + query, caps ? d_score * load(cell_.derivatives()[key] + query) : d_score);
      return after_dropout(weight);
    });
  }

  void add_to_bias(const View& d_bias, const HeadPlan& plan, Floats d_score, int key, int query) const {
    const int j = cell_.keys().begin + key, first = cell_.queries().begin + query;
    for (int lane = 0; lane < lesser(kLanes, cell_.queries().end - first); ++lane) {
      if (d_score[lane] == 0) continue;
      atomic_add<float>(d_bias.as<float>() + d_bias.offset(plan.batch, plan.head, first + lane, j), d_score[lane]);
    }
  }

  Buffer<kCell, kMaxHeadDim> queries_, d_outs_, keys_, values_;
  Buffer<kMaxHeadDim, kCell> queries_by_dim_, d_outs_by_dim_, dq_;
  Buffer<kCell, kCell> d_scores_;
  CellScores cell_;
};

[[gnu::flatten]] inline void backward(const BackwardProblem& problem, Share share, KeyGradients sums, void* workspace) {
  const Setting& setting = problem.setting;
  const int rows = setting.plan.rows;
  for (int64_t n = share.index; n < int64_t{setting.group()} * rows; n += share.count) {
    const HeadPlan plan{setting, share.batch, share.kv_head * setting.group() + static_cast<int>(n / rows)};
    static_cast<BackwardWorkspace*>(workspace)->run_row(problem, plan, static_cast<int>(n % rows), sums);
  }
}

}  // namespace anymask::cpu::ANYMASK_ISA
