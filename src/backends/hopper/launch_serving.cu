// Compiled once for each ANYMASK_ELEMENT.
#include <numeric>

#include "backends/hopper/passes.h"
#include "backends/hopper/serving.cuh"

namespace anymask::hopper {
namespace {

/// A box must lie within one page. Very small ones would take more instructions than cp.async does.
int box_rows_for(const serving::Problem& problem) {
  if (!problem.scene.pages.table) return kCell;
  const int rows = std::gcd(problem.scene.pages.size, kCell);
  return rows >= 16 && problem.k.shape[0] > 0 ? rows : 0;
}

template <class Element, int kShapeIndex = 0>
void launch_first_that_fits(Executor& executor, const serving::Problem& problem) {
  using Config = ServingConfig<Element, kShapeIndex>;
  if constexpr (kShapeIndex + 1 < kServingShapes.size()) {
    if (problem.k.shape[3] > Config::kDim || problem.v.shape[3] > Config::kValueDim) {
      return launch_first_that_fits<Element, kShapeIndex + 1>(executor, problem);
    }
  }
  ServingParams params{{}, {}, getenv("NOTMA") ? 0 : box_rows_for(problem),
                       serving::Job::make(executor, problem, Config::kRows, gpu::properties(executor.device()).multiprocessors)};
  if (params.box_rows != 0) params.k = HeadsMap::of(problem.k, params.box_rows), params.v = HeadsMap::of(problem.v, params.box_rows);
  const serving::Job& job = params.job;
  launch_blocks<ServingKernel<Config>>(executor, job.schedule.blocks(), params);
  join_parts_early(executor, job.scene, job.schedule, job.results);
}

}  // namespace

template <>
void launch_serving<ANYMASK_ELEMENT>(Executor& executor, const serving::Problem& problem) {
  launch_first_that_fits<ANYMASK_ELEMENT>(executor, problem);
}

}  // namespace anymask::hopper
