// Dropout is a function of the seed and a pair's place, so it is never stored, and is the same in every pass and on
// every back end. Its bits come in the order of a plan's words.
#pragma once

#include <cstdint>

#include "core/philox.h"
#include "core/portability.h"
#include "plan/mask_tile.h"

namespace anymask {

struct Dropout {
  /// Null if there is no dropout.
  const int64_t* seed;
  /// A pair is dropped if its 16 random bits are less than this.
  uint32_t threshold;
  /// What the P that is kept is multiplied by.
  float gain;

  ANYMASK_HD explicit operator bool() const { return seed != nullptr; }

  /// One byte of a thread's word for a mask tile, with a bit set for each pair that is kept.
  ANYMASK_HD uint32_t kept_byte(int batch_head, int row, int column, int thread, int byte) const {
    uint32_t random[4] = {static_cast<uint32_t>(4 * thread + byte), static_cast<uint32_t>(column),
                          static_cast<uint32_t>(row), static_cast<uint32_t>(batch_head)};
    philox(random, static_cast<uint64_t>(*seed));
    uint32_t kept = 0;
    ANYMASK_UNROLL
    for (int n = 0; n < 8; ++n) kept |= uint32_t{(random[n / 2] >> n % 2 * 16 & 0xffff) >= threshold} << n;
    return kept;
  }

  ANYMASK_HD uint32_t kept_word(int batch_head, int row, int column, int thread) const {
    uint32_t kept = 0;
    ANYMASK_NO_UNROLL
    for (int byte = 0; byte < 4; ++byte) kept |= kept_byte(batch_head, row, column, thread, byte) << 8 * byte;
    return kept;
  }
};

}  // namespace anymask
