// Compiled once for each ANYMASK_ELEMENT.
#include "gpu/sm90/backward.cuh"

namespace anymask::hopper {
namespace {

template <class Element, bool kWithOptions, int kShapeIndex = 0>
void launch_first_that_fits(Executor& executor, const BackwardProblem& problem) {
  using Config = BackwardConfig<Element, kShapeIndex, kWithOptions>;
  if constexpr (kShapeIndex + 1 < kBackwardShapes.size()) {
    if (problem.k.shape[3] > Config::kDim || problem.v.shape[3] > Config::kValueDim) {
      return launch_first_that_fits<Element, kWithOptions, kShapeIndex + 1>(executor, problem);
    }
  }
  const int multiprocessors = gpu::properties(executor.device()).multiprocessors;
  const gpu::BackwardWork work = gpu::share_backward(executor, problem, Config::kKeyCells, Config::kDim,
                                                     Config::kValueDim, multiprocessors, !problem.deterministic);
  const auto map = [&](const Tensor& tensor, int rows) {
    return HeadsMap::of(tensor, rows, problem.setting.plan.patches);
  };
  launch_blocks<BackwardKernel<Config>>(
      executor, lesser(work.tickets, multiprocessors),
      {map(problem.q, kCell), map(problem.k, kCell), map(problem.v, kCell), map(problem.d_out, kCell),
       map(problem.dk, tile::kWarpRows), map(problem.dv, tile::kWarpRows), problem.setting, work,
       problem.rows.statistics, problem.d_bias});
  if (problem.deterministic) gpu::finish_dq(executor, problem, work, gpu::DqOrder::kByFours);
}

}  // namespace

template <class Element>
void launch_backward(Executor& executor, const BackwardProblem& problem) {
  if (!problem.setting.is_plain()) return launch_first_that_fits<Element, true>(executor, problem);
  launch_first_that_fits<Element, false>(executor, problem);
}

template void launch_backward<ANYMASK_ELEMENT>(Executor& executor, const BackwardProblem& problem);

}  // namespace anymask::hopper
