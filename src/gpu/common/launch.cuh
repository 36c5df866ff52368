#pragma once

#include <atomic>
#include <cstdint>

#include "core/executor.h"
#include "core/gpu.h"

namespace anymask::gpu {

/// How many CTAs of so much shared memory fit an SM, on which one may have `gpu_bytes`.
constexpr int ctas_that_fit(int gpu_bytes, int bytes) {
  constexpr int kReserved = 1024;  // by the driver, for each CTA
  return (gpu_bytes + kReserved) / (bytes + kReserved);
}

/// A kernel that starts early may run beside the one before it, until it calls ptx::wait_for_kernel_before.
enum class Start { kInOrder, kEarly };

/// Launches a kernel with dynamic shared memory. The first launch on each device allows it all that there is.
template <auto kKernel, class Params>
void launch(const Executor& executor, int ctas, int threads, int shared_bytes, const Params& params,
            Start start = Start::kInOrder) {
  static std::atomic<uint64_t> reserved_on = 0;
  const int index = executor.device().index;
  const uint64_t device = index < 64 ? uint64_t{1} << index : 0;
  if (shared_bytes > 0 && (reserved_on & device) == 0) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               properties(executor.device()).shared_bytes),
          "reserving shared memory");
    reserved_on |= device;
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(ctas),        dim3(threads), static_cast<size_t>(shared_bytes),
                                  executor.stream(), &early,        start == Start::kEarly ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kKernel, params), "launching a kernel");
}

}  // namespace anymask::gpu
