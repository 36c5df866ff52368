// The backward pass subtracts each query's LSE from S and its delta from dP. Both are transposed there, so a thread has
// 16 queries, whose numbers it would have to load and subtract in every iteration. One more step of each GEMM does it
// instead, with the queries' Addends (attention/row_statistics.h) as B:
//
//   | K  1 1 1 0 0 0 0 0 | Q  addends |ᵀ          | V  0 0 0 0 1 1 1 0 | dO  addends |ᵀ
#pragma once

#include "attention/row_statistics.h"
#include "gpu/tile/warpgroup_gemm.cuh"

namespace anymask::sm90 {

/// The A operand that picks one of the two addends. It must outlive its GEMM.
class AddendPicker {
 public:
  enum class For { kScores, kDp };

  AddendPicker() = default;

  /// `zero` is a 0 that the compiler cannot know. If `count` varies, the words are made anew in each iteration, and
  /// hold no registers in between.
  ANYMASK_DEVICE AddendPicker(For which, uint32_t thread, uint32_t count, uint32_t zero) {
    constexpr uint32_t kOnes = 0x3f803f80;
    const uint32_t own = thread % 4 / 2 == static_cast<int>(which) ? kOnes : 0;
#pragma unroll
    for (int n = 0; n < 4; ++n) ones_[n] = (n < 2 ? own : 0) | ((count + 4 * static_cast<int>(which) + n) & zero);
  }

  /// A step is 16 deep. The second half reads the same addends again, and multiplies them by 0.
  template <int kCount>
  ANYMASK_DEVICE void add(float (&d)[kCount], const Addends* first) const {
    const ptx::Descriptor addends(ptx::shared_address(first), 0, 8 * sizeof(Addends), ptx::Swizzle::kNone);
    ptx::wgmma<BFloat16, 2 * kCount, false, false>(d, +ones_, addends, true);
  }

 private:
  uint32_t ones_[4];
};

}  // namespace anymask::sm90
