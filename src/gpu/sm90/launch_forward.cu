// Compiled once for each ANYMASK_ELEMENT.
#include "gpu/sm90/forward.cuh"

namespace anymask::hopper {
namespace {

constexpr int kLastTilesPerBlock = 4;

template <class Config>
void launch(Executor& executor, const ForwardProblem& problem) {
  const Setting& setting = problem.setting;
  const int room = gpu::properties(executor.device()).multiprocessors * Config::kBlock.neighbours;
  const int ranks = setting.plan.side<Major::kQuery>().tiles * planning::kTileCells / Config::kGroups;
  const gpu::WorkOrder order(setting.shape.batch, setting.shape.heads, ranks, setting.group(),
                             kLastTilesPerBlock * room);
  const int blocks = lesser(order.tickets(), room);
  const auto map = [&](const Tensor& tensor, int rows) { return HeadsMap::of(tensor, rows, setting.plan.patches); };
  launch_blocks<ForwardKernel<Config>>(
      executor, blocks,
      {map(problem.q, kCell), map(problem.k, kCell), map(problem.v, kCell), map(problem.out, tile::kWarpRows), setting,
       problem.lse, problem.scales, order, TicketCounter(executor, order.tickets(), blocks), 0});
}

bool fits(const ForwardProblem& problem, int dim, int value_dim) {
  return problem.k.shape[3] <= dim && problem.v.shape[3] <= value_dim;
}

/// Whether the host can tell that no query sees many keys.
bool has_short_rows(const ForwardProblem& problem) {
  constexpr int64_t kShortRow = 512;
  const planning::Bands& bands = problem.setting.plan.bands;
  return bands.window.left + bands.window.right < kShortRow || (bands.kv_len <= kShortRow && !problem.batch_invariant);
}

template <class Element, bool kWithOptions, int kShapeIndex = 0>
void launch_first_that_fits(Executor& executor, const ForwardProblem& problem) {
  using Config = ForwardConfig<Element, kForwardShapes[kShapeIndex], kWithOptions>;
  if constexpr (kShapeIndex + 1 < kForwardShapes.size()) {
    if (!fits(problem, Config::kDim, Config::kValueDim)) {
      return launch_first_that_fits<Element, kWithOptions, kShapeIndex + 1>(executor, problem);
    }
  }
  launch<Config>(executor, problem);
}

}  // namespace

template <class Element>
void launch_forward(Executor& executor, const ForwardProblem& problem) {
  if constexpr (sizeof(Element) == 2) {
    if (!problem.setting.is_plain()) return launch_first_that_fits<Element, true>(executor, problem);
    const bool is_fine = problem.setting.plan.is_fine;
    if (fits(problem, kSmallShape.dim, kSmallShape.value_dim) && (is_fine || has_short_rows(problem))) {
      return launch<ForwardConfig<Element, kSmallShape, false>>(executor, problem);
    }
    if (fits(problem, kFineShape.dim, kFineShape.value_dim) && is_fine) {
      return launch<ForwardConfig<Element, kFineShape, false>>(executor, problem);
    }
  }
  launch_first_that_fits<Element, false>(executor, problem);
}

template void launch_forward<ANYMASK_ELEMENT>(Executor& executor, const ForwardProblem& problem);

}  // namespace anymask::hopper
