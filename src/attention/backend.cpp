#include "attention/backend.h"

#include <algorithm>
#include <array>

namespace anymask {

namespace {

/// A kind of its own, if there is just one option. Those divide by the scale, so it must be of an ordinary size.
ScoreModKind score_mod_of(const AttentionParams& attn, DType dtype) {
  using enum ScoreModKind;
  const ScoreOptions& own = attn.score_options;
  if (!attn.has_score_mod()) return kIdentity;
  const auto is_ordinary = [](float factor) { return 0x1p-20F < factor && factor < 0x1p20F; };
  const std::array given{own.softcap != 0, bool{own.bias}, bool{own.relative_bias}, bool{own.alibi_slopes},
                         bool{attn.dropout}};
  if (std::ranges::count(given, true) != 1 || !is_ordinary(own.scale)) return kRuntime;
  if (own.softcap != 0) return is_ordinary(own.softcap) ? kSoftcap : kRuntime;
  if (own.relative_bias) return own.relative_bias.strides[2] == 0 ? kRelativeBias : kRuntime;
  if (!own.bias) return own.alibi_slopes ? kAlibi : kDropout;
  if (own.bias.strides[2] == 0) return kKeyBias;
  // A bias that is not aligned is copied, which pays only if several heads or batch entries share it.
  const bool is_shared =
      (own.bias.strides[0] == 0 && attn.shape.batch > 1) || (own.bias.strides[1] == 0 && attn.shape.heads > 1);
  return own.bias.dtype == dtype && own.bias.strides[3] != 0 && (is_shared || is_aligned(own.bias)) ? kDenseBias
                                                                                                    : kRuntime;
}

}  // namespace

bool is_aligned(const DenseBias& bias) {
  const auto is_whole = [&](int64_t stride) { return stride >= 0 && stride * size_of(bias.dtype) % 16 == 0; };
  return bits_as<uintptr_t>(bias.data) % 16 == 0 && bias.strides[3] == 1 &&
         std::all_of(bias.strides, bias.strides + 3, is_whole);
}

Signature signature_of(const AttentionParams& attn, const Tensor& k, const Tensor& v) {
  return {k.dtype, static_cast<int>(k.shape[3]), static_cast<int>(v.shape[3]), score_mod_of(attn, k.dtype),
          attn.plan.has_fine_columns ? kFineColumns : 0U};
}

Signature signature_of(const BackwardProblem& problem) {
  Signature own = signature_of(problem.attn, problem.k, problem.v);
  // The kernels for one option add floats, to a gradient that broadcasts as they expect.
  const BiasGradients& sums = problem.d_biases;
  const bool is_usual = sums.mode == BiasGradients::Mode::kFloats && sums.relative.strides[2] == 0 &&
                        (own.score_mod == ScoreModKind::kKeyBias ? sums.dense.strides[2] == 0
                                                                 : !sums.dense || sums.dense.strides[3] == 1);
  if (!is_usual) own.score_mod = ScoreModKind::kRuntime;
  return own;
}

Signature signature_of(const ForwardProblem& problem) {
  Signature own = signature_of(problem.attn, problem.k, problem.v);
  const int64_t short_row = own.dim <= 64 ? 512 : 256;
  const planning::Bands& bands = problem.attn.plan.bands;
  if (problem.attn.plan.has_fine_rows) own.traits |= kFineMask | kShortRuns;
  if (bands.window.left + bands.window.right < short_row || (bands.kv_len <= short_row && !problem.batch_invariant))
    own.traits |= kShortRuns;
  if (problem.max_score) own.traits |= kWantsMax;
  if (problem.float8_probs) own.traits |= kFloat8Probs;
  // A score modifier bounds the kernel, so it would gain nothing from an FP8 GEMM. The inputs are dequantised first.
  if (own.dtype == DType::kFloat8E4M3 && own.score_mod != ScoreModKind::kIdentity) own.dtype = DType::kBFloat16;
  return own;
}

Signature signature_of(const decode::Problem& problem) {
  Signature own = signature_of(problem.call.attn, problem.k, problem.v);
  if (problem.takes_fast_path()) own.traits |= kFastDecode;
  if (problem.v_aliases_k()) own.traits |= kVAliasesK;
  if (problem.q.dtype == DType::kFloat8E4M3) own.traits |= kFloat8Queries;
  if (problem.float8_probs) own.traits |= kFloat8Probs;
  return own;
}

const Kernel* choose_prefill(const Target& target, decode::Problem& problem) {
  // Without split-KV, it takes a Q tile for each SM.
  constexpr int kQTile = kMaskTilesPerTile * kMaskTile;
  const planning::Shape& shape = problem.call.attn.shape;
  const bool has_offsets = bool{problem.call.requests.q_offsets};
  const int shortest =
      kQTile * ceil_div(max(target.sm_count, 1), int64_t{shape.heads} * (has_offsets ? 1 : shape.batch));
  // A step in which each request has about one token is not worth the launch.
  if (shape.q_len < shortest + (has_offsets ? shape.batch - 1 : 0) || !problem.takes_fast_path()) return nullptr;
  Signature signature = signature_of(problem);
  signature.traits |= kPrefill;
  const Kernel& kernel = choose_variant<decode::Problem>(target, signature);
  if ((kernel.takes.traits & kPrefill) == 0) return nullptr;
  problem.call.prefill_from = shortest;
  return &kernel;
}

bool Kernel::fits(const Signature& problem, const Target& target) const {
  return (!takes.dtype || takes.dtype == problem.dtype) && problem.dim <= takes.dim &&
         problem.value_dim <= takes.value_dim &&
         (takes.score_mod == ScoreModKind::kRuntime || takes.score_mod == problem.score_mod) &&
         (takes.traits & ~problem.traits) == 0 && arch <= target.arch && shared_bytes <= target.shared_bytes;
}

}  // namespace anymask
