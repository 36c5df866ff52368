// What a score is, for every back end:
//
//   softcap * tanh(scale * q·k / softcap) + bias - slope * |p - j|
//
// The templates take a float or a vector of floats.
#pragma once

#include "core/softmax_state.h"
#include "core/view.h"

namespace anymask {

struct ScoreOptions {
  float scale;
  /// 0 if there is none.
  float softcap;
  /// scale / softcap
  float scale_before_cap;
  View bias;  // [B, H, Lq, Lk]
  /// A bias this low hides its pair.
  float lowest_bias;
  View alibi_slopes;  // [B, H]
  View sinks;         // [H]

  /// Whether a score is just q·k times a positive number, which a kernel can fold into its exponential.
  bool is_plain() const { return is_ordinary(scale) && softcap == 0 && !bias && !alibi_slopes; }

  ANYMASK_HD static bool is_ordinary(float scale) { return scale > 0x1p-100F && scale < 0x1p120F; }

  /// The score up to the cap, and its derivative with respect to scale * q·k.
  template <class Value, class Tanh>
  ANYMASK_HD Value capped(Value qk, Value& derivative, Tanh tanh) const {
    const Value squashed = tanh(qk * scale_before_cap);
    derivative = 1.0F - squashed * squashed;
    return squashed * softcap;
  }

  template <class Value>
  ANYMASK_HD Value biased(Value score, Value own_bias) const {
    return own_bias <= lowest_bias ? Value{} - kInfinity : score + own_bias;
  }

  /// `distance` is p - j.
  template <class Value>
  ANYMASK_HD static Value with_alibi(Value score, float slope, Value distance) {
    return score - slope * (distance < 0.0F ? -distance : distance);
  }

  ANYMASK_HD float sink(int head) const { return sinks ? sinks.real(head) : -kInfinity; }
};

}  // namespace anymask
