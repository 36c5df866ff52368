// Compiled once for each ANYMASK_ELEMENT.
#include "gpu/sm90/decode.cuh"
#include "gpu/sm90/passes.h"

namespace anymask::hopper {
namespace {

template <class Element, int kShapeIndex = 0>
void launch_first_that_fits(Executor& executor, const serving::Problem& problem) {
  using Config = ServingConfig<Element, kShapeIndex, serving::Call::kAny>;
  using Usual = ServingConfig<Element, kShapeIndex, serving::Call::kUsual>;
  if constexpr (kShapeIndex + 1 < kServingShapes.size()) {
    if (problem.k.shape[3] > Config::kDim || problem.v.shape[3] > Config::kValueDim) {
      return launch_first_that_fits<Element, kShapeIndex + 1>(executor, problem);
    }
  }
  const serving::Scene& scene = problem.scene;
  const int rows = scene.setting.shape.q_len * scene.group;
  const bool one_rests = Config::kHoldsQueries && rows <= kCell;
  const int hands = one_rests && !problem.batch_invariant ? 2 : 1;
  ServingParams params{
      {},
      {},
      serving::Job::make(executor, problem, Config::kRows, gpu::properties(executor.device()).multiprocessors, hands),
      rows > Config::kRows ? ptx::Reuse::kLikely : ptx::Reuse::kNone};
  const serving::Job& job = params.job;
  if (job.run != 0) params.k = HeadsMap::of(problem.k, job.run), params.v = HeadsMap::of(problem.v, job.run);
  const auto launch = job.is_usual() ? launch_blocks<ServingKernel<Usual>> : launch_blocks<ServingKernel<Config>>;
  launch(executor, job.schedule.blocks(), params);
  join_parts_early(executor, job.scene, job.schedule, job.results);
}

}  // namespace

template <>
void launch_serving<ANYMASK_ELEMENT>(Executor& executor, const serving::Problem& problem) {
  launch_first_that_fits<ANYMASK_ELEMENT>(executor, problem);
}

}  // namespace anymask::hopper
