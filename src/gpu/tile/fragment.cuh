// A thread's fragment of a matrix in registers (core/fragment_layout.h). Rounded to 16 bits and packed in pairs, an
// accumulator is also the A operand of the next GEMM.
#pragma once

#include <cstdint>

#include "core/fragment_layout.h"
#include "gpu/ptx/basics.cuh"

namespace anymask::tile {

template <int kColumns>
using Accumulator = float[kColumns / 2];

template <int kColumns>
using Packed = uint32_t[kColumns / 4];

/// A row is spread over four neighbouring lanes.
ANYMASK_DEVICE float row_sum(float value) {
  value += __shfl_xor_sync(ptx::kAllLanes, value, 1);
  return value + __shfl_xor_sync(ptx::kAllLanes, value, 2);
}

ANYMASK_DEVICE float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(ptx::kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(ptx::kAllLanes, value, 2));
}

template <int kCount>
ANYMASK_DEVICE void clear(float (&values)[kCount]) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) values[n] = 0;
}

template <int kCount>
ANYMASK_DEVICE void add(float (&values)[kCount], const float (&more)[kCount]) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) values[n] += more[n];
}

template <int kCount>
ANYMASK_DEVICE void scale_rows(float (&values)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) values[n] *= factor[half_of(n)];
}

/// Replaces each value whose bit is clear.
template <int kCount>
ANYMASK_DEVICE void apply_mask(float* values, uint32_t bits, float otherwise) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) values[n] = (bits >> n & 1) != 0 ? values[n] : otherwise;
}

/// Zeroes each of 32 packed values whose bit is clear.
ANYMASK_DEVICE void apply_mask(uint32_t* pairs, uint32_t bits) {
#pragma unroll
  for (int n = 0; n < 16; ++n) {
    if ((bits >> 2 * n & 1) == 0) pairs[n] &= 0xffff0000;
    if ((bits >> 2 * n & 2) == 0) pairs[n] &= 0x0000ffff;
  }
}

/// This thread's word of a transposed mask tile. `byte_of(thread, byte)` gives a byte of a word of the tile itself. A
/// byte is a lane's share of a 16 x 16 block, so the blocks trade places as they are fetched, and are then each
/// transposed by shuffles.
template <class ByteOf>
ANYMASK_DEVICE uint32_t transposed_word(int thread, ByteOf byte_of) {
  const int lane = thread % 32, row = lane / 4, column = lane % 4 * 2;
  uint32_t blocks = 0;
#pragma unroll
  for (int block = 0; block < 4; ++block) blocks |= uint32_t{byte_of(32 * block + lane, thread / 32)} << 8 * block;
  const auto from_row = [&](int source) {
    return __shfl_sync(ptx::kAllLanes, blocks, 4 * source + row / 2) >> row % 2 & 0x55555555;
  };
  const uint32_t bits = from_row(column) | from_row(column + 1) << 1;
  return (bits & 0xc3c3c3c3) | (bits & 0x0c0c0c0c) << 2 | (bits & 0x30303030) >> 2;
}

}  // namespace anymask::tile
