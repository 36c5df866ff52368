#pragma once

#include <atomic>
#include <cstdint>

#include "core/executor.h"
#include "core/gpu.h"

namespace anymask::gpu {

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
