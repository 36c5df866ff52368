// What the passes that recompute P know of each query.
//
// P = exp(score - LSE) fails where the LSE is huge: in float32, -1e9 + log(64) is just -1e9. Such a row keeps its row
// max apart from the logarithm of its row sum, and a pass of its own finds the two again from the scores.
#pragma once

#include "core/softmax_state.h"
#include "plan/mask_tile.h"

namespace anymask {

/// Of 64 queries. log2 P = (score - max) * log2(e) - lse_log2.
struct alignas(16) RowStatistics {
  /// Past this, the rounding of an LSE would show in a 16-bit P.
  static constexpr float kHugeLse = 4096;

  /// Plus infinity for a row that sees nothing, which makes its P 0.
  float lse_log2[kMaskTile];
  /// d_out·out - d_lse
  float delta[kMaskTile];
  /// 0 unless the LSE is huge. Only kernels for kRuntime read it, so the others leave such calls to them.
  float max[kMaskTile];

  ANYMASK_HD void set(int n, float lse, float own_delta) {
    const bool sees_nothing = lse == -kInfinity, huge = !sees_nothing && fabsf(lse) > kHugeLse;
    lse_log2[n] = sees_nothing ? kInfinity : huge ? 0 : lse * kLog2E;
    delta[n] = sees_nothing ? 0 : own_delta;
    max[n] = huge ? lse : 0;
  }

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

}  // namespace anymask
