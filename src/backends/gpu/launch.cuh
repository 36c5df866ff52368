#pragma once

#include <atomic>
#include <cstdint>

#include "core/executor.h"
#include "core/gpu.h"

namespace anymask::gpu {

/// How many blocks of so much shared memory fit a multiprocessor, on which one may have `card_bytes`.
constexpr int blocks_that_fit(int card_bytes, int bytes) {
  constexpr int kReserved = 1024;  // by the driver, for each block
  return (card_bytes + kReserved) / (bytes + kReserved);
}

/// Launches a kernel that may start before the one before it has ended, and so calls ptx::wait_for_kernel_before.
template <class... Params>
void launch_early(void (*kernel)(Params...), const Executor& executor, int blocks, int threads, size_t shared_bytes, const Params&... params) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), shared_bytes, executor.stream(), &early, 1};
  check(cudaLaunchKernelEx(&config, kernel, params...), "launching a kernel");
}

/// Launches a kernel with dynamic shared memory. The first launch on each device allows it all that there is.
template <auto kKernel, class Params>
void launch(const Executor& executor, int blocks, int threads, int shared_bytes, const Params& params) {
  static std::atomic<uint64_t> reserved_on = 0;
  const int index = executor.device().index;
  const uint64_t device = index < 64 ? uint64_t{1} << index : 0;
  if ((reserved_on & device) == 0) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               properties(executor.device()).shared_bytes),
          "reserving shared memory");
    reserved_on |= device;
  }
  kKernel<<<blocks, threads, shared_bytes, executor.stream()>>>(params);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace anymask::gpu
