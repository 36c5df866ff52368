// `index_weights` and `key_weights`: it recomputes P over a union (slabs.cuh), and adds it up for each list or key.
#pragma once

#include "gpu/common/list_adder.cuh"
#include "gpu/generic/slabs.cuh"

namespace anymask::generic {

struct WeightsParams {
  gather::WeightsArgs args;
  Streaming streaming;
  View key_totals;
};

template <class Variant>
struct WeightsKernel {
  using Params = WeightsParams;
  using Shared = SharedSlabs<MathOf<Variant>, 0>;
  static constexpr int kThreads = generic::kThreads;

  static void launch(Executor& executor, const gather::WeightsProblem& problem, const Target& target) {
    const Params params{{problem, kMaskTile}, {problem, Shared::stages_for(target)}, problem.key_totals};
    launch_ctas<WeightsKernel>(executor, params.args.schedule.count(), params);
  }

  ANYMASK_DEVICE void run() {
    const gather::WeightsArgs& args = params.args;
    const gather::WorkTile work = args.schedule.at(args.call, blockIdx.x);
    if (work.steps.empty()) return;
    const int first_row = work.rows.begin + warp_row();
    const gather::RowValues rows(args.call, args.statistics, work, first_row);
    const gather::ListAdder adder(args, work, first_row);
    for_each_step<Variant>(args, params.streaming, work, shared, [&](int step, Sums& scores) {
#pragma unroll
      for (int n = 0; n < 32; ++n) scores[n] = rows.p(scores[n], n);
      params.key_totals ? add_to_keys(work, step, gather::ListAdder::column_sums(scores)) : adder.add(step, scores);
    });
  }

  ANYMASK_DEVICE void add_to_keys(const gather::WorkTile& work, int step, float2 sums) const {
    const View& totals = params.key_totals;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int key = params.args.call.unions.key(work.index, step, 2 * ptx::lane() + n);
      ptx::red_add_if(totals.as<float>() + totals.offset(work.batch, work.first_head, key), key != gather::kNoKey,
                      n == 0 ? sums.x : sums.y);
    }
  }

  const Params& params;
  Shared& shared;
};

}  // namespace anymask::generic
