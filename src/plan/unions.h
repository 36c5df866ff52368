// What the gather kernels follow. A few neighbouring tokens, with all their heads that share keys and a mask, fill the
// rows of a Q tile. It visits the union of their lists, 64 keys in each step, and mask bits hide from each token the
// keys that only the others chose. Neighbours choose much the same keys, so each key that is loaded serves many rows.
//
//   token 0 lists   2     9  17            union   2  5  9  17  40
//   token 1 lists      5  9  17  40        bits    1  0  1   1   0
//                                                  0  1  1   1   1
//
// A union is a list of keys. Where the lists name whole mask tiles and the rest of the mask is bands, it is a list of
// mask tiles, which is 64 times shorter.
#pragma once

#include "plan/band.h"
#include "plan/direct_mask.h"

namespace anymask::gather {

using decode::KeyBits;

inline constexpr int kMaxTokens = kMaskTilesPerTile * kMaskTile;
inline constexpr int kNoKey = -1, kNoStep = -1;

/// Some of a union's tokens.
struct alignas(16) TokenSet {
  uint32_t words[kMaxTokens / kWordBits];

  ANYMASK_HD bool contains(int token) const { return (words[token / kWordBits] >> token % kWordBits & 1) != 0; }
};

struct alignas(16) Union {
  /// `batch` indexes tensors that have an entry for each request, and `entry` those that are laid out as q.
  int batch, entry, mask_head;
  /// A token's position is its row of q plus this.
  int shift;
  /// The rows of q that its tokens are, unless it is a patch.
  Range tokens;
  /// Its keys or mask tiles, and the steps that they take.
  int size, steps;
  /// The tokens that see any key. The others' queries may hold NaN.
  TokenSet seeing;

  // The rest is for a list of mask tiles.

  /// Their rows count from the union's first token.
  planning::Band within, beside;
  /// No token sees a key outside these, which may hold NaN.
  Range valid;

  /// In a call's first union, the counter by which a kernel shares out its work tiles. It is 0 between kernels.
  uint32_t claims = 0;

  /// Which keys of a mask tile a token sees, given whether it lists that.
  ANYMASK_HD KeyBits cut_bits(int column, int token, bool is_listed) const {
    const auto of = [&](const planning::Band& band) {
      return decode::bits_of(band.seen_by({token, token + 1}), column);
    };
    return (is_listed ? of(within) : 0) | of(beside);
  }
};

struct alignas(16) UnitedTile {
  /// The tokens that list it.
  TokenSet listed;
  int column;
  /// Whether a band passes through it. If not, each token sees all of it or nothing.
  bool is_cut;
  /// For each 64 rows of the Q tile.
  uint8_t states[kMaskTilesPerTile];
};

/// The unions of a call, or of a part of a call that is too large for one.
struct Unions {
  int count;
  /// The most tokens and the most steps of one.
  int tokens, capacity;
  Union* unions;
  /// [union, step]. It is null for lists of keys.
  UnitedTile* tiles;
  /// [union, step, 64], ascending, with kNoKey to fill the last step.
  int* keys;
  /// [union, token, step]; or for patches, which are written a step at a time, [union, step, token].
  KeyBits* words;
  int token_stride, step_stride;
  /// Only for patches of a grid: [union, token], the rows of q that their tokens are; and [union, step], with a byte
  /// for the TileState of each 64 rows.
  int* queries;
  uint16_t* states;

  ANYMASK_HD int* queries_of(int index) const { return queries + int64_t{index} * tokens; }
  ANYMASK_HD uint16_t* states_of(int index) const { return states + int64_t{index} * capacity; }
  ANYMASK_HD UnitedTile& tile(int index, int step) const { return tiles[int64_t{index} * capacity + step]; }
  ANYMASK_HD int* keys_of(int index) const { return keys + int64_t{index} * capacity * kMaskTile; }
  ANYMASK_HD KeyBits& word(int index, int token, int step) const {
    return words[int64_t{index} * tokens * capacity + int64_t{token} * token_stride + int64_t{step} * step_stride];
  }

  /// The nth key of a step, or kNoKey.
  ANYMASK_HD int key(int index, int step, int n) const {
    if (step == kNoStep) return kNoKey;
    if (tiles == nullptr) return keys_of(index)[step * kMaskTile + n];
    const int own = tile(index, step).column * kMaskTile + n;
    return unions[index].valid.contains(own) ? own : kNoKey;
  }

  /// Which keys of a step a token sees.
  ANYMASK_HD KeyBits bits(int index, int step, int token) const {
    if (step == kNoStep) return 0;
    if (tiles == nullptr) return word(index, token, step);
    const UnitedTile& united = tile(index, step);
    const bool is_listed = united.listed.contains(token);
    return ANYMASK_RARELY(united.is_cut) ? unions[index].cut_bits(united.column, token, is_listed)
           : is_listed                   ? ~KeyBits{0}
                                         : 0;
  }
};

}  // namespace anymask::gather
