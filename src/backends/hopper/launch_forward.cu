// Compiled once for each ANYMASK_ELEMENT.
#include "backends/hopper/forward.cuh"

namespace anymask::hopper {
namespace {

constexpr int kLastTilesPerBlock = 3;

template <class Element, bool kWithOptions, int kShapeIndex = 0>
void launch_first_that_fits(Executor& executor, const ForwardProblem& problem) {
  using Config = ForwardConfig<Element, kShapeIndex, kWithOptions>;
  const int64_t dim = problem.k.shape[3], value_dim = problem.v.shape[3];
  if constexpr (kShapeIndex + 1 < kForwardShapes.size()) {
    if (dim > Config::kDim || value_dim > Config::kValueDim) {
      return launch_first_that_fits<Element, kWithOptions, kShapeIndex + 1>(executor, problem);
    }
  }
  const Setting& setting = problem.setting;
  const gpu::Properties& card = gpu::properties(executor.device());
  const int tiles = setting.plan.side<Major::kQuery>().tiles;
  const auto order = gpu::WorkOrder::make(setting.shape.batch * setting.shape.heads, tiles, setting.group(),
                                          kLastTilesPerBlock * card.multiprocessors);
  const int blocks = lesser(order.tickets(), card.multiprocessors);
  int* next_ticket = order.tickets() > blocks ? executor.zeroed_scratch<int>(1) : nullptr;
  launch_blocks<ForwardKernel<Config>>(
      executor, blocks,
      {HeadsMap::of(problem.q, kQueryRows), HeadsMap::of(problem.k, kCell), HeadsMap::of(problem.v, kCell),
       HeadsMap::of(problem.out, tile::kWarpRows), setting, problem.lse, problem.scales, order, next_ticket, 0});
}

}  // namespace

template <class Element>
void launch_forward(Executor& executor, const ForwardProblem& problem) {
  if constexpr (sizeof(Element) == 2) {
    if (!problem.setting.is_plain()) return launch_first_that_fits<Element, true>(executor, problem);
  }
  launch_first_that_fits<Element, false>(executor, problem);
}

template void launch_forward<ANYMASK_ELEMENT>(Executor& executor, const ForwardProblem& problem);

}  // namespace anymask::hopper
