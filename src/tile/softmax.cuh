// Online softmax over a thread's two rows, for every GPU back end.
//
// Softmax is exact against any reference point that keeps the weights in range; it need not be the row's maximum. So
// a tile is first weighed against the old reference, which is one straight run of FMA, exp2, add and convert. Only if
// the weights come out too large is the maximum looked for, and the tile weighed again. A row's result does not depend
// on which way its warp went.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/problem.h"
#include "tile/fragment.cuh"

namespace anymask::tile {

template <class Element>
class Softmax {
 public:
  ANYMASK_DEVICE Softmax() { restart(); }

  ANYMASK_DEVICE void restart() {
    reference_[0] = reference_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0;
    settled_ = false;
  }

  /// Turns scores into weights, exp(scale * score) for a positive scale. If it returns true, the output so far must be
  /// multiplied by `factor`, which it may have made smaller.
  template <int kCount>
  ANYMASK_DEVICE bool weigh(float (&scores)[kCount], uint32_t (&weights)[kCount / 2], float (&factor)[2], float scale) {
    return weigh<0>(scores, weights, factor, scale, [](const float*) {});
  }

  /// The same while a product still reads `weights`. The first `kEarly` are worked out before `wait` is called for it.
  template <int kEarly, int kCount, class Wait>
  ANYMASK_DEVICE bool weigh(float (&scores)[kCount], uint32_t (&weights)[kCount / 2], float (&factor)[2], float scale,
                            Wait wait) {
    const float scale_in_bits = scale * kLog2E;
    float2 added;
    bool again = true;
    if (settled_) {
      added = exponentiate<kEarly>(scores, weights, scale_in_bits,
                                   {reference_[0] * scale_in_bits, reference_[1] * scale_in_bits}, wait);
      again = __any_sync(ptx::kAllLanes, !(added.x + added.y <= kWeightLimit));
    }
    if (ANYMASK_RARELY(again)) {
      float offset[2];
      move_references(scores, scale_in_bits, factor, offset);
      added = exponentiate<kEarly>(scores, weights, scale_in_bits, offset, wait);
    }
    sum_[0] += added.x, sum_[1] += added.y;
    return again;
  }

  ANYMASK_DEVICE bool settled() const { return settled_; }

  /// One of this thread's rows so far. The whole warp calls it.
  ANYMASK_DEVICE score::RowSum row(int half, float scale) const {
    return {reference_[half] * scale, row_sum(sum_[half])};
  }

  /// Ends a row of cells: writes its `lse`, if that is wanted, and gives what its output must be multiplied by.
  ANYMASK_DEVICE void finish(float (&factor)[2], float scale, const Setting& setting, const View& lse, int batch,
                             int head, int row) const {
    const int thread = ptx::thread_in_warpgroup();
    const float sink = setting.scoring.sink(head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const score::RowTotal total = score::finish_row(this->row(half, scale), sink);
      factor[half] = total.factor * setting.dropout.gain;
      const int query = row * planning::kCell + planning::cell_row(thread, 2 * half);
      if (lse && thread % 4 == 0 && query < setting.shape.q_len)
        lse.as<float>()[lse.offset(batch, head, query)] = total.lse;
    }
  }

 private:
  static constexpr int kLimitBits = std::is_same_v<Element, Float16> ? 15 : 60;
  static constexpr float kWeightLimit = static_cast<float>(uint64_t{1} << kLimitBits);
  /// Past this, the rounding of reference * scale would show in the weights.
  static constexpr float kLargestOffset = 1024;

  template <int kEarly, int kCount, class Wait>
  ANYMASK_DEVICE float2 exponentiate(const float (&scores)[kCount], uint32_t (&weights)[kCount / 2],
                                     float scale_in_bits, const float (&offset)[2], Wait wait) const {
    float exact[kCount], partial[4];
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (kEarly > 0 && n == kEarly) wait(exact);
      exact[n] = ptx::exp2(fmaf(scores[n], scale_in_bits, -offset[half_of(n)]));
      partial[n % 4] = n < 4 ? exact[n] : partial[n % 4] + exact[n];
    }
#pragma unroll
    for (int n = 0; n < kCount / 2; ++n) weights[n] = ptx::pack<Element>(exact[2 * n], exact[2 * n + 1]);
    return {partial[0] + partial[1], partial[2] + partial[3]};
  }

  /// Moves the reference of each row that has none, or has outgrown it. It is taken off the scores after
  /// scaling, as `offset`; but a huge one is taken off here, before.
  template <int kCount>
  ANYMASK_DEVICE void move_references(float (&scores)[kCount], float scale_in_bits, float (&factor)[2],
                                      float (&offset)[2]) {
    float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int n = 4; n < kCount; ++n) tops[n % 4] = fmaxf(tops[n % 4], scores[n]);
    float huge[2];
    bool ordinary = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = row_max(fmaxf(tops[2 * half], tops[2 * half + 1]));
      const float excess = (top - reference_[half]) * scale_in_bits;
      const bool moves = excess > kLimitBits + 0.5F;
      const float shrink = moves && reference_[half] != -kInfinity ? ptx::exp2(-excess) : 1;
      factor[half] *= shrink, sum_[half] *= shrink;
      reference_[half] = moves ? top : reference_[half];

      const bool fits = fabsf(reference_[half] * scale_in_bits) <= kLargestOffset;
      offset[half] = fits ? reference_[half] * scale_in_bits : 0;
      huge[half] = fits || reference_[half] == -kInfinity ? 0 : reference_[half];
      ordinary &= fits;
    }
    settled_ = __all_sync(ptx::kAllLanes, ordinary);
    if (settled_ || __all_sync(ptx::kAllLanes, huge[0] == 0 && huge[1] == 0)) return;
#pragma unroll
    for (int n = 0; n < kCount; ++n) scores[n] -= huge[half_of(n)];
  }

  float reference_[2];  // a score, before scaling
  float sum_[2];        // this thread's share
  int settled_;         // every row of the warp has a reference of ordinary size
};

}  // namespace anymask::tile
