// In MLA, 64 rows of O fill two warpgroups, and only the first computes P. This is what each of its warps tells the one
// that has the same rows of O's other columns. There is a handover for each iteration, and one more for each work tile.
#pragma once

#include "gpu/tile/pipeline.cuh"
#include "plan/mask_tile.h"

namespace anymask::sm90 {

/// For a P of so many words in each thread.
template <int kWords = 16>
class Handover {
 public:
  ANYMASK_DEVICE void init() { pipeline_.init(1); }

  /// `factor` is O's rescale factor for the lane's two rows. At the end of a work tile it is the normaliser, with no
  /// `p`.
  ANYMASK_DEVICE void give(uint32_t count, const float (&factor)[2], const uint32_t* p) {
    const int lane = ptx::lane();
    pipeline_.acquire(count);
    if (lane % 4 == 0) factors_[lane / 4] = {factor[0], factor[1]};
#pragma unroll
    for (int n = 0; p != nullptr && n < kWords; n += 4) p_[n / 4][lane] = {p[n], p[n + 1], p[n + 2], p[n + 3]};
    pipeline_.publish(count);
  }

  ANYMASK_DEVICE void take(uint32_t count, float (&factor)[2], uint32_t* p) {
    const int lane = ptx::lane();
    pipeline_.wait(count);
    factor[0] = factors_[lane / 4].x, factor[1] = factors_[lane / 4].y;
#pragma unroll
    for (int n = 0; p != nullptr && n < kWords; n += 4) {
      const uint4 four = p_[n / 4][lane];
      p[n] = four.x, p[n + 1] = four.y, p[n + 2] = four.z, p[n + 3] = four.w;
    }
    pipeline_.release(count);
  }

 private:
  uint4 p_[kWords / 4][32];
  float2 factors_[8];
  tile::Pipeline<1> pipeline_;
};

}  // namespace anymask::sm90
