#include "attention/backend.h"

namespace anymask {

Signature signature_of(const AttentionParams& attn, const Tensor& k, const Tensor& v) {
  return {k.dtype, static_cast<int>(k.shape[3]), static_cast<int>(v.shape[3]), attn.score_mod(),
          attn.plan.has_fine_columns ? kFineColumns : 0U};
}

Signature signature_of(const ForwardProblem& problem) {
  constexpr int64_t kShortRow = 512;
  Signature own = signature_of(problem.attn, problem.k, problem.v);
  const planning::Bands& bands = problem.attn.plan.bands;
  if (problem.attn.plan.skip_per_warpgroup) own.traits |= kFineMask | kShortRuns;
  if (bands.window.left + bands.window.right < kShortRow || (bands.kv_len <= kShortRow && !problem.batch_invariant))
    own.traits |= kShortRuns;
  // A score modifier bounds the kernel, so it would gain nothing from an FP8 GEMM. The inputs are dequantised first.
  if (own.dtype == DType::kFloat8E4M3 && own.score_mod != ScoreModKind::kIdentity) own.dtype = DType::kBFloat16;
  return own;
}

Signature signature_of(const decode::Problem& problem) {
  Signature own = signature_of(problem.call.attn, problem.k, problem.v);
  if (problem.takes_fast_path()) own.traits |= kFastDecode;
  if (problem.v_aliases_k()) own.traits |= kVAliasesK;
  return own;
}

bool Kernel::fits(const Signature& problem, const Target& target) const {
  return (!takes.dtype || takes.dtype == problem.dtype) && problem.dim <= takes.dim &&
         problem.value_dim <= takes.value_dim &&
         (takes.score_mod == ScoreModKind::kRuntime || takes.score_mod == problem.score_mod) &&
         (takes.traits & ~problem.traits) == 0 && arch <= target.arch && shared_bytes <= target.shared_bytes;
}

}  // namespace anymask
