// Moving rows between a tensor and a shared tile with cp.async, for every kernel that does not use TMA.
#pragma once

#include "core/view.h"
#include "gpu/ptx/async_copy.cuh"
#include "gpu/tile/ldmatrix.cuh"

namespace anymask::gpu {

/// A tensor [B, H, L, dim] whose rows are whole, aligned chunks of 16 bytes. Where a shared tile is wider than the
/// tensor, loads fill the rest with zeros.
struct AsyncTensor {
  std::byte* data;
  int64_t strides[3];  // in bytes
  int length, row_bytes;

  AsyncTensor(const Tensor& tensor)  // NOLINT: a kernel's parameters are listed as tensors
      : data(static_cast<std::byte*>(tensor.data)),
        length(tensor.shape[2]),
        row_bytes(tensor.shape[3] * size_of(tensor.dtype)) {
    for (int axis = 0; axis < 3; ++axis) strides[axis] = View(tensor).strides[axis] * size_of(tensor.dtype);
  }

  ANYMASK_DEVICE std::byte* at(int64_t batch, int64_t head, int64_t token) const {
    return data + batch * strides[0] + head * strides[1] + token * strides[2];
  }

  ANYMASK_DEVICE AsyncTensor from_byte(int first) const {
    AsyncTensor rest = *this;
    rest.data += first, rest.row_bytes -= first;
    return rest;
  }

  /// The CTA starts loading a whole tile with the tokens from `first` on. Those that are not `valid` become zeros.
  template <int kThreads, class Tile>
  ANYMASK_DEVICE void load(Tile& tile, int batch, int head, int first, Range valid) const {
    constexpr int kStep = kThreads * 16 / Tile::kRowBytes;
    const std::byte* from;
    copy_rows<kThreads, Tile::kRows>(tile, 0, ptx::thread_index(), [&](int row, int down, int byte) {
      from = down == 0 ? at(batch, head, first + row) + byte : from + kStep * strides[2];
      return Source{from, (valid - (first + row)).contains(down)};
    });
  }

  /// A warp starts loading `kRows` rows of a tile from row `first` on. Lane n gives the nth, or null for zeros.
  template <int kRows, class Tile>
  ANYMASK_DEVICE void gather(Tile& tile, int first, const std::byte* own, int lane = threadIdx.x % 32) const {
    copy_rows<32, kRows>(tile, first, lane, [&](int row, int down, int byte) {
      const std::byte* from = ptx::shuffle(own, row + down);
      return Source{from + byte, from != nullptr};
    });
  }

  /// The same, with a second copy of the code that has no predicates, for when all rows exist and fill the tile.
  template <int kRows, class Tile>
  ANYMASK_DEVICE void gather_tuned(Tile& tile, int first, const std::byte* own, bool exists, bool all_exist) const {
    constexpr int kBytes = Tile::kSlabs * Tile::kRowBytes;
    if (ANYMASK_RARELY(!all_exist || row_bytes < kBytes))
      return gather<kRows>(tile, first, exists ? own : nullptr, ptx::lane());
    copy_rows<32, kRows, true>(tile, first, threadIdx.x % 32, [&](int row, int down, int byte) {
      return Source{ptx::shuffle(own, row + down) + byte, true};
    });
  }

  /// The same for neighbouring rows that all exist, which takes fewer instructions.
  template <int kRows, class Tile>
  ANYMASK_DEVICE void load_run(Tile& tile, int first, const std::byte* from) const {
    copy_rows<32, kRows>(tile, first, threadIdx.x % 32, [&](int row, int down, int byte) {
      return Source{from + (row + down) * strides[2] + byte, true};
    });
  }

  /// A warp scales its 16 rows and stores them as tokens `first` and on. They go through its own part of a tile, so
  /// that the stores are coalesced.
  template <int kCount, class Tile>
  ANYMASK_DEVICE void store(Tile& tile, int row, int column, int batch, int head, int first,
                            const float (&values)[kCount], const float (&factor)[2]) const {
    constexpr int kChunk = 8, kChunks = 2 * kCount / kChunk;
    tile::write_scaled_rows<2 * kCount>(tile, row, column, values, factor);
    __syncwarp();
    std::byte* to = at(batch, head, first);
#pragma unroll 4
    for (int n = ptx::lane(); n < kWarpRows * kChunks; n += 32) {
      const int down = n / kChunks, across = column + n % kChunks * kChunk;
      if (first + down >= length || 2 * across >= row_bytes) continue;
      *reinterpret_cast<uint4*>(to + down * strides[2] + 2 * across) =
          *reinterpret_cast<const uint4*>(tile.bytes + Tile::offset(row + down, across));
    }
  }

 private:
  struct Source {
    const std::byte* chunk;
    bool exists;
  };

  /// A thread copies one chunk of each slab in the rows `row + down`, where `down` is known at compile time.
  template <int kThreads, int kRows, bool kFillsTile = false, class Tile, class SourceOf>
  ANYMASK_DEVICE void copy_rows(Tile& tile, int first, int thread, SourceOf source_of) const {
    constexpr int kWidth = Tile::kRowBytes, kChunks = kWidth / 16;
    const int row = thread / kChunks, byte = thread % kChunks * 16;
#pragma unroll
    for (int down = 0; down < kRows; down += kThreads / kChunks) {
      const Source from = source_of(row, down, byte);
      uint32_t to = ptx::shared_address(&tile);
      if constexpr (requires { Tile::kPitch; }) {
        to += (first + down + row) * Tile::kPitch + byte;
      } else {
        to += (first + down / 8 * 8) * kWidth + ptx::swizzled((row + down % 8) * kWidth + byte, Tile::kSwizzle);
      }
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab)
        ptx::cp_async(to + slab * Tile::kSlabBytes, from.chunk + slab * kWidth,
                      from.exists && (kFillsTile || byte + slab * kWidth < row_bytes));
    }
  }
};

}  // namespace anymask::gpu
