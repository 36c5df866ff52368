// Compiled once for each ANYMASK_ELEMENT and ANYMASK_GENERATION.
#include "gpu/sm80/forward.cuh"

namespace anymask::sm80 {
namespace {

template <bool kHasScoreMod>
void launch_first_that_fits(Executor& executor, const ForwardProblem& problem, const Card& card) {
  with_first_that_fits<kForwardShapes, Generation::ANYMASK_GENERATION>(problem, card, [&]<int kIndex>() {
    using Kernel = ForwardKernel<ANYMASK_ELEMENT, kIndex, kHasScoreMod, Generation::ANYMASK_GENERATION>;
    using Shared = typename Kernel::Shared;
    constexpr int kLastTilesPerSm = 6;
    const AttentionParams& attn = problem.attn;
    const int64_t ranks = int64_t{attn.plan.tile_index<Major::kQuery>().tiles} * kMaskTilesPerTile / Kernel::kMaskTiles;
    const gpu::RasterOrder order(attn.shape.batch, attn.shape.heads, ranks, attn.group(),
                                 kLastTilesPerSm * card.sm_count);
    const int stages = stages_for<Shared>(card, Kernel::kThreads);
    gpu::launch<run_cta<Kernel>>(
        executor, order.work_count(), Kernel::kThreads, bytes_with<Shared>(stages),
        ForwardParams{problem.q, problem.k, problem.v, problem.out, attn, problem.lse, order, stages});
  });
}

}  // namespace

template <>
void launch_forward<ANYMASK_ELEMENT, Generation::ANYMASK_GENERATION>(Executor& executor, const ForwardProblem& problem,
                                                                     const Card& card) {
  problem.attn.score_mod() == ScoreModKind::kIdentity ? launch_first_that_fits<false>(executor, problem, card)
                                                      : launch_first_that_fits<true>(executor, problem, card);
}

}  // namespace anymask::sm80
