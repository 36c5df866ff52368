// Where a plan keeps the state of each mask tile: a tree of two levels, so that its size follows the length and not the
// length's square.
//
// A supertile is 32 x 32 mask tiles, and is empty, full or partial as they are. Only a partial one has the states of
// its mask tiles stored, just as only a partial mask tile has its bits stored. Either kind may find its pool full, and
// is then unstored.
#pragma once

#include "plan/mask_tile.h"

namespace anymask::planning {

inline constexpr int kSupertile = kWordBits;  // mask tiles, each way

/// The states of 32 neighbours in a row, of mask tiles or of supertiles. The partial ones lie side by side in a pool.
struct TileBitmap {
  uint32_t visited, partial;
  MaskRef first_ref;

  /// Of the nth, given how many the pool holds.
  ANYMASK_HD MaskRef ref(int n, int capacity) const {
    const uint32_t bit = 1U << n;
    if ((partial & bit) == 0) return (visited & bit) != 0 ? kFullRef : kEmptyRef;
    const int index = first_ref + count_bits(partial & (bit - 1));
    return index < capacity ? index : kUnstoredRef;
  }
};

/// Rows and columns count supertiles here, unless they are called `tile_row`.
struct TileMap {
  int rows, columns, bitmaps_per_row;
  /// The supertiles that each mask head's pool holds.
  int capacity;
  /// Whether that is all of them. Each then has its own place whatever its state, which saves every look-up a load, and
  /// only `visited` is set in the upper level.
  bool holds_all;
  TileBitmap* upper;  // [mask head, row, bitmap]
  TileBitmap* pool;   // [mask head, place, row of mask tiles], with the last two swapped if it holds all

  ANYMASK_HD TileBitmap& supertiles(int mask_head, int row, int bitmap) const {
    return upper[(int64_t{mask_head} * rows + row) * bitmaps_per_row + bitmap];
  }

  ANYMASK_HD bool visits(int mask_head, int row, int column) const {
    return (supertiles(mask_head, row, column / kWordBits).visited >> column % kWordBits & 1) != 0;
  }

  /// A supertile's place in the pool, or one of the constant refs. If the pool holds all, that is just its column.
  ANYMASK_HD MaskRef place(int mask_head, int row, int column) const {
    if (holds_all) return column;
    return supertiles(mask_head, row, column / kWordBits).ref(column % kWordBits, capacity);
  }

  ANYMASK_HD TileBitmap& mask_tiles(int mask_head, MaskRef place, int tile_row) const {
    const int within = holds_all ? tile_row * columns + place : place * kSupertile + tile_row % kSupertile;
    return pool[int64_t{mask_head} * capacity * kSupertile + within];
  }

  /// The first of some columns whose supertile is partial or has a place; or else their end.
  ANYMASK_HD int first_partial(int mask_head, int row, Range some) const {
    for (int column = some.begin; !holds_all && column < some.end; column = (column | (kWordBits - 1)) + 1) {
      const uint32_t partial = supertiles(mask_head, row, column / kWordBits).partial >> column % kWordBits;
      if (partial != 0) return min(column + lowest_bit(partial), some.end);
    }
    return holds_all ? some.begin : some.end;
  }
};

}  // namespace anymask::planning
