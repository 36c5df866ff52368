// What the forward and backward kernels have in common: moving rows, and choosing a variant.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "gpu/common/launch.cuh"
#include "gpu/common/tile_fragment.cuh"
#include "gpu/ptx/async_copy.cuh"
#include "gpu/sm80/variants.h"
#include "gpu/tile/warp_gemm.cuh"

namespace anymask::sm80 {

inline constexpr int kChunk = 8;  // elements in 16 bytes

/// A tensor [B, H, L, dim] whose rows are whole, aligned chunks.
struct AsyncTensor {
  View view;
  int length, dim;

  static AsyncTensor of(const Tensor& tensor) {
    return {View(tensor), static_cast<int>(tensor.shape[2]), static_cast<int>(tensor.shape[3])};
  }

  ANYMASK_DEVICE AsyncTensor from_column(int first) const {
    AsyncTensor rest = *this;
    rest.view.data = view.as<uint16_t>() + first;
    rest.dim -= first;
    return rest;
  }

  /// The block starts copying the tokens from `first` on. Those that are not `live`, and spare columns, become zeros.
  template <int kThreads, class Tile>
  ANYMASK_DEVICE void load(Tile& tile, int batch, int head, int first, Range valid) const {
    constexpr int kChunks = Tile::kSlabColumns / kChunk, kRowsAtOnce = kThreads / kChunks;
    const int thread = ptx::thread_index(), row = thread / kChunks, column = thread % kChunks * kChunk;
    const uint32_t to = ptx::shared_address(&tile) + Tile::offset(row, column);
    const uint16_t* from = view.as<uint16_t>() + view.offset(batch, head, first + row) + column;
    valid = valid - (first + row);
#pragma unroll
    for (int down = 0; down < Tile::kRows; down += kRowsAtOnce, from += kRowsAtOnce * view.strides[2]) {
#pragma unroll
      for (int across = 0; across < Tile::kColumns; across += Tile::kSlabColumns) {
        ptx::cp_async<128, ptx::Otherwise::kZero, ptx::Prefetch::kLine>(
            to + Tile::plain_offset(down, across), from + across, valid.contains(down) && column + across < dim);
      }
    }
  }

  /// A warp scales its 16 rows and stores them as tokens `first` and on, by way of its own part of a tile.
  template <int kCount, class Tile>
  ANYMASK_DEVICE void store(Tile& tile, int row, int column, int batch, int head, int first,
                            const float (&values)[kCount], const float (&factor)[2]) const {
    constexpr int kChunks = 2 * kCount / kChunk;
    tile::write_scaled_rows<2 * kCount>(tile, row, column, values, factor);
    __syncwarp();
    uint16_t* to = view.as<uint16_t>() + view.offset(batch, head, first);
#pragma unroll 4
    for (int n = ptx::lane(); n < kWarpRows * kChunks; n += 32) {
      const int down = n / kChunks, across = column + n % kChunks * kChunk;
      if (first + down >= length || across >= dim) continue;
      *reinterpret_cast<uint4*>(to + down * view.strides[2] + across) =
          *reinterpret_cast<const uint4*>(tile.bytes + Tile::offset(row + down, across));
    }
  }
};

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
