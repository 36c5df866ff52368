// What the passes that recompute P know of each query.
//
// P = exp(score - LSE) fails where the LSE is huge: in float32, -1e9 + log(64) is just -1e9. Such a row keeps its row
// max apart from the logarithm of its row sum, and a pass of its own finds the two again from the scores.
#pragma once

#include "core/elements.h"
#include "core/softmax_state.h"
#include "plan/mask_tile.h"

namespace anymask {

/// Of 64 queries. log2 P = (score - max) * log2(e) - lse_log2.
struct alignas(16) FloatStatistics {
  /// Past this, the rounding of an LSE would show in a 16-bit P.
  static constexpr float kHugeLse = 4096;

  /// Plus infinity for a row that sees nothing, which makes its P 0.
  float lse_log2[kMaskTile];
  /// d_out·out - d_lse
  float delta[kMaskTile];
  /// 0 unless the LSE is huge. Only kernels for kRuntime read it, so the others leave such calls to them.
  float max[kMaskTile];

  ANYMASK_HD bool is_huge(int n) const { return max[n] != 0; }

  /// Takes the row's own max and sum in place of a huge LSE; unless that is larger, and so counts keys of other calls.
  ANYMASK_HD void renormalise(int n, SoftmaxState row, float sink) {
    constexpr float kRounding = 0x1p-20F;
    row.add(sink);
    if (!is_huge(n) || !(max[n] - row.max - logf(row.sum) <= fabsf(max[n]) * kRounding)) return;
    max[n] = row.max, lse_log2[n] = log2f(row.sum);
  }

  /// It is never much above 0, whatever LSE was given.
  template <class Value>
  ANYMASK_HD static Value log2_p(Value score, Value max, Value lse_log2) {
    const Value exponent = (score - max) * kLog2E - lse_log2;
    return exponent > 1.0F ? Value{} : exponent;
  }

  ANYMASK_HD float log2_p(float score, int n) const { return log2_p(score, max[n], lse_log2[n]); }
};

/// What the backward pass adds to a query's q·k and to its dP, in a form that lets the GEMMs do that: each number is
/// the sum of three bfloat16, which hold all 24 bits of a float.
struct alignas(16) Addends {
  BFloat16 to_scores[4], to_dp[4];

  /// An infinite number becomes the nearest finite one, since the other GEMM multiplies it by 0.
  ANYMASK_HD static void split(BFloat16 (&terms)[4], float number) {
    if (fabsf(number) == kInfinity) number = copysignf(0x1.fep127F, number);
    ANYMASK_UNROLL
    for (int n = 0; n < 3; ++n) {
      terms[n] = {static_cast<uint16_t>(bits_as<uint32_t>(number) >> 16)};
      number -= static_cast<float>(terms[n]);
    }
  }
};

struct RowStatistics : FloatStatistics {
  /// -LSE / scale, or 0 if the LSE is huge; and -delta.
  Addends addends[kMaskTile];

  ANYMASK_HD void set(int n, float lse, float own_delta, float scale) {
    const bool sees_nothing = lse == -kInfinity, huge = !sees_nothing && fabsf(lse) > kHugeLse;
    lse_log2[n] = sees_nothing ? kInfinity : huge ? 0 : lse * kLog2E;
    delta[n] = sees_nothing ? 0 : own_delta;
    max[n] = huge ? lse : 0;
    Addends own{};
    Addends::split(own.to_scores, sees_nothing ? -kInfinity : huge ? 0 : -lse / scale);
    Addends::split(own.to_dp, sees_nothing ? 0 : -own_delta);
    addends[n] = own;
  }
};

}  // namespace anymask
