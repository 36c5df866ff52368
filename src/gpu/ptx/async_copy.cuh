// cp.async: each thread moves 16 bytes from global to shared memory without holding them in registers.
//
//   copy(...); ...  commit_copies();  (other work)  wait_for_copies<0>();  __syncthreads();
//
// Before sm_80 the same calls are plain loads and stores, and are done when they return.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/ptx/basics.cuh"

namespace anymask::ptx {

/// What a copy that is not wanted does to its target. Either way it reads nothing.
enum class Otherwise { kLeave, kZero };

/// Whether to ask L2 for the rest of the source's 128 bytes too.
enum class Prefetch { kNone, kLine };

/// Both ends must be aligned to 16 bytes.
template <int kBits, Otherwise kOtherwise = Otherwise::kZero, Prefetch kPrefetch = Prefetch::kNone>
ANYMASK_DEVICE void cp_async(uint32_t shared, const void* global, bool wanted = true) {
  static_assert(kBits == 128 || kBits == 256);
  if (kOtherwise == Otherwise::kLeave && !wanted) return;
#pragma unroll
  for (int byte = 0; byte < kBits / 8; byte += 16) {
    const std::byte* from = static_cast<const std::byte*>(global) + byte;
#if __CUDA_ARCH__ >= 800
    if constexpr (kPrefetch == Prefetch::kLine) {
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared + byte), "l"(from),
                   "r"(wanted ? 16 : 0)
                   : "memory");
    } else {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared + byte), "l"(from), "r"(wanted ? 16 : 0)
                   : "memory");
    }
#else
    at_shared<uint4>(shared + byte) = wanted ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
#endif
  }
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
