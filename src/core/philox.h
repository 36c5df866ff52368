#pragma once

#include <cstdint>

#include "core/portability.h"

namespace anymask {

/// Philox4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), in the seven rounds that it needs to
/// pass BigCrush.
ANYMASK_HD void philox(uint32_t (&counter)[4], uint64_t key) {
  auto low_key = static_cast<uint32_t>(key), high_key = static_cast<uint32_t>(key >> 32);
  ANYMASK_UNROLL
  for (int round = 0; round < 7; ++round, low_key += 0x9e3779b9, high_key += 0xbb67ae85) {
    const uint64_t first = uint64_t{0xd2511f53} * counter[0], second = uint64_t{0xcd9e8d57} * counter[2];
    counter[0] = static_cast<uint32_t>(second >> 32) ^ counter[1] ^ low_key;
    counter[1] = static_cast<uint32_t>(second);
    counter[2] = static_cast<uint32_t>(first >> 32) ^ counter[3] ^ high_key;
    counter[3] = static_cast<uint32_t>(first);
  }
}

}  // namespace anymask
