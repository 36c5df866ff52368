// What the forward and backward kernels have in common: moving rows, and choosing a variant.
#pragma once

#include "gpu/common/async_tensor.cuh"
#include "gpu/common/launch.cuh"
#include "gpu/common/tile_fragment.cuh"
#include "gpu/sm80/variants.h"
#include "gpu/tile/long_sum.cuh"
#include "gpu/tile/warp_gemm.cuh"

namespace anymask::sm80 {

using gpu::AsyncTensor, gpu::run_cta;

/// Waits for the CTA's copies, and for every warp to be done with what came before.
ANYMASK_DEVICE void wait_for_tiles() {
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  __syncthreads();
}

/// A kernel's shared memory ends in one stage of buffers, which a second may follow.
template <class Shared>
constexpr int bytes_with(int stages) {
  return sizeof(Shared) + (stages - 1) * sizeof(typename Shared::Stage);
}

/// Two stages, unless that would leave room for fewer CTAs than the registers do.
template <class Shared>
int stages_for(const Target& target, int threads) {
  const auto ctas = [&](int stages) {
    return min(gpu::ctas_that_fit(target.shared_bytes, bytes_with<Shared>(stages)), 256 / threads);
  };
  return ctas(2) == ctas(1) ? 2 : 1;
}

}  // namespace anymask::sm80
