// What the KV-major gather kernel follows: for each tile of keys, the tokens that see any of it. Its Q tiles are full
// however little neighbouring tokens agree.
//
//   token 0 lists blocks 0 3          block 0 has tokens 0 1 2
//   token 1 lists blocks 0 1          block 1 has token  1
//   token 2 lists blocks 0 3          block 3 has tokens 0 2
//
// Tokens are inverted a range at a time, so that the rows of Q, dO and dQ that CTAs visit together stay in L2. A block
// that many choose has several lists, or its CTA would still be at it long after the others had left the range.
#pragma once

#include "plan/unions.h"

namespace anymask::gather {

/// A token, and which of the two mask tiles of a KV tile it lists.
struct ListingToken {
  uint32_t query : 29, listed : 2;
  /// As in UnitedTile.
  uint32_t is_cut : 1;
};

/// Tokens of one range that see a KV tile.
struct alignas(16) InvertedList {
  /// The union of the first of them, which tells the batch entry, the head and the bands.
  int first_union;
  int column;  // its first column of mask tiles
  /// Where they are in InvertedLists::tokens.
  Range tokens;
  /// They see no key outside these, which may hold NaN.
  Range valid;
};

struct InvertedLists {
  /// Those that are not empty, by ranges. Only the device knows their `count`.
  InvertedList* lists;
  ListingToken* tokens;
  int* count;
  /// It starts at 0, for a kernel to share out its work.
  int* next_work;
};

}  // namespace anymask::gather
