// The backward pass between its GEMMs, for every GPU kernel. S is transposed: a thread's rows are keys and its columns
// are queries, starting at accumulator `first` of the mask tile.
//
//   P = exp(S - LSE)        dS = P (dP - delta)        delta = rowsum(dO ∘ O)
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "gpu/common/tile_fragment.cuh"

namespace anymask::gpu {

ANYMASK_DEVICE int first_query(int first) { return fragment_column(ptx::lane(), 0) + 2 * first; }

/// The LSE or the delta of the queries of a thread's `kCount` accumulators.
template <int kCount>
class QueryStatistic {
 public:
  QueryStatistic() = default;

  /// Reads them, given that of the thread's first.
  ANYMASK_DEVICE QueryStatistic(const float* first) {  // NOLINT: so that a call can say {rows.delta + query}
    const auto* own = reinterpret_cast<const float2*>(first);
#pragma unroll
    for (int n = 0; n < kCount; n += 4) pairs_[n / 4] = own[fragment_column(0, n) / 2];
  }

  ANYMASK_DEVICE float operator[](int n) const { return n % 2 == 0 ? pairs_[n / 4].x : pairs_[n / 4].y; }

 private:
  float2 pairs_[kCount / 4];
};

/// Stands for a statistic that the GEMM has subtracted.
struct Subtracted {
  ANYMASK_DEVICE float operator[](int /*n*/) const { return 0; }
};

/// Initialises the QK accumulator to -LSE / scale. After the GEMM, P = exp(scale * acc), with no subtraction and no
/// registers held for LSE.
template <int kCount>
ANYMASK_DEVICE void preset_scores(float (&scores)[kCount], const QueryStatistic<kCount>& lse, float scale) {
  const float factor = -kLn2 / scale;
#pragma unroll
  for (int n = 0; n < kCount; ++n) scores[n] = lse[n] * factor;
}

/// S becomes P, both in place and rounded into `p`. With a `kPace`, exponents depend on the P that far back, as in
/// tile::Softmax, and `zero` is a 0 that the compiler cannot know.
template <class Element, int kPace = 0, int kCount, class Lse = Subtracted>
ANYMASK_DEVICE void recompute_p(uint32_t (&p)[kCount / 2], float (&scores)[kCount], float scale, const Lse& lse = {},
                                uint32_t zero = 0) {
  float factor = scale * kLog2E;
#pragma unroll
  for (int n = 0; n < kCount; n += 2) {
    if (kPace > 0 && n >= kPace && n % 8 == 0) factor = ptx::after(p[(n - kPace) / 2], scale * kLog2E, zero);
    scores[n] = ptx::exp2(scores[n] * factor - lse[n]), scores[n + 1] = ptx::exp2(scores[n + 1] * factor - lse[n + 1]);
    p[n / 2] = ptx::pack<Element>(scores[n], scores[n + 1]);
  }
}

/// The same for S = tanh(...), which becomes P times the derivative of that. A hidden pair's comes out as 0.
template <class Element, int kCount>
ANYMASK_DEVICE void recompute_capped_p(uint32_t (&p)[kCount / 2], float (&scores)[kCount], float softcap,
                                       const QueryStatistic<kCount>& lse) {
#pragma unroll
  for (int n = 0; n < kCount; n += 2) {
    float pair[2];
#pragma unroll
    for (int own = n; own < n + 2; ++own) {
      pair[own - n] = ptx::exp2(scores[own] * (softcap * kLog2E) - lse[own]);
      scores[own] = pair[own - n] * __saturatef(1 - scores[own] * scores[own]);
    }
    p[n / 2] = ptx::pack<Element>(pair[0], pair[1]);
  }
}

/// dP becomes dS, both in place and rounded into `ds`. `p(n)` gives P for accumulators n and n + 1.
template <class Element, int kCount, class PairOfP, class Delta>
ANYMASK_DEVICE void compute_ds(uint32_t (&ds)[kCount / 2], PairOfP p, float (&dp)[kCount], const Delta& delta,
                               float gain = 1) {
#pragma unroll
  for (int n = 0; n < kCount; n += 2) {
    const float2 weight = p(n);
    dp[n] = weight.x * (dp[n] * gain - delta[n]), dp[n + 1] = weight.y * (dp[n + 1] * gain - delta[n + 1]);
    ds[n / 2] = ptx::pack<Element>(dp[n], dp[n + 1]);
  }
}

/// The same from a rounded P, once delta is subtracted. `ds` may be `p`. bfloat16 has the range to multiply pairs as
/// they are, in a third of the instructions.
template <class Element, int kCount>
ANYMASK_DEVICE void compute_ds(uint32_t* ds, const uint32_t* p, float (&dp)[kCount]) {
#pragma unroll
  for (int n = 0; n < kCount; n += 2) {
    if constexpr (std::is_same_v<Element, BFloat16>) {
      ds[n / 2] = ptx::multiply_pairs(p[n / 2], ptx::pack<Element>(dp[n], dp[n + 1]));
    } else {
      const float2 weight = ptx::unpack<Element>(p[n / 2]);
      ds[n / 2] = ptx::pack<Element>(weight.x * dp[n], weight.y * dp[n + 1]);
    }
  }
}

/// P and dS from q·k, with a score modifier and dropout. It takes a few pairs at a time, since registers are short.
template <class Element, class Mod, int kCount>
ANYMASK_DEVICE void compute_ds_with_score_mod(uint32_t (&p)[kCount / 2], uint32_t (&ds)[kCount / 2],
                                              const float (&qk)[kCount], const float (&dp)[kCount],
                                              const TileFragment<Major::kKey>& fragment, uint32_t visible,
                                              uint32_t kept, const FloatStatistics& rows, int first,
                                              const BiasGradients& d_biases, bool adds_to_biases = true) {
  constexpr int kAtOnce = 8;
  const int own_first = first_query(first);
  const float gain = fragment.attn.dropout.gain;
#pragma unroll
  for (int base = 0; base < kCount; base += kAtOnce) {
    float weight[kAtOnce], d_score[kAtOnce], derivative[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) weight[n] = qk[base + n];
    fragment.modify<Mod>(weight, first + base, visible >> base, derivative);
    tile::apply_mask<kAtOnce>(weight, visible >> base, -kInfinity);
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int query = own_first + fragment_column(0, base + n);
      const float survives = (kept >> (base + n) & 1) != 0 ? gain : 0;
      const float own = ptx::exp2(rows.log2_p(weight[n], query));
      d_score[n] = own * (dp[base + n] * survives - rows.delta[query]);
      weight[n] = own * survives;
    }
    if (ANYMASK_RARELY(d_biases && adds_to_biases))
      add_to_biases(d_biases, d_score, visible >> base, [&](int n) { return fragment.pair(first + base, n); });
#pragma unroll
    for (int n = 0; n < kAtOnce; n += 2) {
      p[(base + n) / 2] = ptx::pack<Element>(weight[n], weight[n + 1]);
      ds[(base + n) / 2] = ptx::pack<Element>(d_score[n] * derivative[n], d_score[n + 1] * derivative[n + 1]);
    }
  }
}

}  // namespace anymask::gpu
