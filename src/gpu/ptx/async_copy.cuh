// cp.async: each thread moves 16 bytes from global to shared memory without holding them in registers.
//
//   cp_async(...); ...  cp_async_commit();  (other work)  cp_async_wait<0>();  __syncthreads();
//
// Before sm_80 the same calls are plain loads and stores, and are done when they return.
#pragma once

#include "gpu/ptx/basics.cuh"

namespace anymask::ptx {

/// Both ends must be aligned to 16 bytes. L2 is asked for the rest of the source's 128 too. A copy that is not `wanted`
/// reads nothing, and writes zeros.
ANYMASK_DEVICE void cp_async(uint32_t shared, const void* global, bool wanted) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(wanted ? 16 : 0)
               : "memory");
#else
  at_shared<uint4>(shared) = wanted ? __ldg(static_cast<const uint4*>(global)) : uint4{};
#endif
}

/// The same for one float, on sm_80 and later.
ANYMASK_DEVICE void cp_async_float(float& shared, const float* global, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&shared)), "l"(global),
               "r"(wanted ? 4 : 0)
               : "memory");
}

/// Makes a group of this thread's copies so far.
ANYMASK_DEVICE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits until only this thread's last `kPending` groups are still under way.
template <int kPending>
ANYMASK_DEVICE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace anymask::ptx
