// Online softmax over a thread's two rows, for every GPU back end.
//
// Softmax is exact against any reference point that keeps the weights in range; it need not be the row's maximum. So
// a tile is first weighed against the old reference, which is one straight run of FMA, exp2, add and convert. Only if
// the weights come out too large is the maximum looked for, and the tile weighed again. A row's result does not depend
// on which way its warp went.
#pragma once

#include <cstdint>
#include <type_traits>

#include "score/scoring.h"
#include "tile/fragment.cuh"

namespace anymask::tile {

template <class Element>
class Softmax {
 public:
  /// A weight is exp(scale * score), for a positive scale.
  ANYMASK_DEVICE explicit Softmax(float scale) : scale_(scale), scale_in_bits_(scale * kLog2E) { restart(); }

  ANYMASK_DEVICE void restart() {
    reference_[0] = reference_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0;
    settled_ = false;
  }

  /// Turns scores into weights. If it returns true, the output so far must be multiplied by `factor`, which it may
  /// have made smaller.
  template <int kCount>
  ANYMASK_DEVICE bool weigh(float (&scores)[kCount], uint32_t (&weights)[kCount / 2], float (&factor)[2]) {
    float2 added;
    bool again = true;
    if (settled_) {
      added = exponentiate(scores, weights, {reference_[0] * scale_in_bits_, reference_[1] * scale_in_bits_});
      again = __any_sync(ptx::kAllLanes, !(added.x + added.y <= kWeightLimit));
    }
    if (ANYMASK_RARELY(again)) {
      float offset[2];
      move_references(scores, factor, offset);
      added = exponentiate(scores, weights, offset);
    }
    sum_[0] += added.x, sum_[1] += added.y;
    return again;
  }

  ANYMASK_DEVICE bool settled() const { return settled_; }

  ANYMASK_DEVICE score::RowTotal total(int half, float sink) const {
    return score::finish_row(reference_[half] * scale_, row_sum(sum_[half]), sink);
  }

 private:
  static constexpr int kLimitBits = std::is_same_v<Element, Float16> ? 15 : 60;
  static constexpr float kWeightLimit = static_cast<float>(uint64_t{1} << kLimitBits);
  /// Past this, the rounding of reference * scale would show in the weights.
  static constexpr float kLargestOffset = 1024;

  template <int kCount>
  ANYMASK_DEVICE float2 exponentiate(const float (&scores)[kCount], uint32_t (&weights)[kCount / 2],
                                     const float (&offset)[2]) const {
    float partial[4];
#pragma unroll
    for (int n = 0; n < kCount / 2; ++n) {
      const float low = ptx::exp2(fmaf(scores[2 * n], scale_in_bits_, -offset[n % 2]));
      const float high = ptx::exp2(fmaf(scores[2 * n + 1], scale_in_bits_, -offset[n % 2]));
      partial[n % 4] = n < 4 ? low + high : partial[n % 4] + low + high;
      weights[n] = ptx::pack<Element>(low, high);
    }
    return {partial[0] + partial[2], partial[1] + partial[3]};
  }

  /// Moves the reference of each row that has none, or has outgrown it. It is taken off the scores after
  /// scaling, as `offset`; but a huge one is taken off here, before.
  template <int kCount>
  ANYMASK_DEVICE void move_references(float (&scores)[kCount], float (&factor)[2], float (&offset)[2]) {
    float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int n = 4; n < kCount; ++n) tops[n % 4] = fmaxf(tops[n % 4], scores[n]);
    float huge[2];
    bool ordinary = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = row_max(fmaxf(tops[2 * half], tops[2 * half + 1]));
      const float excess = (top - reference_[half]) * scale_in_bits_;
      const bool moves = excess > kLimitBits + 0.5F;
      const float shrink = moves && reference_[half] != -kInfinity ? ptx::exp2(-excess) : 1;
      factor[half] *= shrink, sum_[half] *= shrink;
      reference_[half] = moves ? top : reference_[half];

      const bool fits = fabsf(reference_[half] * scale_in_bits_) <= kLargestOffset;
      offset[half] = fits ? reference_[half] * scale_in_bits_ : 0;
      huge[half] = fits || reference_[half] == -kInfinity ? 0 : reference_[half];
      ordinary &= fits;
    }
    settled_ = __all_sync(ptx::kAllLanes, ordinary);
    if (settled_ || __all_sync(ptx::kAllLanes, huge[0] == 0 && huge[1] == 0)) return;
#pragma unroll
    for (int n = 0; n < kCount; ++n) scores[n] -= huge[half_of(n)];
  }

  float scale_, scale_in_bits_;
  float reference_[2];  // a score, before scaling
  float sum_[2];        // this thread's share
  int settled_;         // every row of the warp has a reference of ordinary size
};

}  // namespace anymask::tile
