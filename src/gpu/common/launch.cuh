#pragma once

#include <cstdint>

#include "core/executor.h"
#include "core/gpu.h"

namespace anymask::gpu {

/// How many CTAs of so much shared memory fit an SM, on which one may have `gpu_bytes`.
constexpr int ctas_that_fit(int gpu_bytes, int bytes) {
  constexpr int kReserved = 1024;  // by the driver, for each CTA
  return (gpu_bytes + kReserved) / (bytes + kReserved);
}

template <class Kernel>
consteval int ctas_per_sm() {
  if constexpr (requires { Kernel::kCtasPerSm; }) return Kernel::kCtasPerSm;
  return 0;
}

/// A kernel whose warps all do the same. `Kernel` has the types Params and Shared, kThreads, and the function run;
/// and kCtasPerSm, if its registers must be limited.
template <class Kernel>
__global__ __launch_bounds__(Kernel::kThreads, ctas_per_sm<Kernel>()) void run_cta(const __grid_constant__
                                                                                   typename Kernel::Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  Kernel{params, *reinterpret_cast<typename Kernel::Shared*>(memory)}.run();
}

/// A kernel that starts early may run beside the one before it, until it calls ptx::griddep_wait.
enum class Start { kInOrder, kEarly };

/// Launches a kernel with dynamic shared memory. The first launch in a driver context allows it all that there is.
template <auto kKernel, class Params>
void launch(const Executor& executor, int ctas, int threads, int shared_bytes, const Params& params,
            Start start = Start::kInOrder) {
  static thread_local std::optional<uint64_t> reserved_in;
  if (shared_bytes > 0 && reserved_in != executor.context_id()) {
    cudaFuncAttributes own;
    check(cudaFuncGetAttributes(&own, kKernel), "loading a kernel");
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               properties(executor.device()).shared_bytes - static_cast<int>(own.sharedSizeBytes)),
          "reserving shared memory");
    reserved_in = executor.context_id();
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(ctas),        dim3(threads), static_cast<size_t>(shared_bytes),
                                  executor.stream(), &early,        start == Start::kEarly ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kKernel, params), "launching a kernel");
}

}  // namespace anymask::gpu
