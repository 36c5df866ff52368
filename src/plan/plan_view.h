// A plan as kernels read it. A plane is the grid of cells of one batch entry and head of the mask; a mask that is the
// same for all has one. A tile is two neighbouring rows of cells, or two columns.
#pragma once

#include <cstdint>

#include "core/portability.h"
#include "mask/token_permutation.h"
#include "plan/band.h"
#include "plan/mask_program.h"
#include "plan/mask_tile.h"

namespace anymask::planning {

inline constexpr int kTileCells = 2;

/// 32 neighbouring cells of a row. The bits of its mixed cells lie side by side in the pool.
struct Strip {
  static constexpr int kCells = 32;
  uint32_t visited, mixed;
  int first_slot;
};

/// The queries and keys of a batch entry outside which nothing is visible. What lies outside may be anything, NaN
/// included, so kernels must not let it into a product.
struct Extent {
  Range queries, keys;
};

/// An extent with its beginnings negated, so that all four numbers grow by an atomic maximum.
struct alignas(16) GrowingExtent {
  int negated_begin[2], end[2];

  ANYMASK_HD Extent get() const { return {{-negated_begin[0], end[0]}, {-negated_begin[1], end[1]}}; }
};

/// Work for one block: a tile and the range of cells across it. A very long tile is cut into several parts.
struct alignas(16) Piece {
  int tile;
  Range cells;
  int16_t part, parts;

  /// A list is sized for the worst case, so it may end in pieces that do not exist.
  ANYMASK_HD bool exists() const { return parts > 0; }
};

/// The visited cells across a tile: their range and their number.
struct Line {
  Range cells;
  int length;
};

/// The plan seen from the queries or from the keys.
struct Side {
  int tiles, pieces;  // in a plane
  int words;          // in a tile's bitmap
  uint32_t* visits;   // [plane, tile, word]: the cells across that the tile visits
  Line* lines;        // [plane, tile]
  Piece* longest_first;
  Piece* in_order;

  ANYMASK_HD const uint32_t* visits_of(int plane, int tile) const {
    return visits + (int64_t{plane} * tiles + tile) * words;
  }
};

/// Which orders of the tokens a kernel can read.
enum class TokenOrder { kGiven, kAny };

struct PlanView {
  Bands bands;
  int batch, heads;  // the mask's own
  int rows, columns;
  Side sides[2];
  /// The order in which cells take the tokens. It is their own unless the kernel has said that it can read another.
  mask::Patches patches;
  /// Whether the kinds in the mask suggest that the two rows of a tile will often visit different cells.
  bool is_fine;

  // The rest is there only if the mask is more than a band.
  Formula formula;
  int strips_per_row;
  Strip* strips;
  GrowingExtent* extents;
  uint32_t* pool;
  int capacity;
  unsigned long long* mixed_cells;

  ANYMASK_HD bool has_cells() const { return formula.terms > 0; }

  template <Major kMajor>
  ANYMASK_HD const Side& side() const {
    return sides[static_cast<int>(kMajor)];
  }

  ANYMASK_HD int entry(int batch_index) const { return batch == 1 ? 0 : batch_index; }
  ANYMASK_HD int plane(int batch_index, int head, int all_heads) const {
    return entry(batch_index) * heads + (heads == 1 ? 0 : head / (all_heads / heads));
  }

  ANYMASK_HD Extent extent(const Band& band, int batch_index) const {
    return has_cells() ? extents[entry(batch_index)].get() : Extent{{0, band.rows}, {0, band.columns}};
  }

  ANYMASK_HD Strip& strip(int plane, int row, int index) const {
    return strips[(int64_t{plane} * rows + row) * strips_per_row + index];
  }

  ANYMASK_HD int slot(const Band& band, int plane, int row, int column) const {
    if (!has_cells()) {
      const Band own = band.within(row, column);
      const Cover cover = own.cover();
      return cover == kNone ? kEmptySlot : cover == kAll ? kFullSlot : own.as_slot();
    }
    return listed_slot(plane, row, column);
  }

  /// The same, in a plan that has cells.
  ANYMASK_HD int listed_slot(int plane, int row, int column) const {
    if (row >= rows || column >= columns) return kEmptySlot;
    const Strip own = strip(plane, row, column / Strip::kCells);
    const uint32_t bit = 1U << column % Strip::kCells;
    if ((own.mixed & bit) == 0) return (own.visited & bit) != 0 ? kFullSlot : kEmptySlot;
    const int index = own.first_slot + count_bits(own.mixed & (bit - 1));
    return index < capacity ? index : kUnstoredSlot;
  }

  ANYMASK_HD uint32_t* stored(int slot) const { return pool + int64_t{slot} * kCellWords; }

  /// One row of a cell that is not unstored, with bit n for key n.
  ANYMASK_HD uint64_t row_bits(int slot, int row) const {
    if (slot < 0) return slot == kFullSlot ? ~uint64_t{0} : 0;
    uint64_t bits = 0;
    for (int column = 0; column < 8; column += 2) {
      uint64_t pairs = stored(slot)[word_of(row, column)] >> bit_of(row, 0) & kFirstRowBits;
      pairs = (pairs | pairs << 16) & 0x0000ffff0000ffff;  // from one in each four bits to one in each eight
      pairs = (pairs | pairs << 8) & 0x00ff00ff00ff00ff;
      bits |= ((pairs | pairs << 4) & 0x0303030303030303) << column;
    }
    return bits;
  }

  /// Works out one word of an unstored cell, or of its transpose.
  template <Major kMajor>
  ANYMASK_HD uint32_t evaluate(const Band& band, int plane, int row, int column, int thread) const {
    return band.within(row, column).seen_from<kMajor>().word(thread) &
           formula.word<kMajor, Tables::kOwned>(plane, row, column, thread);
  }

  ANYMASK_HD uint32_t word(const Band& band, int plane, int row, int column, int slot, int thread) const {
    if (slot >= 0) return stored(slot)[thread];
    if (is_band_slot(slot)) return Band::of_slot(slot).word(thread);
    if (slot == kUnstoredSlot) return evaluate<Major::kQuery>(band, plane, row, column, thread);
    return slot == kFullSlot ? kAllVisible : 0;
  }

  /// The whole of a tile, as far as the band reaches.
  template <Major kMajor>
  ANYMASK_HD static Piece whole_tile(const Band& band, int tile) {
    return {tile, cells_of(band.seen_from<kMajor>().seen_by(tokens_of(tile * kTileCells, kTileCells))), 0, 1};
  }

  /// The piece at a rank, counting from the longest.
  template <Major kMajor>
  ANYMASK_HD Piece longest(const Band& band, int plane, int rank) const {
    const Side& own = side<kMajor>();
    if (has_cells()) return own.longest_first[int64_t{plane} * own.pieces + rank];
    const bool last_is_longest = (kMajor == Major::kQuery) == (bands.window.left > bands.window.right);
    return whole_tile<kMajor>(band, last_is_longest ? own.tiles - 1 - rank : rank);
  }

  /// The piece at a rank, counting from the first tile.
  template <Major kMajor>
  ANYMASK_HD Piece in_order(const Band& band, int plane, int rank) const {
    const Side& own = side<kMajor>();
    return has_cells() ? own.in_order[int64_t{plane} * own.pieces + rank] : whole_tile<kMajor>(band, rank);
  }
};

}  // namespace anymask::planning
