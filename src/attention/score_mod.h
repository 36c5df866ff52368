// What a score is, for every back end and every pass:
//
//   softcap * tanh(scale * q·k / softcap) + bias - slope * |p - j|
//
// Dropout acts on P and sinks in the epilogue, so neither is part of a score modifier.
#pragma once

#include "core/softmax_state.h"
#include "core/view.h"

namespace anymask {

struct ScoreOptions {
  /// `softcap` is 0 if there is none.
  float scale, softcap, scale_over_softcap;
  View bias;  // [B, H, Lq, Lk]
  /// A bias this low hides its pair.
  float lowest_bias;
  View alibi_slopes;  // [B, H]
  View sinks;         // [H]

  ANYMASK_HD float sink(int head) const { return sinks ? sinks.real(head) : -kInfinity; }
};

/// A query and a key, by their indices in the user's tensors. `batch` indexes tensors that have an entry for each
/// request and `entry` those that are laid out as q; they differ only where requests are packed. `distance` is p - j.
struct Pair {
  int batch, entry, head, query, key, distance;
};

/// Kernels are built for each kind of score modifier. Only those for kRuntime, which takes any mixture, have dropout.
enum class ScoreModKind { kIdentity, kRuntime };

/// `apply` turns the q·k of some pairs into scores, but for the factor `softmax_scale`, which softmax folds into its
/// exponential for free. It reaches them through `Scores`, which knows where they lie: in a thread's registers
/// (gpu/common/tile_fragment.cuh) or along SIMD lanes (cpu/scores.h). That has `tanh`, and three ways to replace each:
///
///   update(f)                       f(score, derivative&), with respect to scale * q·k
///   update_with(tensor, f)          f(score, its pair's element of a tensor [B, H, Lq, Lk])
///   update_by_distance(tensor, f)   f(score, its head's element of a tensor [B, H], p - j)
template <ScoreModKind kKind>
struct ScoreMod {
  static constexpr bool kIsIdentity = kKind == ScoreModKind::kIdentity;

  ANYMASK_HD static float softmax_scale(const ScoreOptions& options) { return kIsIdentity ? options.scale : 1; }

  template <class Scores>
  ANYMASK_HD static void apply(const ScoreOptions& options, const Scores& scores) {
    using Value = typename Scores::Value;
    if (kIsIdentity) return;
    if (options.softcap != 0) {
      scores.update([&](Value qk, Value& derivative) {
        const Value squashed = Scores::tanh(qk * options.scale_over_softcap);
        derivative = 1.0F - squashed * squashed;
        return squashed * options.softcap;
      });
    } else {
      scores.update([&](Value qk, Value& derivative) { return derivative = Value{} + 1.0F, qk * options.scale; });
    }
    if (options.bias) {
      scores.update_with(options.bias, [&](Value score, Value bias) {
        return bias <= options.lowest_bias ? Value{} - kInfinity : score + bias;
      });
    }
    if (options.alibi_slopes) {
      scores.update_by_distance(options.alibi_slopes, [](Value score, auto slope, Value distance) {
        return score - slope * (distance < 0.0F ? -distance : distance);
      });
    }
  }
};

using RuntimeScoreMod = ScoreMod<ScoreModKind::kRuntime>;

/// Whether softmax can fold this scale into its exponential: it must keep the order of scores, and not overflow.
ANYMASK_HD bool is_foldable(float scale) { return scale > 0x1p-100F && scale < 0x1p120F; }

}  // namespace anymask
