// What the forward and backward kernels have in common: moving rows, and choosing a variant.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "gpu/common/async_tensor.cuh"
#include "gpu/common/launch.cuh"
#include "gpu/common/tile_fragment.cuh"
#include "gpu/sm80/variants.h"
#include "gpu/tile/warp_gemm.cuh"

namespace anymask::sm80 {

using gpu::AsyncTensor;

/// Waits for the block's copies, and for every warp to be done with what came before.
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

/// Two stages, unless that would leave room for fewer blocks than the registers do.
template <class Shared>
int stages_for(const Card& card, int threads) {
  const auto ctas = [&](int stages) {
    return min(gpu::ctas_that_fit(card.shared_bytes, bytes_with<Shared>(stages)), 256 / threads);
  };
  return ctas(2) == ctas(1) ? 2 : 1;
}

template <class Kernel>
__global__ __launch_bounds__(Kernel::kThreads) void run_cta(const __grid_constant__ typename Kernel::Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  Kernel(params, *reinterpret_cast<typename Kernel::Shared*>(memory)).run();
}

/// Calls `launch.operator()<index>()` for the first of `kShapes` that serves. The API has checked that one does.
template <const auto& kShapes, Generation kGeneration, size_t kIndex = 0, class Problem, class Launch>
void with_first_that_fits(const Problem& problem, const Card& card, Launch launch) {
  if constexpr (kIndex < kShapes.size()) {
    constexpr auto kShape = kShapes[kIndex];
    if constexpr (kGeneration == Generation::kLater || kShape.card == kSmallCard) {
      if (problem.k.shape[3] <= kShape.dim && problem.v.shape[3] <= kShape.value_dim &&
          kShape.card <= card.shared_bytes) {
        return launch.template operator()<kIndex>();
      }
    }
    with_first_that_fits<kShapes, kGeneration, kIndex + 1>(problem, card, launch);
  } else {
    throw std::logic_error("no portable kernel fits");
  }
}

}  // namespace anymask::sm80
