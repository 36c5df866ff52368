// Compiled once for each ANYMASK_ELEMENT and ANYMASK_GENERATION.
#include "gpu/sm80/forward.cuh"

namespace anymask::portable {
namespace {

template <bool kWithOptions>
void launch_first_that_fits(Executor& executor, const ForwardProblem& problem, const Card& card) {
  with_first_that_fits<kForwardShapes, Generation::ANYMASK_GENERATION>(problem, card, [&]<int kIndex>() {
    using Kernel = ForwardKernel<ANYMASK_ELEMENT, kIndex, kWithOptions, Generation::ANYMASK_GENERATION>;
    using Shared = typename Kernel::Shared;
    constexpr int kLastTilesPerMultiprocessor = 6;
    const Setting& setting = problem.setting;
    const int64_t ranks = int64_t{setting.plan.side<Major::kQuery>().tiles} * planning::kTileCells / Kernel::kCells;
    const gpu::WorkOrder order(setting.shape.batch, setting.shape.heads, ranks, setting.group(),
                               kLastTilesPerMultiprocessor * card.multiprocessors);
    const int stages = stages_for<Shared>(card, Kernel::kThreads);
    gpu::launch<run_block<Kernel>>(executor, order.tickets(), Kernel::kThreads, bytes_with<Shared>(stages),
                                   ForwardParams{Heads::of(problem.q), Heads::of(problem.k), Heads::of(problem.v),
                                                 Heads::of(problem.out), setting, problem.lse, order, stages});
  });
}

}  // namespace

template <>
void launch_forward<ANYMASK_ELEMENT, Generation::ANYMASK_GENERATION>(Executor& executor, const ForwardProblem& problem,
                                                                     const Card& card) {
  problem.setting.is_plain() ? launch_first_that_fits<false>(executor, problem, card)
                             : launch_first_that_fits<true>(executor, problem, card);
}

}  // namespace anymask::portable
