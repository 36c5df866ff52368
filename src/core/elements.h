// The narrow floating types as plain storage, so that builds without CUDA have them too.
#pragma once

#include <cstdint>

#include "anymask/tensor.h"
#include "core/portability.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace anymask {

struct BFloat16 {
  uint16_t bits;

  ANYMASK_HD static BFloat16 nearest(float value) {
    const auto wide = bits_as<uint32_t>(value);
    const bool is_nan = (wide & 0x7fffffff) > 0x7f800000;
    return {static_cast<uint16_t>(is_nan ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }

  ANYMASK_HD explicit operator float() const { return bits_as<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  ANYMASK_HD static Float16 nearest(float value) {
#ifdef __CUDA_ARCH__
    return {__half_as_ushort(__float2half_rn(value))};
#else
    const uint32_t size = bits_as<uint32_t>(value) & 0x7fffffff;
    uint32_t narrow = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    // Adding one half rounds to a multiple of 2^-24, which is the spacing of the subnormals.
    if (size < bits_as<uint32_t>(0x1p-14F)) narrow = bits_as<uint32_t>(bits_as<float>(size) + 0.5F) & 0x7ff;
    if (size >= bits_as<uint32_t>(65520.0F)) narrow = size > 0x7f800000 ? 0x7fff : 0x7c00;
    return {static_cast<uint16_t>((bits_as<uint32_t>(value) >> 16 & 0x8000) | narrow)};
#endif
  }

  ANYMASK_HD explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    // Without branches, so that loops over it are vectorised.
    const int32_t size = bits & 0x7fff;
    const uint32_t subnormal = 0U - (size < 0x400), special = 0U - (size >= 0x7c00);
    const uint32_t wide = (bits_as<uint32_t>(static_cast<float>(size) * 0x1p-24F) & subnormal) |
                          (((size << 13) + kRebias + (kRebias & special)) & ~subnormal);
    return bits_as<float>(wide | (uint32_t{bits} & 0x8000) << 16);
#endif
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
};

/// e4m3, which has no infinities.
struct Float8 {
  uint8_t bits;

  /// What is too large becomes the largest number, 448.
  ANYMASK_HD static Float8 nearest(float value) {
    const uint32_t size = bits_as<uint32_t>(value) & 0x7fffffff;
    uint32_t narrow = (size - ((127 - 7) << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
    // Adding 2^14 rounds to a multiple of 2^-9, which is the spacing of the subnormals.
    if (size < bits_as<uint32_t>(0x1p-6F)) narrow = bits_as<uint32_t>(bits_as<float>(size) + 0x1p14F) & 0xf;
    if (size >= bits_as<uint32_t>(448.0F)) narrow = size > 0x7f800000 ? 0x7f : 0x7e;
    return {static_cast<uint8_t>((bits_as<uint32_t>(value) >> 24 & 0x80) | narrow)};
  }

  /// Its bits are those of a float16 that is 2^8 times smaller, subnormals included.
  ANYMASK_HD explicit operator float() const {
    const int size = (bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x7f) << 7;
    return static_cast<float>(Float16{static_cast<uint16_t>((bits & 0x80) << 8 | size)}) * 0x1p8F;
  }
};

/// A float rounded to bfloat16 or float16.
ANYMASK_HD uint16_t nearest_bits(float value, DType dtype) {
  return dtype == DType::kBFloat16 ? BFloat16::nearest(value).bits : Float16::nearest(value).bits;
}

/// The lowest finite value of a floating type that attention computes with.
constexpr float lowest_value(DType dtype) {
  if (dtype == DType::kFloat16) return -65504.0F;
  return dtype == DType::kBFloat16 ? -0x1.fep127F : std::numeric_limits<float>::lowest();
}

}  // namespace anymask
