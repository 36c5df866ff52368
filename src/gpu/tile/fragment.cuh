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

/// Rounds floats to an operand's type, and packs them into words.
template <class Element, int kCount>
ANYMASK_DEVICE void round_to(uint32_t* words, const float* values) {
#pragma unroll
  for (int n = 0; n < kCount * sizeof(Element) / 4; ++n) {
    if constexpr (std::is_same_v<Element, float>) {
      words[n] = bits_as<uint32_t>(values[n]);
    } else if constexpr (std::is_same_v<Element, Float8>) {
      // A word has one row's four of 16 columns, in the order of gpu/common/transposed_values.h.
      const float* own = values + n / 2 * 8 + n % 2 * 2;
      words[n] = ptx::pack_e4m3(own[0], own[1], own[4], own[5]);
    } else {
      words[n] = ptx::pack<Element>(values[2 * n], values[2 * n + 1]);
    }
  }
}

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
  for (int n = 0; n < 16; ++n) pairs[n] &= ptx::spread_signs(bits << (7 - n % 4 * 2), bits << (6 - n % 4 * 2), n / 4);
}

/// A byte of a word is a lane's share of a 16 x 16 block. This transposes each of a warp's four blocks, by shuffles.
ANYMASK_DEVICE uint32_t transposed_blocks(uint32_t blocks, int lane) {
  const int row = lane / 4, column = lane % 4 * 2;
  const auto from_row = [&](int source) {
    return __shfl_sync(ptx::kAllLanes, blocks, 4 * source + row / 2) >> row % 2 & 0x55555555;
  };
  const uint32_t bits = from_row(column) | from_row(column + 1) << 1;
  return (bits & 0xc3c3c3c3) | (bits & 0x0c0c0c0c) << 2 | (bits & 0x30303030) >> 2;
}

/// This thread's word of a transposed mask tile. `byte_of(thread, byte)` gives a byte of a word of the tile itself. The
/// blocks trade places as they are fetched.
template <class ByteOf>
ANYMASK_DEVICE uint32_t transposed_word(int thread, ByteOf byte_of) {
  uint32_t blocks = 0;
#pragma unroll
  for (int block = 0; block < 4; ++block)
    blocks |= uint32_t{byte_of(32 * block + thread % 32, thread / 32)} << 8 * block;
  return transposed_blocks(blocks, thread % 32);
}

/// Among four neighbouring lanes, byte m of lane n becomes byte n of lane m.
ANYMASK_DEVICE uint32_t transposed_bytes(uint32_t word, int lane) {
  word = __byte_perm(word, __shfl_xor_sync(ptx::kAllLanes, word, 1), (lane & 1) == 0 ? 0x6240 : 0x3715);
  return __byte_perm(word, __shfl_xor_sync(ptx::kAllLanes, word, 2), (lane & 2) == 0 ? 0x5410 : 0x3276);
}

}  // namespace anymask::tile
