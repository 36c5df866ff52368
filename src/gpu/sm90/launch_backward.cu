// Compiled once for each ANYMASK_ELEMENT.
#include "gpu/sm90/backward.cuh"

namespace anymask::sm90 {
namespace {

template <class Element, bool kHasScoreMod, int kShapeIndex = 0>
void launch_first_that_fits(Executor& executor, const BackwardProblem& problem) {
  using Config = BackwardConfig<Element, kShapeIndex, kHasScoreMod>;
  if constexpr (kShapeIndex + 1 < kBackwardShapes.size()) {
    if (problem.k.shape[3] > Config::kDim || problem.v.shape[3] > Config::kValueDim) {
      return launch_first_that_fits<Element, kHasScoreMod, kShapeIndex + 1>(executor, problem);
    }
  }
  const int sm_count = gpu::properties(executor.device()).sm_count;
  const gpu::BackwardSchedule schedule = gpu::schedule_backward(executor, problem, Config::kKvMaskTiles, Config::kDim,
                                                                Config::kValueDim, sm_count, !problem.deterministic);
  const auto map = [&](const Tensor& tensor, int rows) {
    return TmaTensor::of(tensor, rows, problem.attn.plan.permutation);
  };
  launch_ctas<BackwardKernel<Config>>(
      executor, min(schedule.work_count, sm_count),
      {map(problem.q, kMaskTile), map(problem.k, kMaskTile), map(problem.v, kMaskTile), map(problem.d_out, kMaskTile),
       map(problem.dk, kWarpRows), map(problem.dv, kWarpRows), problem.attn, schedule, problem.preprocess.statistics,
       problem.d_bias});
  if (problem.deterministic) gpu::postprocess_dq(executor, problem, schedule, gpu::DqOrder::kByFours);
}

}  // namespace

template <class Element>
void launch_backward(Executor& executor, const BackwardProblem& problem) {
  if (problem.attn.score_mod() != ScoreModKind::kIdentity)
    return launch_first_that_fits<Element, true>(executor, problem);
  launch_first_that_fits<Element, false>(executor, problem);
}

template void launch_backward<ANYMASK_ELEMENT>(Executor& executor, const BackwardProblem& problem);

}  // namespace anymask::sm90
