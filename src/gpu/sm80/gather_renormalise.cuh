// Finds the row max and row sum again where the LSE is huge (attention/row_statistics.h). Most calls have no such row,
// so a CTA first looks at several work tiles at once, and most often ends there.
#pragma once

#include "gpu/sm80/gather_slabs.cuh"

namespace anymask::sm80 {

struct GatherRenormaliseParams {
  gather::Args args;
  Float8Inputs float8;
  RowStatistics* statistics;
  int* any_huge;
};

template <class Variant>
struct GatherRenormaliseKernel {
  using Element = typename Variant::Element;
  using Params = GatherRenormaliseParams;
  using Shared = typename SlabStream<Element>::Stages;
  static constexpr int kThreads = kGatherThreads, kTilesPerCta = 16, kThreadsPerTile = kThreads / kTilesPerCta;

  static void launch(Executor& executor, const gather::RenormaliseProblem& problem, const Target& /*target*/) {
    const Params params{{problem, kMaskTile}, Float8Inputs(problem), problem.statistics, problem.any_huge};
    gpu::launch<run_cta<GatherRenormaliseKernel>>(executor, ceil_div(params.args.schedule.count(), kTilesPerCta),
                                                  kThreads, sizeof(Shared), params);
  }

  ANYMASK_DEVICE void run() {
    const auto& [call, schedule, q, kv] = params.args;
    const int thread = ptx::thread_index(), own = blockIdx.x + thread / kThreadsPerTile * gridDim.x;
    bool is_huge = false;
    if (own < schedule.count()) {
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
    for_each_step<Element>(params.args, params.float8, work, shared,
                           [&](int /*step*/, tile::Accumulator<kMaskTile>& scores) {
#pragma unroll
                             for (int n = 0; n < 32; ++n) states[half_of(n)].add(scores[n]);
                           });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = tile::row_max(states[half].max);
      const SoftmaxState whole{top, tile::row_sum(states[half].sum * states[half].rescale(top))};
      const int index = work.rows.begin + fragment_row(ptx::thread_index(), 2 * half);
      if (ptx::lane() % 4 != 0 || index >= work.rows.end) continue;
      const Pair row = call.pair(work, index);
      params.statistics[call.statistics_tile(row)].renormalise(row.query % kMaskTile, whole,
                                                               call.attn.score_options.sink(row.head));
    }
  }

  const Params& params;
  Shared& shared;
};

}  // namespace anymask::sm80
