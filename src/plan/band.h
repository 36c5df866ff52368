// The part of a mask that needs no planning: one window and the lengths. Kernels work it out as they go.
#pragma once

#include <cstdint>

#include "core/portability.h"
#include "core/view.h"
#include "mask/kinds.h"
#include "plan/mask_tile.h"

namespace anymask::planning {

/// The pairs of one batch entry that lie in a rectangle at the origin and between two diagonals.
struct Band {
  Range diagonals;  // of column - row
  int rows, columns;

  /// The band with the given side as its rows.
  template <Major kMajor>
  ANYMASK_HD Band seen_from() const {
    return kMajor == Major::kQuery ? *this : Band{{1 - diagonals.end, 1 - diagonals.begin}, columns, rows};
  }

  /// The columns that any of these rows sees.
  ANYMASK_HD Range seen_by(Range some) const {
    some = some & Range{0, rows};
    if (some.empty()) return {};
    return Range{some.begin + diagonals.begin, some.end - 1 + diagonals.end} & Range{0, columns};
  }

  /// The columns that any row sees.
  ANYMASK_HD Range seen() const {
    return {max(diagonals.begin, 0), min(rows - 1 + diagonals.end, rows > 0 ? columns : 0)};
  }

  /// The mask tiles across from `count` rows of them, or columns, as far as the band reaches.
  template <Major kMajor = Major::kQuery>
  ANYMASK_HD Range tiles_across(int first, int count = 1) const {
    return mask_tiles_of(seen_from<kMajor>().seen_by(tokens_of(first, count)));
  }

  /// The band within one mask tile, counted from the tile's corner.
  ANYMASK_HD Band within(int row, int column) const {
    const Range own = diagonals - (column - row) * kMaskTile;
    return {{clamp(own.begin, 1 - kMaskTile, kMaskTile), clamp(own.end, 1 - kMaskTile, kMaskTile)},
            clamp(rows - row * kMaskTile, 0, kMaskTile),
            clamp(columns - column * kMaskTile, 0, kMaskTile)};
  }

  // The rest is for a band within one mask tile.

  ANYMASK_HD TileState state() const {
    const bool some = min(rows, columns) > 0 && !(diagonals & Range{1 - rows, columns}).empty();
    return as_ref() == Band{{1 - kMaskTile, kMaskTile}, kMaskTile, kMaskTile}.as_ref() ? kFull
           : some                                                                      ? kPartial
                                                                                       : kEmpty;
  }

  /// It fits in a MaskRef, a byte for each number.
  ANYMASK_HD int as_ref() const {
    return INT32_MIN + (rows << 24 | columns << 16 | (diagonals.end + kMaskTile) << 8 | (diagonals.begin + kMaskTile));
  }

  ANYMASK_HD static Band of_ref(int ref) {
    return {{(ref & 0xff) - kMaskTile, (ref >> 8 & 0xff) - kMaskTile}, ref >> 24 & 0x7f, ref >> 16 & 0xff};
  }

  ANYMASK_HD uint32_t word(int thread) const {
    const int row = fragment_row(thread, 0), column = fragment_column(thread, 0);
    const uint32_t in_rows = row + 8 < rows ? kAllVisible : row < rows ? kFirstRowBits : 0;
    const uint32_t in_columns = (first_bits(bits_before(columns - column)) & kFirstRowBits) * 5;
    return below(diagonals.end + row - column) & ~below(diagonals.begin + row - column) & in_rows & in_columns;
  }

 private:
  /// How many bits of a word come before that of its first row which is `distance` columns from the first.
  ANYMASK_HD static int bits_before(int distance) { return (distance >> 3) * 4 + min(distance & 7, 2); }

  /// The bits that lie less than `distance` diagonals from a word's first. The second row reaches 8 columns further.
  ANYMASK_HD static uint32_t below(int distance) {
    const int count = bits_before(distance);
    return (first_bits(count) & kFirstRowBits) | (first_bits(count + 6) & ~kFirstRowBits);
  }

  ANYMASK_HD static uint32_t first_bits(int count) {
#ifdef __CUDA_ARCH__
    return __funnelshift_lc(kAllVisible, 0, max(count, 0));
#else
    return low_bits(clamp(count, 0, kWordBits));
#endif
  }
};

/// The bands of all batch entries.
struct Bands {
  int q_len, kv_len;
  View kv_lengths = {};
  mask::Window window = {};
  mask::Limits limits = {{}, INT32_MAX, {}, {}};
  /// If there are any, the entries are requests that share the `q_len` rows of q.
  View q_offsets = {};

  ANYMASK_HD Range rows_of_q(int batch) const {
    if (!q_offsets) return {0, q_len};
    const auto offset = [&](int at) { return static_cast<int>(clamp<int64_t>(q_offsets.index(at), 0, q_len)); };
    return {offset(batch), offset(batch + 1)};
  }

  /// The entry's own Lk.
  ANYMASK_HD int seqlen_k(int batch) const {
    return static_cast<int>(clamp<int64_t>(kv_lengths.index_or(batch, kv_len), 0, kv_len));
  }

  /// The first is for calls that have no offsets.
  ANYMASK_HD Band of(int batch) const { return of(batch, q_len, seqlen_k(batch)); }
  ANYMASK_HD Band of_request(int batch) const { return of(batch, rows_of_q(batch).size(), seqlen_k(batch)); }

  ANYMASK_HD Band of(int batch, int queries, int keys) const {
    return {window.diagonals(queries, keys), limits.query_limit(batch, queries), limits.key_limit(batch, keys)};
  }
};

}  // namespace anymask::planning
