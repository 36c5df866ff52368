// Online softmax with lazy rescaling, over a thread's two rows, for every GPU kernel.
//
// Softmax is exact against any maximum that keeps P in range; it need not be the true one. So a step first uses the
// stale row max, which is one straight run of FMA, exp2, add and convert. Only if P comes out too large is the true
// maximum found, and the step redone. A row's result does not depend on which way its warp went.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/softmax_state.h"
#include "gpu/tile/fragment.cuh"

namespace anymask::tile {

/// Values whose use makes ptxas compute the early part of P before whatever comes next.
struct EarlyResults {
  static constexpr int kCount = 6;
  float values[kCount];
};

/// ptxas issues all the FMAs before the first exponential and the adds after the last, which leaves the special
/// function unit idle meanwhile. With a `kPace`, FMAs depend on the sum of the exponentials that far back, so the three
/// overlap.
template <class Element, int kPace = 0>
class Softmax {
 public:
  /// For pacing, `zero` must be a 0 that the compiler cannot know.
  ANYMASK_DEVICE Softmax(uint32_t zero = 0) : zero_(zero) { restart(); }  // NOLINT: arrays of them start as {}

  ANYMASK_DEVICE void restart() {
    max_[0] = max_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0;
    can_skip_max_ = false;
  }

  /// P = exp(scale * (S - max)), for a positive scale. If it returns true, O must be multiplied by `rescale`, into
  /// which it has multiplied this step's factor.
  template <int kCount>
  ANYMASK_DEVICE bool step(float (&scores)[kCount], uint32_t* p, float (&rescale)[2], float scale) {
    return step<0, kCount>(scores, true, kAllVisible, p, rescale, scale * kLog2E, nullptr);
  }

  /// The same while the PV GEMM still reads `p`. The first `kEarly` are computed before `wait` is called for that GEMM.
  /// Only the first `kFront` count, unless `whole`. `visible` has a bit in each row that has a score above -infinity.
  template <int kEarly, int kFront, int kCount, class Wait>
  ANYMASK_DEVICE bool step(float (&scores)[kCount], bool whole, uint32_t visible, uint32_t* p, float (&rescale)[2],
                           float scale_log2, Wait wait) {
    float offset[2] = {max_[0] * scale_log2, max_[1] * scale_log2};
    bool found_max = false, needs_rescale = false;
    if (!can_skip_max_) {
      found_max = finds_max_first() || lacks_max(visible, offset);
      if (found_max) needs_rescale = update_max<kFront>(scores, whole, scale_log2, rescale, offset);
    }
    float2 added = exponentiate<kEarly, kFront>(scores, whole, p, scale_log2, offset, wait);
    if (ANYMASK_RARELY(__any_sync(ptx::kAllLanes, !found_max && !(added.x + added.y <= kSumLimit)))) {
      needs_rescale = true;
      added = redo_step<kFront>(scores, whole, p, rescale, scale_log2);
    }
    add(added);
    return needs_rescale;
  }

  /// Whether the next step may use the stale row max without a look at its scores.
  ANYMASK_DEVICE bool can_skip_max() const { return can_skip_max_; }

  // `step` in its parts, for a warp that `can_skip_max`: `try_step`, then `redo_step` unless `all_fit`, then `add`.

  ANYMASK_DEVICE float2 offsets(float scale_log2) const { return {max_[0] * scale_log2, max_[1] * scale_log2}; }

  template <int kEarly, int kCount, class Wait>
  ANYMASK_DEVICE float2 try_step(const float (&scores)[kCount], uint32_t* p, float scale_log2, float2 offsets,
                                 Wait wait) const {
    return exponentiate<kEarly, kCount>(scores, true, p, scale_log2, {offsets.x, offsets.y}, wait);
  }

  /// Whether the P that was tried stayed in range, and `also` holds. That goes into the limit, so one vote checks both.
  ANYMASK_DEVICE static bool all_fit(float2 added, bool also = true) {
    float limit = also ? kSumLimit : -1;
    ptx::fence_registers(limit);
    return __all_sync(ptx::kAllLanes, added.x + added.y <= limit);
  }

  template <int kFront, int kCount>
  ANYMASK_DEVICE float2 redo_step(float (&scores)[kCount], bool whole, uint32_t* p, float (&rescale)[2],
                                  float scale_log2) {
    float offset[2];
    update_max<kFront>(scores, whole, scale_log2, rescale, offset);
    return exponentiate<0, kFront>(scores, whole, p, scale_log2, offset, nullptr);
  }

  ANYMASK_DEVICE void add(float2 added) { sum_[0] += added.x, sum_[1] += added.y; }

  /// One of this thread's rows so far. The whole warp calls it.
  ANYMASK_DEVICE SoftmaxState row(int half, float scale) const { return {max_[half] * scale, row_sum(sum_[half])}; }

 private:
  /// e4m3 spans only 2^-9 to 448. So a row's largest P is made 2^kTopBits and not 1, by keeping a max that is so much
  /// too low; and each P is checked, rather than their sum. With less room above it, steps would often be redone.
  static constexpr bool kIsFloat8 = std::is_same_v<Element, Float8>;
  static constexpr float kTopBits = 4;
  static constexpr int kLimitBits = std::is_same_v<Element, Float16> ? 15 : 60;
  /// How far a score may lie above the max.
  static constexpr float kMostExcess = kIsFloat8 ? 8.75F : kLimitBits + 0.5F;
  static constexpr float kSumLimit = static_cast<float>(uint64_t{1} << kLimitBits);
  /// Past this, the rounding of max * scale would show in P.
  static constexpr float kLargestOffset = 1024;

  /// Peaked scores often overflow a float16 P. After one has, so many steps find the maximum first, and are not redone.
  static constexpr int kMaxFirstTiles = std::is_same_v<Element, Float16> ? 16 : 0;

  ANYMASK_DEVICE bool finds_max_first() const { return kMaxFirstTiles > 0 && max_first_tiles_ > 0; }

  /// Whether a row has visible scores but no usable max yet. A row that sees nothing here is given an offset of 0.
  ANYMASK_DEVICE static bool lacks_max(uint32_t visible, float (&offset)[2]) {
    uint32_t lacking = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool fits = fabsf(offset[half]) <= kLargestOffset;
      offset[half] = fits ? offset[half] : 0;
      lacking |= fits ? 0 : kFirstRowBits << 2 * half;
    }
    return __any_sync(ptx::kAllLanes, (visible & lacking) != 0);
  }

  template <int kEarly, int kFront, int kCount, class Wait>
  ANYMASK_DEVICE float2 exponentiate(const float (&scores)[kCount], bool whole, uint32_t* p, float scale_log2,
                                     const float (&offset)[2], Wait wait) const {
    float exact[kCount], sums[kCount / 2];
    exp2_range<0, kEarly>(exact, sums, scores, scale_log2, offset);
    if constexpr (kEarly > 0) wait(early_results<kEarly>(exact, sums));
    if (whole) {
      exp2_range<kEarly, kCount>(exact, sums, scores, scale_log2, offset);
      return pack<kCount>(p, exact, sums);
    }
    exp2_range<kEarly, kFront>(exact, sums, scores, scale_log2, offset);
    return pack<kFront>(p, exact, sums);
  }

  /// Pairs of scores alternate between the two rows. `sums` has each pair's row sum so far.
  template <int kBegin, int kEnd>
  ANYMASK_DEVICE void exp2_range(float* exact, float* sums, const float* scores, float scale_log2,
                                 const float (&offset)[2]) const {
    float own[2] = {offset[0], offset[1]};
#pragma unroll
    for (int n = kBegin; n != kEnd; n += 2) {
      const int pair = n / 2, half = half_of(n);
      if (kPace > 0 && n >= max(kBegin + 4, kPace) && n % 8 < 4)
        own[half] = ptx::after(bits_as<uint32_t>(sums[pair - kPace / 2]), offset[half], zero_);
      exact[n] = ptx::exp2(fmaf(scores[n], scale_log2, -own[half]));
      exact[n + 1] = ptx::exp2(fmaf(scores[n + 1], scale_log2, -own[half]));
      sums[pair] = exact[n] + exact[n + 1];
      if (pair >= 2) sums[pair] += sums[pair - 2];
    }
  }

  /// Values that are known only when the first `kCount` of P are. The last four are not yet added up by then.
  template <int kCount>
  ANYMASK_DEVICE static EarlyResults early_results(const float* exact, const float* sums) {
    const float* last = exact + kCount - 4;
    return {sums[kCount / 2 - 4], sums[kCount / 2 - 3], last[0], last[1], last[2], last[3]};
  }

  template <int kCount>
  ANYMASK_DEVICE static float2 pack(uint32_t* p, const float* exact, const float* sums) {
    round_to<Element, kCount>(p, exact);
    uint32_t saturated = 0;  // 448 is 0x7e
#pragma unroll
    for (int n = 0; kIsFloat8 && n < kCount / 4; ++n) saturated |= p[n] + 0x02020202;
    return {(saturated & 0x80808080) != 0 ? kInfinity : sums[kCount / 2 - 2], sums[kCount / 2 - 1]};
  }

  /// A score that is so large that the step below it might be rounded up stays as it is.
  ANYMASK_DEVICE static float lowered(float top, float scale_log2) {
    return fabsf(top * scale_log2) < 0x1p20F ? top - kTopBits / scale_log2 : top;
  }

  /// Updates the max of each row that has none, or whose P would overflow. It is subtracted after scaling, as `offset`,
  /// in the same FMA; but a huge one is subtracted here, before. Returns whether any row of the warp needs a rescale.
  template <int kFront, int kCount>
  ANYMASK_DEVICE bool update_max(float (&scores)[kCount], bool whole, float scale_log2, float (&rescale)[2],
                                 float (&offset)[2]) {
    float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int n = 4; n < kFront; ++n) tops[n % 4] = fmaxf(tops[n % 4], scores[n]);
    if (whole) {
#pragma unroll
      for (int n = kFront; n < kCount; ++n) tops[n % 4] = fmaxf(tops[n % 4], scores[n]);
    }
    float huge[2];
    bool ordinary = true, outgrown = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = row_max(fmaxf(tops[2 * half], tops[2 * half + 1]));
      const float excess = (top - max_[half]) * scale_log2;
      const bool moves = excess > kMostExcess;
      const bool needs_rescale = moves && max_[half] != -kInfinity;
      const float new_max = kIsFloat8 ? lowered(top, scale_log2) : top;
      const float shrink = needs_rescale ? ptx::exp2((max_[half] - new_max) * scale_log2) : 1;
      outgrown |= needs_rescale;
      rescale[half] *= shrink, sum_[half] *= shrink;
      max_[half] = moves ? new_max : max_[half];

      const bool fits = fabsf(max_[half] * scale_log2) <= kLargestOffset;
      offset[half] = fits ? max_[half] * scale_log2 : 0;
      huge[half] = fits || max_[half] == -kInfinity ? 0 : max_[half];
      ordinary &= fits;
    }
    outgrown = __any_sync(ptx::kAllLanes, outgrown), ordinary = __all_sync(ptx::kAllLanes, ordinary);
    if constexpr (kMaxFirstTiles > 0) max_first_tiles_ = outgrown ? kMaxFirstTiles : max(max_first_tiles_ - 1, 0);
    can_skip_max_ = ordinary && !finds_max_first();
    if (ordinary || __all_sync(ptx::kAllLanes, huge[0] == 0 && huge[1] == 0)) return outgrown;
#pragma unroll
    for (int n = 0; n < kCount; ++n) scores[n] -= huge[half_of(n)];
    return outgrown;
  }

  uint32_t zero_;
  float max_[2];             // the stale row max, before scaling
  float sum_[2];             // this thread's share
  int can_skip_max_;         // every row of the warp has a max of ordinary size, and max_first_tiles_ is 0
  int max_first_tiles_ = 0;  // steps that are still to find the maximum first
};

}  // namespace anymask::tile
