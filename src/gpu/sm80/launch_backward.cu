// Compiled once for each ANYMASK_ELEMENT and ANYMASK_GENERATION.
#include "gpu/sm80/backward.cuh"

namespace anymask::portable {
namespace {

template <bool kWithOptions>
void launch_first_that_fits(Executor& executor, const BackwardProblem& problem, const Card& card) {
  with_first_that_fits<kBackwardShapes, Generation::ANYMASK_GENERATION>(problem, card, [&]<int kIndex>() {
    using Kernel = BackwardKernel<ANYMASK_ELEMENT, kIndex, kWithOptions, Generation::ANYMASK_GENERATION>;
    using Shared = typename Kernel::Shared;
    constexpr BackwardShape kShape = kBackwardShapes[kIndex];
    const gpu::BackwardWork work = gpu::share_backward(executor, problem, kShape.key_cells, kShape.dim,
                                                       kShape.value_dim, card.multiprocessors * 256 / Kernel::kThreads);
    const int stages = kShape.compact ? 1 : stages_for<Shared>(card, Kernel::kThreads);
    gpu::launch<run_block<Kernel>>(
        executor, work.tickets, Kernel::kThreads, bytes_with<Shared>(stages),
        BackwardParams{Heads::of(problem.q), Heads::of(problem.k), Heads::of(problem.v), Heads::of(problem.d_out),
                       Heads::of(problem.dk), Heads::of(problem.dv), problem.setting, work, problem.rows.statistics,
                       problem.d_bias, stages});
    gpu::finish_dq(executor, problem, work, gpu::DqOrder::kByFloats);
  });
}

}  // namespace

template <>
void launch_backward<ANYMASK_ELEMENT, Generation::ANYMASK_GENERATION>(Executor& executor,
                                                                      const BackwardProblem& problem,
                                                                      const Card& card) {
  problem.setting.is_plain() ? launch_first_that_fits<false>(executor, problem, card)
                             : launch_first_that_fits<true>(executor, problem, card);
}

}  // namespace anymask::portable
