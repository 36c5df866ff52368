// Counters in global memory, through which CTAs share out work and wait for one another. A whole warp calls these.
#pragma once

#include <cuda/atomic>

#include "gpu/ptx/basics.cuh"

namespace anymask::ptx {

using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

/// Takes the next number.
ANYMASK_DEVICE int claim(int* counter) { return uniform(lane() == 0 ? atomicAdd(counter, 1) : 0); }

/// If so, what was written before the counter got there can be read.
ANYMASK_DEVICE bool has_reached(int& counter, int value) {
  return __all_sync(kAllLanes, Counter(counter).load(cuda::memory_order_acquire) == value);
}

ANYMASK_DEVICE void wait_until(int& counter, int value) {
  while (!has_reached(counter, value)) continue;
}

}  // namespace anymask::ptx
