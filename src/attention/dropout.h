// Dropout is a function of the seed and a pair's place, so it is never stored, and is the same in every pass and on
// every back end.
//
// Its unit is 32 pairs: those that four neighbouring threads hold of a 16 x 16 block, a byte for each thread. A block
// stays within one warp when S is transposed, so no pass draws a unit twice.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/philox.h"
#include "core/portability.h"
#include "plan/mask_tile.h"

namespace anymask {

/// Each pair has 8 random bits, and is dropped if they are less than a threshold. They lie in 8 words, so one
/// instruction for each word compares a whole unit. The threshold of some units is 1 higher, which makes the
/// probability exact to 16 bits.
struct Dropout {
  static constexpr int kBits = 8;

  /// Null if there is no dropout.
  const int64_t* seed = nullptr;
  /// What the P that is kept is multiplied by.
  float gain = 1;
  /// For each bit of the threshold, all ones if it is set.
  uint32_t threshold[kBits] = {};
  /// The share of units with the higher threshold, times 2^32.
  uint32_t raised = 0;

  static Dropout with_probability(double p, const int64_t* seed) {
    const auto level = static_cast<uint32_t>(min(std::lround(p * 65536), 65535L));
    Dropout own{seed, p == 1 ? 0 : static_cast<float>(1 / (1 - p)), {}, level << 24};
    for (int bit = 0; bit < kBits; ++bit) own.threshold[bit] = 0 - (level >> (8 + bit) & 1);
    return own;
  }

  ANYMASK_HD explicit operator bool() const { return seed != nullptr; }

  /// A bit for each pair that is kept, in block (down, across) of a mask tile, for the threads of lanes 4 * quad on.
  ANYMASK_HD uint32_t kept_unit(int batch_head, int row, int column, int down, int across, int quad) const {
    // The seed is in the counter, which leaves Philox a constant key that costs no instructions.
    const uint64_t stream = static_cast<uint64_t>(*seed) + static_cast<uint32_t>(batch_head) * 0x9e3779b97f4a7c15;
    uint32_t random[2][4];
    ANYMASK_UNROLL
    for (uint32_t call = 0; call < 2; ++call) {
      random[call][0] = static_cast<uint32_t>(row) << 8 | down << 6 | across << 4 | quad << 1;
      random[call][1] = column + (call << 31);
      random[call][2] = static_cast<uint32_t>(stream), random[call][3] = stream >> 32;
      philox(random[call], 0);
    }
    uint32_t at_least = random[0][0] * 0x9e3779b9 + random[1][0] < raised ? 0 : kAllVisible;
    ANYMASK_UNROLL
    for (int bit = 0; bit < kBits; ++bit) {
      const uint32_t own = random[bit / 4][bit % 4];
      at_least = (own & at_least) | (~threshold[bit] & (own | at_least));
    }
    return at_least;
  }

  /// One pair.
  ANYMASK_HD bool keeps(int batch_head, int query, int key) const {
    const int row = query % kMaskTile, column = key % kMaskTile, lane = word_of(row, column) % kWordBits;
    const uint32_t unit = kept_unit(batch_head, query / kMaskTile, key / kMaskTile, row / 16, column / 16, lane / 4);
    return (unit >> (lane % 4 * 8 + bit_of(row, column) % 8) & 1) != 0;
  }

  /// The words of a whole mask tile, for the CPU.
  void kept_words(uint32_t (&words)[kMaskTileWords], int batch_head, int row, int column) const {
    for (int first = 0; first < kMaskTileWords; first += 4) {
      uint32_t units[4];
      for (int across = 0; across < 4; ++across)
        units[across] = kept_unit(batch_head, row, column, first / 32, across, first % 32 / 4);
      for (int lane = 0; lane < 4; ++lane) {
        words[first + lane] = 0;
        for (int across = 0; across < 4; ++across)
          words[first + lane] |= (units[across] >> 8 * lane & 0xff) << 8 * across;
      }
    }
  }
};

}  // namespace anymask
