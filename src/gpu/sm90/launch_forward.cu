// Compiled once for each ANYMASK_ELEMENT.
#include "gpu/sm90/forward.cuh"

namespace anymask::sm90 {
namespace {

constexpr int kLastTilesPerCta = 4;

template <class Config>
void launch(Executor& executor, const ForwardProblem& problem) {
  const AttentionParams& attn = problem.attn;
  const int room = gpu::properties(executor.device()).sm_count * Config::kCta.ctas_per_sm;
  const int ranks = attn.plan.tile_index<Major::kQuery>().tiles * kMaskTilesPerTile / Config::kWarpgroups;
  const gpu::RasterOrder order(attn.shape.batch, attn.shape.heads, ranks, attn.group(), kLastTilesPerCta * room);
  const int ctas = min(order.work_count(), room);
  const auto map = [&](const Tensor& tensor, int rows) { return TmaTensor::of(tensor, rows, attn.plan.permutation); };
  launch_ctas<ForwardKernel<Config>>(
      executor, ctas,
      {map(problem.q, kMaskTile), map(problem.k, kMaskTile), map(problem.v, kMaskTile), map(problem.out, kWarpRows),
       attn, problem.lse, problem.descales, order, TileCounter(executor, order.work_count(), ctas), 0});
}

bool fits(const ForwardProblem& problem, int dim, int value_dim) {
  return problem.k.shape[3] <= dim && problem.v.shape[3] <= value_dim;
}

/// Whether the host can tell that no query sees many keys.
bool has_short_rows(const ForwardProblem& problem) {
  constexpr int64_t kShortRow = 512;
  const planning::Bands& bands = problem.attn.plan.bands;
  return bands.window.left + bands.window.right < kShortRow || (bands.kv_len <= kShortRow && !problem.batch_invariant);
}

template <class Element, bool kHasScoreMod, int kShapeIndex = 0>
void launch_first_that_fits(Executor& executor, const ForwardProblem& problem) {
  using Config = ForwardConfig<Element, kForwardShapes[kShapeIndex], kHasScoreMod>;
  if constexpr (kShapeIndex + 1 < kForwardShapes.size()) {
    if (!fits(problem, Config::kDim, Config::kValueDim)) {
      return launch_first_that_fits<Element, kHasScoreMod, kShapeIndex + 1>(executor, problem);
    }
  }
  launch<Config>(executor, problem);
}

}  // namespace

template <class Element>
void launch_forward(Executor& executor, const ForwardProblem& problem) {
  if constexpr (sizeof(Element) == 2) {
    if (problem.attn.score_mod() != ScoreModKind::kIdentity)
      return launch_first_that_fits<Element, true>(executor, problem);
    const bool skip_per_warpgroup = problem.attn.plan.skip_per_warpgroup;
    if (fits(problem, kSmallShape.dim, kSmallShape.value_dim) && (skip_per_warpgroup || has_short_rows(problem))) {
      return launch<ForwardConfig<Element, kSmallShape, false>>(executor, problem);
    }
    if (fits(problem, kFineShape.dim, kFineShape.value_dim) && skip_per_warpgroup) {
      return launch<ForwardConfig<Element, kFineShape, false>>(executor, problem);
    }
  }
  launch_first_that_fits<Element, false>(executor, problem);
}

template void launch_forward<ANYMASK_ELEMENT>(Executor& executor, const ForwardProblem& problem);

}  // namespace anymask::sm90
