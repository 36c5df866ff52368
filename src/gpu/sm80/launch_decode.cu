// Compiled once for each ANYMASK_ELEMENT and ANYMASK_GENERATION.
#include "gpu/sm80/decode.cuh"
#include "gpu/sm80/key_weights.cuh"

namespace anymask::portable {

constexpr Generation kGeneration = Generation::ANYMASK_GENERATION;

template <>
void launch_serving<ANYMASK_ELEMENT, kGeneration>(Executor& executor, const serving::Problem& problem,
                                                  const Card& card) {
  constexpr int kShapes = kGeneration == Generation::kTuring ? 2 : serving::kWarpShapes.size();
  const serving::Job job = serving::launch_warps<ANYMASK_ELEMENT, kShapes>(executor, problem, card.shared_bytes);
  serving::join_parts(executor, job.scene, job.schedule, job.results);
}

template <>
void launch_key_weights<ANYMASK_ELEMENT, kGeneration>(Executor& executor, const KeyWeightsProblem& problem) {
  using Kernel = KeyWeightsKernel<ANYMASK_ELEMENT, kGeneration>;
  const Setting& setting = problem.setting;
  const gpu::WorkOrder order(setting.shape.batch, setting.shape.heads, setting.plan.columns, setting.group(), 0);
  gpu::launch<run_block<Kernel>>(
      executor, order.tickets(), Kernel::kThreads,
      bytes_with<typename Kernel::Shared>(ceil_div(problem.k.shape[3], kCell)),
      KeyWeightsParams{Heads::of(problem.q), Heads::of(problem.k), setting, problem.lse, problem.totals, order});
}

}  // namespace anymask::portable
