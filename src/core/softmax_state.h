// What online softmax knows of one row, and how a row ends, for every back end.
#pragma once

#include <cmath>

#include "core/portability.h"

namespace anymask {

/// `sum` adds up exp(score - max). `max` may be stale, which is to say below the row's true maximum. The two are kept
/// apart, and not as an LSE, because a huge score would swallow the logarithm of the sum.
struct alignas(8) SoftmaxState {
  float max, sum;

  /// The factor that brings the row's sum and O to a new maximum.
  ANYMASK_HD float rescale(float top) const { return max == top ? 1 : expf(max - top); }

  ANYMASK_HD void add(float score) {
    if (score == -kInfinity) return;
    const float smaller = expf(-fabsf(score - max));
    *this = score > max ? SoftmaxState{score, sum * smaller + 1} : SoftmaxState{max, sum + smaller};
  }
};

/// O is multiplied by `normaliser`, which is 0 for a row that saw nothing.
struct RowResult {
  float normaliser, lse;
};

ANYMASK_HD RowResult finish_row(SoftmaxState row) { return {row.sum == 0 ? 0 : 1 / row.sum, row.max + logf(row.sum)}; }

/// An attention sink is one more score, whose value is 0.
ANYMASK_HD RowResult finish_row(SoftmaxState row, float sink) {
  const float top = fmaxf(row.max, sink), own = row.rescale(top), of_sink = expf(sink - top);
  const float total = row.sum * own + (sink == -kInfinity ? 0 : of_sink);
  const float normaliser = own / total, lse = top + logf(total);
  return {row.sum == 0 ? 0 : normaliser, row.sum == 0 ? sink : lse};
}

}  // namespace anymask
