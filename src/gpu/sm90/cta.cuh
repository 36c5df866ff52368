// What all sm90 kernels are: a persistent, warp-specialised CTA of one producer warpgroup, which schedules and loads,
// and one or two consumer warpgroups, which run the GEMMs and softmax.
#pragma once

#include "gpu/common/launch.cuh"
#include "gpu/sm90/kv_source.cuh"
#include "gpu/sm90/variants.h"
#include "gpu/tile/pipeline.cuh"
#include "gpu/tile/warpgroup_gemm.cuh"

namespace anymask::sm90 {

inline constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = 32 * kWarpgroupWarps;

struct CtaShape {
  int producer_registers;
  int consumer_warpgroups = 2;
  int ctas_per_sm = 1;

  ANYMASK_HD constexpr int consumer_warps() const { return consumer_warpgroups * kWarpgroupWarps; }
  ANYMASK_HD constexpr int threads() const { return (consumer_warpgroups + 1) * kWarpgroupThreads; }
  ANYMASK_HD constexpr int shared_bytes() const { return (228 / ctas_per_sm - 1) * 1024; }

  /// Threads start with equal shares of the registers, and setmaxnreg then moves the producers' spare ones here.
  ANYMASK_HD constexpr int consumer_registers() const {
    const int at_start = 64 * 1024 / (ctas_per_sm * threads()) / 8 * 8;
    return (at_start * (consumer_warpgroups + 1) - producer_registers) / consumer_warpgroups;
  }
};

/// `Kernel` has the types Params and Shared, the CtaShape kCta, and the functions init, produce and consume.
template <class Kernel>
__global__ __launch_bounds__(Kernel::kCta.threads(),
                             Kernel::kCta.ctas_per_sm) void run_cta(const __grid_constant__
                                                                    typename Kernel::Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  // The shuffle keeps the address in a register; the compiler would otherwise recompute it in every iteration.
  const uint32_t address = ptx::uniform(ptx::shared_address(memory));
  __builtin_assume(address % 1024 == 0);
  auto& shared = *static_cast<typename Kernel::Shared*>(__cvta_shared_to_generic(address));
  if (threadIdx.x == 0) {
    Kernel::init(params, shared);
    ptx::fence_proxy_async();
  }
  if constexpr (requires { Kernel::is_wanted(params); }) {
    if (!__syncthreads_and(Kernel::is_wanted(params))) return;
  } else {
    __syncthreads();
  }
  const int warp = ptx::warp();
  if (warp < kWarpgroupWarps) {
    ptx::setmaxnreg_dec<Kernel::kCta.producer_registers>();
    Kernel::produce(params, shared, warp);
  } else {
    ptx::setmaxnreg_inc<Kernel::kCta.consumer_registers()>();
    Kernel::consume(params, shared, warp - kWarpgroupWarps);
  }
}

/// The number that `consume` was given, for a kernel that has no register to keep it in.
ANYMASK_DEVICE int consumer_warp() { return ptx::warp() - kWarpgroupWarps; }

template <class Kernel>
void launch_ctas(const Executor& executor, int ctas, const typename Kernel::Params& params,
                 gpu::Start start = gpu::Start::kInOrder) {
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  static_assert(kBytes <= Kernel::kCta.shared_bytes());
  gpu::launch<run_cta<Kernel>>(executor, ctas, Kernel::kCta.threads(), kBytes, params, start);
}

}  // namespace anymask::sm90
