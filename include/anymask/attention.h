// Tensors are [batch, heads, length, dim] with any strides. Query head h reads key head h / (H / Hkv).
#pragma once

#include <optional>
#include <variant>

#include "anymask/backend.h"
#include "anymask/context.h"
#include "anymask/mask.h"
#include "anymask/plan.h"
#include "anymask/tensor.h"

namespace anymask {

/// A score is scale * q·k, then softcap * tanh(score / softcap), plus bias and relative_bias, and then
/// minus alibi_slopes * |p - j|.
struct AttentionOptions {
  std::variant<Mask, Plan> mask = {};
  /// [B]: how much of k and v is filled. Each entry is masked as if it were alone. A plan has its own.
  OptionalTensor kv_lengths = {};
  /// By default 1 / sqrt(dim).
  std::optional<double> scale = {};
  std::optional<double> softcap = {};
  /// Broadcasts to [B, H, Lq, Lk]. Minus infinity, or the type's lowest value, hides a pair.
  OptionalTensor bias = {};
  /// [H] or [B, H].
  OptionalTensor alibi_slopes = {};
  /// [H]: one more score in each row, which has no value.
  OptionalTensor sinks = {};
  double dropout_p = 0;
  /// One int64 on the tensors' device. Give the backward pass the same one.
  OptionalTensor dropout_seed = {};
  /// Makes gradients repeat bit for bit. The forward pass always does.
  bool deterministic = false;
  Backend backend = Backend::kAuto;
  /// For 8-bit inputs: float32 tensors that broadcast to [B, Hkv], and turn stored values into real ones.
  OptionalTensor q_scale = {}, k_scale = {}, v_scale = {};
  /// Makes the bits of a batch entry's result independent of the other entries.
  bool batch_invariant = false;
  /// Broadcasts to [B, H, Lq, n]. A pair gets its column j - p + relative_origin, or the nearest that there is.
  OptionalTensor relative_bias = {};
  /// By default n / 2.
  std::optional<int64_t> relative_origin = {};
  /// Lets float32 GEMMs on a GPU round their operands to TF32, and so run on tensor cores.
  bool allow_tf32 = false;
  /// For 8-bit inputs: lets the probabilities be rounded to 8 bits too.
  bool fp8_probs = false;
  /// [B, Lq] and [B, Lk], both or neither: the p and j of ALiBi and relative_bias, for tokens that are only some of a
  /// sequence, such as a rank's shard. The mask is not affected. On a GPU such a call takes the slowest kernel.
  OptionalTensor q_positions = {}, kv_positions = {};
};

struct AttentionInputs {
  Tensor q, k, v;
};

struct AttentionOutputs {
  /// [B, H, Lq, value dim], of q's type; or bfloat16, if that has 8 bits.
  Tensor out;
  /// float32 [B, H, Lq]: the natural log of each row's sum of exponentials, sinks included.
  OptionalTensor lse = {};
  /// float32 [B, H, Lq]: each row's largest visible score, or minus infinity. Only the forward pass looks at it.
  OptionalTensor max_score = {};
};

/// Where the backward pass writes. Each has the shape of its input. `q`, `k` and `v` have its type too; the
/// others are float32. In latent attention, where the input `v` is the first columns of a `k` with over 256, `v` may
/// be the same view of `k` here. That then gets the sum of the two gradients, in about half the time.
struct AttentionGradients {
  Tensor q, k, v;
  OptionalTensor bias = {};
  OptionalTensor sinks = {};
  OptionalTensor relative_bias = {};
};

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs, const AttentionOptions& options = {},
               const Context& context = {});

/// `outputs` is what the forward pass gave, with `lse`. `d_outputs` holds their gradients, of which `lse` is optional.
void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                        const AttentionOutputs& d_outputs, const AttentionGradients& gradients,
                        const AttentionOptions& options = {}, const Context& context = {});

}  // namespace anymask
