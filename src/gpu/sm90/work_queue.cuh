// The persistent tile scheduler of the gather kernels. Work tiles differ in length, and dealt out in turn they could
// give one CTA twice the mean. So a CTA starts with that of its own number, and its first warp claims each next one.
#pragma once

#include "gpu/common/gather.cuh"
#include "gpu/tile/pipeline.cuh"

namespace anymask::sm90 {

struct WorkQueue {
  int indices[2];
  tile::Pipeline<2> claims;

  ANYMASK_DEVICE void init(int reading_warps) { claims.init(reading_warps); }
};

/// One warp's way through the queue.
template <bool kMayClaim = true>
class WorkTiles {
 public:
  ANYMASK_DEVICE WorkTiles(const gather::Args& args, WorkQueue& queue) : args_(args), queue_(queue) {}

  /// Calls `visit(index, work)` for each of the CTA's work tiles that has rows.
  template <class Visit>
  ANYMASK_DEVICE void for_each(Visit visit) {
#pragma unroll 1
    for (int index = blockIdx.x; index < args_.schedule.count(); queue_.claims.release(count_++)) {
      const gather::WorkTile work = args_.schedule.at(args_.call, index);
      has_claimed_ = false;
      if (!work.rows.empty()) visit(index, work);
      __syncwarp();
      index = next();
    }
  }

  /// The index of the work tile after this one. The later it is asked for, the better CTAs stay in balance.
  ANYMASK_DEVICE int next() {
    if (kMayClaim && !has_claimed_ && ptx::warp() == 0) claim();
    has_claimed_ = true;
    queue_.claims.wait(count_);
    return ptx::uniform(queue_.indices[queue_.claims.stage(count_)]);
  }

 private:
  /// There is one claim for each work tile, so the last leaves the counter at 0 for the next kernel.
  ANYMASK_DEVICE void claim() const {
    const uint32_t count = args_.schedule.count();
    queue_.claims.acquire(count_);
    if (ptx::lane() == 0) {
      queue_.indices[queue_.claims.stage(count_)] =
          count > gridDim.x ? gridDim.x + atomicInc(&args_.call.unions.unions->claims, count - 1) : count;
    }
    __syncwarp();
    queue_.claims.publish(count_);
  }

  const gather::Args& args_;
  WorkQueue& queue_;
  uint32_t count_ = 0;
  bool has_claimed_;
};

}  // namespace anymask::sm90
