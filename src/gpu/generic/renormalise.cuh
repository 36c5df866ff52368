// Finds the row max and row sum again where the LSE is huge (attention/row_statistics.h). Most calls have no such row,
// so a CTA first looks at several work tiles at once, and most often ends there. It also finds every row's largest
// score, for the forward kernels that do not.
#pragma once

#include "gpu/generic/slabs.cuh"

namespace anymask::generic {

struct RenormaliseParams {
  gather::Args args;
  Streaming streaming;
  RowStatistics* statistics;
  int* any_huge;
  View max_score;
};

template <class Variant>
struct RenormaliseKernel {
  using Params = RenormaliseParams;
  using Shared = SharedSlabs<MathOf<Variant>, 0>;
  static constexpr int kThreads = generic::kThreads, kTilesPerCta = 16, kThreadsPerTile = kThreads / kTilesPerCta;

  static void launch(Executor& executor, const gather::RenormaliseProblem& problem, const Target& target) {
    const Params params{{problem, kMaskTile},
                        {problem, Shared::stages_for(target)},
                        problem.statistics,
                        problem.any_huge,
                        problem.max_score};
    launch_ctas<RenormaliseKernel>(
        executor, ceil_div(params.args.schedule.count(), problem.max_score ? 1 : kTilesPerCta), params);
  }

  ANYMASK_DEVICE void run() {
    const auto& [call, schedule, q, kv] = params.args;
    const int thread = ptx::thread_index(), own = blockIdx.x + thread / kThreadsPerTile * gridDim.x;
    bool is_huge = bool{params.max_score};
    if (own < schedule.count() && !is_huge) {
      const gather::WorkTile work = schedule.at(call, own);
      for (int index = work.rows.begin + thread % kThreadsPerTile; index < work.rows.end; index += kThreadsPerTile) {
        const Pair row = call.pair(work, index);
        is_huge |= params.statistics[call.statistics_tile(row)].is_huge(row.query % kMaskTile);
      }
    }
    if (!__syncthreads_or(is_huge)) return;
    if (params.any_huge != nullptr) *params.any_huge = 1;
    for (int index = blockIdx.x; index < schedule.count(); index += gridDim.x) {
      if (__syncthreads_or(is_huge && own == index)) renormalise(schedule.at(call, index));
    }
  }

  ANYMASK_DEVICE void renormalise(const gather::WorkTile& work) {
    const gather::Params& call = params.args.call;
    SoftmaxState states[2] = {{-kInfinity, 0}, {-kInfinity, 0}};
    for_each_step<Variant>(params.args, params.streaming, work, shared, [&](int /*step*/, Sums& scores) {
#pragma unroll
      for (int n = 0; n < 32; ++n) {
        SoftmaxState& own = states[half_of(n)];
        params.max_score ? void(own.max = fmaxf(own.max, scores[n])) : own.add(scores[n]);
      }
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = tile::row_max(states[half].max);
      const SoftmaxState whole{top, tile::row_sum(states[half].sum * states[half].rescale(top))};
      const int index = work.rows.begin + fragment_row(ptx::thread_index(), 2 * half);
      if (ptx::lane() % 4 != 0 || index >= work.rows.end) continue;
      const Pair row = call.pair(work, index);
      if (const View& to = params.max_score) {
        to.as<float>()[to.offset(row.entry, row.head, row.query)] = top;
        continue;
      }
      params.statistics[call.statistics_tile(row)].renormalise(row.query % kMaskTile, whole,
                                                               call.attn.score_options.sink(row.head));
    }
  }

  const Params& params;
  Shared& shared;
};

}  // namespace anymask::generic
