// The part of the backward pass between its products, for every GPU back end. Scores are transposed: a thread's rows
// are keys and its columns are queries, starting at accumulator `first` of the cell.
//
//   P = exp(score - lse)        dS = P (dP - delta)
#pragma once

#include <cstdint>

#include "backends/problem.h"
#include "tile/cell_scores.cuh"

namespace anymask::tile {

ANYMASK_DEVICE int first_query(int first) { return planning::cell_column(ptx::lane(), 0) + 2 * first; }

/// The numbers for the queries of accumulators n and n + 1, given that of this thread's first.
ANYMASK_DEVICE float2 of_queries(const float* statistic, int n) {
  return *reinterpret_cast<const float2*>(statistic + planning::cell_column(0, n));
}

/// Gives the accumulators of q·k the values -lse / scale, so that the product leaves the exponents but for their scale.
template <int kCount>
ANYMASK_DEVICE void preset_scores(float (&scores)[kCount], const RowStatistics& rows, int first, float scale) {
  const float* own = rows.lse_in_bits + first_query(first);
  const float factor = -kLn2 / scale;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const float2 lse = of_queries(own, n & ~1);
    scores[n] = (n % 2 == 0 ? lse.x : lse.y) * factor;
  }
}

/// Preset scores become weights, both in place and rounded.
template <class Element, int kCount>
ANYMASK_DEVICE void recompute_weights(uint32_t (&weights)[kCount / 2], float (&scores)[kCount], float scale) {
#pragma unroll
  for (float& score : scores) score = ptx::exp2(score * (scale * kLog2E));
#pragma unroll
  for (int n = 0; n < kCount; n += 2) weights[n / 2] = ptx::pack<Element>(scores[n], scores[n + 1]);
}

/// `weights(n)` gives those of accumulators n and n + 1.
template <class Element, int kCount, class Weights>
ANYMASK_DEVICE void differentiate(uint32_t (&d_scores)[kCount / 2], Weights weights, const float (&d_weights)[kCount],
                                  const RowStatistics& rows, int first) {
  const float* own = rows.delta + first_query(first);
#pragma unroll
  for (int n = 0; n < kCount; n += 2) {
    const float2 delta = of_queries(own, n), weight = weights(n);
    d_scores[n / 2] = ptx::pack<Element>(weight.x * (d_weights[n] - delta.x), weight.y * (d_weights[n + 1] - delta.y));
  }
}

/// The same from plain products q·k, with every option. It takes a few pairs at a time, since registers are short.
template <class Element, int kCount>
ANYMASK_DEVICE void differentiate_with_options(uint32_t (&weights)[kCount / 2], uint32_t (&d_scores)[kCount / 2],
                                               const float (&products)[kCount], const float (&d_weights)[kCount],
                                               const CellShare<Major::kKey>& cell, uint32_t visible, uint32_t kept,
                                               const RowStatistics& rows, int first, const View& d_bias,
                                               bool adds_to_bias = true) {
  constexpr int kAtOnce = 8;
  const int own_first = first_query(first);
  const float gain = cell.setting.dropout.gain;
#pragma unroll
  for (int base = 0; base < kCount; base += kAtOnce) {
    float weight[kAtOnce], d_score[kAtOnce], derivative[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) weight[n] = products[base + n];
    cell.apply_options(weight, first + base, visible >> base, derivative);
    keep<kAtOnce>(weight, visible >> base, -kInfinity);
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int query = own_first + planning::cell_column(0, base + n);
      const float survives = (kept >> (base + n) & 1) != 0 ? gain : 0;
      // No weight is above 1, however a huge `lse` was rounded.
      const float exponent = fmaf(weight[n], kLog2E, -rows.lse_in_bits[query]);
      const float own = ptx::exp2(exponent > 1 ? 0 : exponent);
      d_score[n] = own * (d_weights[base + n] * survives - rows.delta[query]);
      weight[n] = own * survives;
    }
    if (d_bias && adds_to_bias) {
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int at = first + base + n;
        if ((visible >> (base + n) & 1) == 0) continue;
        atomicAdd(d_bias.as<float>() + d_bias.offset(cell.head.batch, cell.head.head, cell.query(at), cell.key(at)),
                  d_score[n]);
      }
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; n += 2) {
      weights[(base + n) / 2] = ptx::pack<Element>(weight[n], weight[n + 1]);
      d_scores[(base + n) / 2] = ptx::pack<Element>(d_score[n] * derivative[n], d_score[n + 1] * derivative[n + 1]);
    }
  }
}

}  // namespace anymask::tile
