// What a score is, for every back end and every pass:
//
//   softcap * tanh(scale * q·k / softcap) + bias + relative_bias[j - p + origin] - slope * |p - j|
//
// Dropout acts on P and sinks in the epilogue, so neither is part of a score modifier.
#pragma once

#include "core/softmax_state.h"
#include "core/view.h"

namespace anymask {

/// A query and a key, by their indices in the user's tensors. `batch` indexes tensors that have an entry for each
/// request and `entry` those that are laid out as q; they differ only where requests are packed. `distance` is p - j.
struct Pair {
  int batch, entry, head, query, key, distance;
};

/// A tensor [B, H, Lq, Lk], or its gradient.
struct DenseBias : View {
  /// A value this low hides its pair.
  float lowest = 0;

  ANYMASK_HD int column(const Pair& pair) const { return pair.key; }
};

/// A tensor [B, H, Lq, n] with a column for each distance, or its gradient. The first and last serve all beyond.
struct RelativeBias : View {
  float lowest = 0;
  int origin = 0, last = 0;

  ANYMASK_HD int column(int distance) const { return origin - clamp(distance, origin - last, origin); }
  ANYMASK_HD int column(const Pair& pair) const { return column(pair.distance); }
};

template <class Bias>
ANYMASK_HD int64_t offset_in(const Bias& bias, const Pair& pair) {
  return bias.offset(pair.entry, pair.head, pair.query, bias.column(pair));
}

template <class Bias>
ANYMASK_HD float element_of(const Bias& bias, const Pair& pair) {
  return bias.real(pair.entry, pair.head, pair.query, bias.column(pair));
}

struct ScoreOptions {
  /// `softcap` is 0 if there is none.
  float scale, softcap, scale_over_softcap;
  DenseBias bias;
  RelativeBias relative_bias;
  View alibi_slopes;  // [B, H]
  View sinks;         // [H]
  /// [B, Lq] and [B, Lk]. Only the gather kernels look at them, since those find each pair's distance by itself.
  View q_positions, kv_positions;

  /// The pair must exist.
  ANYMASK_HD Pair at_positions(Pair pair) const {
    if (!q_positions) return pair;
    pair.distance = static_cast<int>(static_cast<uint32_t>(q_positions.index(pair.entry, pair.query)) -
                                     static_cast<uint32_t>(kv_positions.index(pair.entry, pair.key)));
    return pair;
  }

  ANYMASK_HD float sink(int head) const { return sinks ? sinks.real(head) : -kInfinity; }
};

/// Kernels are built for each kind of score modifier. kRuntime takes any mixture, dropout included. Those between are
/// for one option alone (gpu/sm90/score_mods.cuh).
enum class ScoreModKind { kIdentity, kSoftcap, kAlibi, kKeyBias, kRelativeBias, kDenseBias, kDropout, kRuntime };

/// `apply` turns the q·k of some pairs into scores, but for the factor `softmax_scale`, which softmax folds into its
/// exponential for free. It reaches them through `Scores`, which knows where they lie: in a thread's registers
/// (gpu/common/tile_fragment.cuh) or along SIMD lanes (cpu/scores.h). That has `tanh`, and three ways to replace each:
///
///   update(f)                       f(score, derivative&), with respect to scale * q·k
///   update_with(bias, f)            f(score, its pair's element of a dense or relative bias)
///   update_by_distance(tensor, f)   f(score, its head's element of a tensor [B, H], p - j)
template <ScoreModKind kOwnKind>
struct ScoreMod {
  static constexpr ScoreModKind kKind = kOwnKind;
  static constexpr bool kIsIdentity = kKind == ScoreModKind::kIdentity, kIsRuntime = kKind == ScoreModKind::kRuntime;

  ANYMASK_HD static float softmax_scale(const ScoreOptions& options) {
    if (kKind == ScoreModKind::kSoftcap) return options.softcap;
    return kIsIdentity || kKind == ScoreModKind::kAlibi || kKind == ScoreModKind::kDropout ? options.scale : 1;
  }

  template <class Scores>
  ANYMASK_HD static void apply(const ScoreOptions& options, const Scores& scores) {
    static_assert(kIsIdentity || kIsRuntime);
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
    const auto add = [&](const auto& table) {
      if (!table) return;
      scores.update_with(
          table, [&](Value score, Value bias) { return bias <= table.lowest ? Value{} - kInfinity : score + bias; });
    };
    add(options.bias), add(options.relative_bias);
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
