#pragma once

#include <cstdint>

#include "gpu/ptx/barrier.cuh"

namespace anymask::tile {

/// The mbarriers of a ring of stages between some producer and some consumer warps. Each side keeps its own count from
/// 0, and count n uses stage n % kStages.
///
///   producer:  acquire(n), fill the stage, publish(n); or have copies complete on full(n)
///   consumer:  wait(n), read the stage, release(n)
template <int kStages>
class Pipeline {
 public:
  ANYMASK_DEVICE static constexpr uint32_t stage(uint32_t count) { return count % kStages; }

  /// One thread calls this, before the CTA synchronises.
  ANYMASK_DEVICE void init(int consumer_warps, int producer_warps = 1) {
    for (int n = 0; n < kStages; ++n) full_[n].init(producer_warps), empty_[n].init(consumer_warps);
  }

  ANYMASK_DEVICE void acquire(uint32_t count) { empty_[stage(count)].wait(parity(count) ^ 1); }
  ANYMASK_DEVICE ptx::Mbarrier& full(uint32_t count) { return full_[stage(count)]; }
  ANYMASK_DEVICE void publish(uint32_t count) { full(count).arrive_once(); }

  ANYMASK_DEVICE void wait(uint32_t count) { full(count).wait(parity(count)); }
  /// If so, `wait` is not needed.
  ANYMASK_DEVICE bool is_full(uint32_t count) { return full(count).test(parity(count)); }
  ANYMASK_DEVICE void release(uint32_t count) { empty_[stage(count)].arrive_once(); }

 private:
  ANYMASK_DEVICE static constexpr uint32_t parity(uint32_t count) { return count / kStages % 2; }

  ptx::Mbarrier full_[kStages], empty_[kStages];
};

}  // namespace anymask::tile
