#pragma once

#include <cstdint>

#include "core/portability.h"

namespace anymask {

/// The high half of a product. From a 64-bit one, nvcc makes an add more.
ANYMASK_HD uint32_t multiply_high(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);
#else
  return uint64_t{a} * b >> 32;
#endif
}

/// Philox4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), in the seven rounds that it needs to
/// pass BigCrush.
ANYMASK_HD void philox(uint32_t (&counter)[4], uint64_t key) {
  auto low_key = static_cast<uint32_t>(key), high_key = static_cast<uint32_t>(key >> 32);
  ANYMASK_UNROLL
  for (int round = 0; round < 7; ++round, low_key += 0x9e3779b9, high_key += 0xbb67ae85) {
    constexpr uint32_t kFirst = 0xd2511f53, kSecond = 0xcd9e8d57;
    const uint32_t first = counter[0], second = counter[2];
    counter[0] = multiply_high(second, kSecond) ^ counter[1] ^ low_key, counter[1] = second * kSecond;
    counter[2] = multiply_high(first, kFirst) ^ counter[3] ^ high_key, counter[3] = first * kFirst;
  }
}

}  // namespace anymask
