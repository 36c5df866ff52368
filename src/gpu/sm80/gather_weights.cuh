// `index_weights`: it recomputes P over a union of lists (gather_slabs.cuh), and adds it up for each list.
#pragma once

#include "gpu/common/list_adder.cuh"
#include "gpu/sm80/gather_slabs.cuh"

namespace anymask::sm80 {

struct GatherWeightsParams {
  gather::WeightsArgs args;
  Float8Inputs float8;
};

template <class Variant>
struct GatherWeightsKernel {
  using Element = typename Variant::Element;
  using Params = GatherWeightsParams;
  using Shared = typename SlabStream<Element>::Stages;
  static constexpr int kThreads = kGatherThreads;

  static void launch(Executor& executor, const gather::WeightsProblem& problem, const Target& /*target*/) {
    const Params params{{problem, kMaskTile}, Float8Inputs(problem)};
    gpu::launch<run_cta<GatherWeightsKernel>>(executor, params.args.schedule.count(), kThreads, sizeof(Shared), params);
  }

  ANYMASK_DEVICE void run() {
    const gather::WeightsArgs& args = params.args;
    const gather::WorkTile work = args.schedule.at(args.call, blockIdx.x);
    if (work.steps.empty()) return;
    const int first_row = work.rows.begin + SlabStream<Element>::warp_row();
    const gather::RowValues rows(args.call, args.statistics, work, first_row);
    const gather::ListAdder adder(args, work, first_row);
    for_each_step<Element>(args, params.float8, work, shared, [&](int step, tile::Accumulator<kMaskTile>& scores) {
#pragma unroll
      for (int n = 0; n < 32; ++n) scores[n] = rows.p(scores[n], n);
      adder.add(step, scores);
    });
  }

  const Params& params;
  Shared& shared;
};

}  // namespace anymask::sm80
