// Dropout is a function of the seed and a pair's place, so it is never stored, and is the same in every pass and on
// every back end. Its bits come in the order of a plan's words.
#pragma once

#include <cstdint>

#include "core/portability.h"
#include "plan/cell.h"

namespace anymask::score {

struct Dropout {
  /// Null if there is no dropout.
  const int64_t* seed;
  /// A pair is dropped if its 16 random bits are less than this.
  uint32_t threshold;
  /// What the kept weights are multiplied by.
  float gain;

  ANYMASK_HD explicit operator bool() const { return seed != nullptr; }

  /// One byte of a cell's word, with a bit set for each pair that is kept. `unit` is batch * heads + head.
  ANYMASK_HD uint32_t kept_byte(int unit, int row, int column, int thread, int byte) const {
    uint32_t random[4] = {static_cast<uint32_t>(4 * thread + byte), static_cast<uint32_t>(column),
                          static_cast<uint32_t>(row), static_cast<uint32_t>(unit)};
    philox(random, static_cast<uint64_t>(*seed));
    uint32_t kept = 0;
    ANYMASK_UNROLL
    for (int n = 0; n < 8; ++n) kept |= uint32_t{(random[n / 2] >> n % 2 * 16 & 0xffff) >= threshold} << n;
    return kept;
  }

  ANYMASK_HD uint32_t kept_word(int unit, int row, int column, int thread) const {
    uint32_t kept = 0;
    ANYMASK_NO_UNROLL
    for (int byte = 0; byte < 4; ++byte) kept |= kept_byte(unit, row, column, thread, byte) << 8 * byte;
    return kept;
  }

  /// Philox4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), in the seven rounds that it needs to
  /// pass BigCrush.
  ANYMASK_HD static void philox(uint32_t (&counter)[4], uint64_t key) {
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
};

}  // namespace anymask::score
