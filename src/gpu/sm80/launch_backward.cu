// Compiled once for each ANYMASK_ELEMENT and ANYMASK_GENERATION.
#include "gpu/sm80/backward.cuh"

namespace anymask::sm80 {
namespace {

template <bool kHasScoreMod>
void launch_first_that_fits(Executor& executor, const BackwardProblem& problem, const Card& card) {
  with_first_that_fits<kBackwardShapes, Generation::ANYMASK_GENERATION>(problem, card, [&]<int kIndex>() {
    using Kernel = BackwardKernel<ANYMASK_ELEMENT, kIndex, kHasScoreMod, Generation::ANYMASK_GENERATION>;
    using Shared = typename Kernel::Shared;
    constexpr BackwardShape kShape = kBackwardShapes[kIndex];
    const gpu::BackwardSchedule schedule = gpu::schedule_backward(
        executor, problem, kShape.kv_mask_tiles, kShape.dim, kShape.value_dim, card.sm_count * 256 / Kernel::kThreads);
    const int stages = kShape.compact ? 1 : stages_for<Shared>(card, Kernel::kThreads);
    gpu::launch<run_cta<Kernel>>(
        executor, schedule.work_count, Kernel::kThreads, bytes_with<Shared>(stages),
        BackwardParams{problem.q, problem.k, problem.v, problem.d_out, problem.dk, problem.dv, problem.attn, schedule,
                       problem.preprocess.statistics, problem.d_bias, stages});
    gpu::postprocess_dq(executor, problem, schedule, gpu::DqOrder::kByFloats);
  });
}

}  // namespace

template <>
void launch_backward<ANYMASK_ELEMENT, Generation::ANYMASK_GENERATION>(Executor& executor,
                                                                      const BackwardProblem& problem,
                                                                      const Card& card) {
  problem.attn.score_mod() == ScoreModKind::kIdentity ? launch_first_that_fits<false>(executor, problem, card)
                                                      : launch_first_that_fits<true>(executor, problem, card);
}

}  // namespace anymask::sm80
