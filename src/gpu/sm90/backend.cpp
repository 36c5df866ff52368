#include "attention/backend.h"
#include "core/gpu.h"
#include "gpu/common/variant.h"
#include "gpu/sm90/passes.h"
#include "gpu/sm90/variants.h"

namespace anymask::sm90 {
namespace {

BackendStatus status(Device device) {
  const gpu::Properties& card = gpu::properties(device);
  if (card.capability == 90) return {Backend::kHopper, true, card.name};
  return {Backend::kHopper, false, gpu::lacks_capability(card, "9.0")};
}

void check(Device /*device*/, DType dtype, int64_t /*dim*/) { gpu::check_element_type(dtype); }

/// With 8-bit inputs only Q Kᵀ is an 8-bit product. 16-bit weights and 32-bit sums keep long rows accurate.
/// With score options, those bound the kernel, and it gains nothing from 8 bits.
void forward_float8(Executor& executor, ForwardProblem problem) {
  problem.v = dequantise(executor, problem.v, problem.descales.v, 1);
  if (problem.attn.score_mod() == ScoreModKind::kIdentity) return launch_forward<Float8>(executor, problem);
  problem.q = dequantise(executor, problem.q, problem.descales.q, problem.attn.group());
  problem.k = dequantise(executor, problem.k, problem.descales.k, 1);
  launch_forward<BFloat16>(executor, problem);
}

void forward(Executor& executor, const ForwardProblem& problem) {
  if (problem.q.dtype == DType::kFloat8E4M3) return forward_float8(executor, problem);
  gpu::with_element(problem.q.dtype, [&]<class Element>() { launch_forward<Element>(executor, problem); });
}

void backward(Executor& executor, const BackwardProblem& problem) {
  gpu::with_element(problem.q.dtype, [&]<class Element>() { launch_backward<Element>(executor, problem); });
}

void decode(Executor& executor, const decode::Problem& problem) {
  if (problem.k.dtype == DType::kFloat8E4M3) {
    decode::Problem own = problem;
    if (own.q.dtype == DType::kFloat8E4M3) own.q = dequantise(executor, own.q, {}, 1);
    return launch_decode<Float8>(executor, own);
  }
  // Latent keys leave no room for values of their own.
  if (problem.k.shape[3] > kMaxHeadDim && !problem.v_aliases_k())
    return sm80::kImplementation.decode(executor, problem);
  gpu::with_element(problem.q.dtype, [&]<class Element>() { launch_decode<Element>(executor, problem); });
}

void key_weights(Executor& executor, const KeyWeightsProblem& problem) {
  sm80::kImplementation.key_weights(executor, problem);
}

}  // namespace

const Implementation kImplementation{Backend::kHopper, status, check,       forward,
                                     backward,         decode, key_weights, planning::TokenOrder::kAny};

}  // namespace anymask::sm90
