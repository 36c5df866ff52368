// wgmma cannot transpose an 8-bit operand, so it cannot read V from a stage of an FP8 cache. A warp prepares its 16
// keys for the PV GEMM in one of two ways.
#pragma once

#include "gpu/common/transposed_values.h"
#include "gpu/tile/ldmatrix.cuh"

namespace anymask::sm90 {

/// Dequantises them to float16, which holds them exactly. A lane takes 16 columns of one key at a time.
template <int kDim, class Stage>
ANYMASK_DEVICE void convert_values(tile::SharedTile<Float16, kMaskTile, kDim>& to, const Stage& from, int first_key) {
  using Wide = tile::SharedTile<Float16, kMaskTile, kDim>;
  const int key = first_key + ptx::lane() % kWarpRows, first = ptx::lane() / kWarpRows * 16;
  const uint32_t source = ptx::shared_address(&from) + Stage::offset(key, first),
                 target = ptx::shared_address(&to) + Wide::offset(key, first);
#pragma unroll
  for (int column = 0; column < kDim; column += 32) {
    const uint4 bytes = ptx::at_shared<uint4>(tile::moved<Stage>(source, 0, column));
    const auto widen = [&](int at, uint32_t low, uint32_t high) {
      const uint2 a = ptx::cvt_e4m3_to_f16(low), b = ptx::cvt_e4m3_to_f16(high);
      ptx::at_shared<uint4>(tile::moved<Wide>(target, 0, at)) = {a.x, a.y, b.x, b.y};
    };
    widen(column, bytes.x, bytes.y), widen(column + 8, bytes.z, bytes.w);
  }
}

/// Transposes them. ldmatrix moves pairs of bytes, so a lane gets two columns of two keys in each word, and sorts them.
template <int kDim, class Stage>
ANYMASK_DEVICE void convert_values(gpu::TransposedValues<kDim, kMaskTile>& to, const Stage& from, int first_key) {
  using Transposed = gpu::TransposedValues<kDim, kMaskTile>;
  const int lane = ptx::lane();
  const uint32_t source =
      ptx::shared_address(&from) + Stage::offset(first_key + lane % kWarpRows, lane / kWarpRows * 16);
  // Each matrix that is stored has one of every two columns. Its last four rows have the other one, or they would meet
  // the first four in the banks.
  const int column = lane / 16 * 16 + lane % 8 * 2 + (lane / 8 + lane % 8 / 4) % 2;
  const uint32_t target = ptx::shared_address(&to) + Transposed::offset(column, first_key);
  const uint32_t first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  constexpr int kAtOnce = 4;
#pragma unroll
  for (int base = 0; base < kDim; base += 32 * kAtOnce) {
    uint32_t read[kAtOnce][4];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) ptx::ldmatrix<true>(read[n], tile::moved<Stage>(source, 0, base + 32 * n));
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const uint32_t* own = read[n];
      const uint32_t sorted[4] = {__byte_perm(own[0], own[1], first), __byte_perm(own[0], own[1], second),
                                  __byte_perm(own[2], own[3], first), __byte_perm(own[2], own[3], second)};
      ptx::stmatrix(target + (base + 32 * n) * Transposed::kRowBytes, sorted);
    }
  }
}

}  // namespace anymask::sm90
