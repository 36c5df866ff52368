// A warp's GEMMs with 16 keys of an FP8 (E4M3) cache. ldmatrix reads their tile as if each two elements were one of 16
// bits, and they are dequantised to float16 in registers. That permutes the other axis, as the two functions below say.
#pragma once

#include <cstdint>

#include "gpu/tile/warp_gemm.cuh"

namespace anymask::tile {

/// The column of Q that must be element n of a thread's A operand, among 16.
ANYMASK_DEVICE constexpr int float8_depth(int lane, int n) { return lane % 4 * 4 + n / 4 * 2 + n % 2; }
/// The column of O that a thread's accumulator n holds.
ANYMASK_DEVICE constexpr int float8_column(int lane, int n) {
  return n / 8 * 16 + lane % 4 * 4 + n % 2 * 2 + n / 4 % 2;
}

/// S += Q Kᵀ
template <int kDepth, class Queries, class Keys>
ANYMASK_DEVICE void float8_qk_gemm(Accumulator<16>& scores, const Queries& queries, const Keys& keys) {
  Accumulator<16> sums[2] = {};  // two chains of mma, which stall less than one
#pragma unroll
  for (int k = 0; k < kDepth; k += 32) {
    uint32_t stored[4], left[4];
    keys.load(stored, 0, k / 2);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      queries.load(left, 0, k + 16 * step);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 right = ptx::cvt_e4m3_to_f16(stored[2 * half + step]);
        ptx::mma<Float16>(sums[step] + 4 * half, left, &right.x);
      }
    }
  }
  add(scores, sums[0]), add(scores, sums[1]);
}

/// O += P V
template <int kCount, class Values>
ANYMASK_DEVICE void float8_pv_gemm(float (&out)[kCount], const Packed<16>& p, const Values& values) {
#pragma unroll
  for (int column = 0; column < 2 * kCount; column += 32) {
    uint32_t stored[4];
    values.load(stored, column / 2, 0);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      // A register has two columns of two keys. Its bytes are sorted into the even column and the odd one.
      const uint2 first = ptx::cvt_e4m3_to_f16(__byte_perm(stored[2 * block], 0, 0x3120));
      const uint2 second = ptx::cvt_e4m3_to_f16(__byte_perm(stored[2 * block + 1], 0, 0x3120));
      const uint32_t even[2] = {first.x, second.x}, odd[2] = {first.y, second.y};
      ptx::mma<Float16>(out + column / 2 + 8 * block, p, even);
      ptx::mma<Float16>(out + column / 2 + 8 * block + 4, p, odd);
    }
  }
}

}  // namespace anymask::tile
