// Compiled once for each ANYMASK_ELEMENT and ANYMASK_GENERATION.
#include "gpu/sm80/decode.cuh"
#include "gpu/sm80/key_weights.cuh"

namespace anymask::sm80 {

constexpr Generation kGeneration = Generation::ANYMASK_GENERATION;

template <>
void launch_decode<ANYMASK_ELEMENT, kGeneration>(Executor& executor, const decode::Problem& problem, const Card& card) {
  constexpr int kShapes = kGeneration == Generation::kTuring ? 2 : decode::kWarpShapes.size();
  const decode::DecodeArgs args = decode::launch_warps<ANYMASK_ELEMENT, kShapes>(executor, problem, card.shared_bytes);
  decode::combine_splits(executor, args.call, args.schedule, args.outputs);
}

template <>
void launch_key_weights<ANYMASK_ELEMENT, kGeneration>(Executor& executor, const KeyWeightsProblem& problem) {
  using Kernel = KeyWeightsKernel<ANYMASK_ELEMENT, kGeneration>;
  const AttentionParams& attn = problem.attn;
  const gpu::RasterOrder order(attn.shape.batch, attn.shape.heads, attn.plan.columns, attn.group(), 0);
  gpu::launch<run_cta<Kernel>>(executor, order.work_count(), Kernel::kThreads,
                               bytes_with<typename Kernel::Shared>(ceil_div(problem.k.shape[3], kMaskTile)),
                               KeyWeightsParams{problem.q, problem.k, attn, problem.lse, problem.totals, order});
}

}  // namespace anymask::sm80
