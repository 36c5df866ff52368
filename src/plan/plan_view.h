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

/// 32 neighbouring cells of a row. The bits of its mixed cells lie side by side in the pool.
struct TileBitmap {
  static constexpr int kMaskTiles = 32;
  uint32_t visited, partial;
  int first_ref;
};

/// The queries and keys of a batch entry outside which nothing is visible. What lies outside may be anything, NaN
/// included, so kernels must not let it into a product.
struct ValidRanges {
  Range queries, keys;
};

/// An extent with its beginnings negated, so that all four numbers grow by an atomic maximum.
struct alignas(16) AtomicValidRanges {
  int negated_begin[2], end[2];

  ANYMASK_HD ValidRanges get() const { return {{-negated_begin[0], end[0]}, {-negated_begin[1], end[1]}}; }
};

/// Work for one block: a tile and the range of cells across it. A very long tile is cut into several parts.
struct alignas(16) WorkTile {
  int tile;
  Range mask_tiles;
  int16_t split, splits;

  /// A list is sized for the worst case, so it may end in pieces that do not exist.
  ANYMASK_HD bool exists() const { return splits > 0; }
};

/// The visited cells across a tile: their range and their number.
struct VisitedRange {
  Range mask_tiles;
  int length;
};

/// The plan seen from the queries or from the keys.
struct TileIndex {
  int tiles, work_tiles;  // in a plane
  int words;              // in a tile's bitmap
  uint32_t* visits;       // [plane, tile, word]: the cells across that the tile visits
  VisitedRange* ranges;   // [plane, tile]
  WorkTile* longest_first;
  WorkTile* in_order;

  ANYMASK_HD const uint32_t* visits_of(int mask_head, int tile) const {
    return visits + (int64_t{mask_head} * tiles + tile) * words;
  }
};

/// Which orders of the tokens a kernel can read.
enum class TokenOrder { kGiven, kAny };

struct PlanView {
  Bands bands;
  int batch, heads;  // the mask's own
  int rows, columns;
  TileIndex tile_indexes[2];
  /// The order in which cells take the tokens. It is their own unless the kernel has said that it can read another.
  mask::TokenPermutation permutation;
  /// Whether the kinds in the mask suggest that the two rows of a tile will often visit different cells.
  bool skip_per_warpgroup;

  // The rest is there only if the mask is more than a band.
  MaskProgram program;
  int bitmaps_per_row;
  TileBitmap* bitmaps;
  AtomicValidRanges* valid_by_entry;
  uint32_t* pool;
  int capacity;
  unsigned long long* partial_tiles;

  ANYMASK_HD bool is_planned() const { return program.terms > 0; }

  template <Major kMajor>
  ANYMASK_HD const TileIndex& tile_index() const {
    return tile_indexes[static_cast<int>(kMajor)];
  }

  ANYMASK_HD int entry(int batch_index) const { return batch == 1 ? 0 : batch_index; }
  ANYMASK_HD int mask_head(int batch_index, int head, int all_heads) const {
    return entry(batch_index) * heads + (heads == 1 ? 0 : head / (all_heads / heads));
  }

  ANYMASK_HD ValidRanges valid_ranges(const Band& band, int batch_index) const {
    return is_planned() ? valid_by_entry[entry(batch_index)].get() : ValidRanges{{0, band.rows}, {0, band.columns}};
  }

  ANYMASK_HD TileBitmap& bitmap(int mask_head, int row, int index) const {
    return bitmaps[(int64_t{mask_head} * rows + row) * bitmaps_per_row + index];
  }

  ANYMASK_HD int mask_ref(const Band& band, int mask_head, int row, int column) const {
    if (!is_planned()) {
      const Band own = band.within(row, column);
      const TileState state = own.state();
      return state == kEmpty ? kEmptyRef : state == kFull ? kFullRef : own.as_ref();
    }
    return planned_ref(mask_head, row, column);
  }

  /// The same, in a plan that has cells.
  ANYMASK_HD int planned_ref(int mask_head, int row, int column) const {
    if (row >= rows || column >= columns) return kEmptyRef;
    const TileBitmap own = bitmap(mask_head, row, column / TileBitmap::kMaskTiles);
    const uint32_t bit = 1U << column % TileBitmap::kMaskTiles;
    if ((own.partial & bit) == 0) return (own.visited & bit) != 0 ? kFullRef : kEmptyRef;
    const int index = own.first_ref + count_bits(own.partial & (bit - 1));
    return index < capacity ? index : kUnstoredRef;
  }

  ANYMASK_HD uint32_t* stored(int ref) const { return pool + int64_t{ref} * kMaskTileWords; }

  /// One row of a cell that is not unstored, with bit n for key n.
  ANYMASK_HD uint64_t row_bits(int ref, int row) const {
    if (ref < 0) return ref == kFullRef ? ~uint64_t{0} : 0;
    uint64_t bits = 0;
    for (int column = 0; column < 8; column += 2) {
      uint64_t pairs = stored(ref)[word_of(row, column)] >> bit_of(row, 0) & kFirstRowBits;
      pairs = (pairs | pairs << 16) & 0x0000ffff0000ffff;  // from one in each four bits to one in each eight
      pairs = (pairs | pairs << 8) & 0x00ff00ff00ff00ff;
      bits |= ((pairs | pairs << 4) & 0x0303030303030303) << column;
    }
    return bits;
  }

  /// Works out one word of an unstored cell, or of its transpose.
  template <Major kMajor>
  ANYMASK_HD uint32_t evaluate(const Band& band, int mask_head, int row, int column, int thread) const {
    return band.within(row, column).seen_from<kMajor>().word(thread) &
           program.word<kMajor, Tables::kOwned>(mask_head, row, column, thread);
  }

  ANYMASK_HD uint32_t word(const Band& band, int mask_head, int row, int column, int ref, int thread) const {
    if (ref >= 0) return stored(ref)[thread];
    if (is_band_ref(ref)) return Band::of_ref(ref).word(thread);
    if (ref == kUnstoredRef) return evaluate<Major::kQuery>(band, mask_head, row, column, thread);
    return ref == kFullRef ? kAllVisible : 0;
  }

  /// The whole of a tile, as far as the band reaches.
  template <Major kMajor>
  ANYMASK_HD static WorkTile whole_tile(const Band& band, int tile) {
    return {tile,
            mask_tiles_of(band.seen_from<kMajor>().seen_by(tokens_of(tile * kMaskTilesPerTile, kMaskTilesPerTile))), 0,
            1};
  }

  /// The piece at a rank, counting from the longest.
  template <Major kMajor>
  ANYMASK_HD WorkTile longest(const Band& band, int mask_head, int rank) const {
    const TileIndex& own = tile_index<kMajor>();
    if (is_planned()) return own.longest_first[int64_t{mask_head} * own.work_tiles + rank];
    const bool last_is_longest = (kMajor == Major::kQuery) == (bands.window.left > bands.window.right);
    return whole_tile<kMajor>(band, last_is_longest ? own.tiles - 1 - rank : rank);
  }

  /// The piece at a rank, counting from the first tile.
  template <Major kMajor>
  ANYMASK_HD WorkTile in_order(const Band& band, int mask_head, int rank) const {
    const TileIndex& own = tile_index<kMajor>();
    return is_planned() ? own.in_order[int64_t{mask_head} * own.work_tiles + rank] : whole_tile<kMajor>(band, rank);
  }
};

}  // namespace anymask::planning
