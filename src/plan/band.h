// The part of a mask that needs no planning: one window and the lengths. Kernels work it out as they go.
#pragma once

#include <cstdint>

#include "core/portability.h"
#include "core/view.h"
#include "mask/kinds.h"
#include "plan/cell.h"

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

  ANYMASK_HD Cover cover(int row, int column) const {
    const Range down = tokens_of(row), across = tokens_of(column);
    if ((seen_by(down) & across).empty()) return kNone;
    const bool all = down.end <= rows && across.end <= columns && across.begin - (down.end - 1) >= diagonals.begin &&
                     across.end - 1 - down.begin < diagonals.end;
    return all ? kAll : kSome;
  }

  ANYMASK_HD uint32_t word(int row, int column, int thread) const {
    uint32_t bits = 0;
    ANYMASK_UNROLL
    for (int n = 0; n < 4; n += 2) {
      const int own = row * kCell + cell_row(thread, n);
      const Range seen = Range{own + diagonals.begin, lesser(own + diagonals.end, columns)} - column * kCell;
      if (own < rows) bits |= (bits_before(seen.end, thread) & ~bits_before(seen.begin, thread) & kFirstRowBits) << n;
    }
    return bits;
  }

 private:
  /// Among a thread's first-row bits, those whose column is less than `column`.
  ANYMASK_HD static uint32_t bits_before(int column, int thread) {
    column = clamped(column, 0, kCell);
    return low_bits((column >> 3) * 4 + clamped((column & 7) - cell_column(thread, 0), 0, 2));
  }
};

/// The bands of all batch entries.
struct Bands {
  int q_len, kv_len;
  View kv_lengths = {};
  mask::Window window = {};
  mask::Limits limits = {{}, INT32_MAX, {}, {}};

  /// The entry's own Lk.
  ANYMASK_HD int filled(int batch) const {
    return kv_lengths ? static_cast<int>(clamped<int64_t>(kv_lengths.index(batch), 0, kv_len)) : kv_len;
  }

  ANYMASK_HD Band of(int batch) const { return of(batch, q_len, filled(batch)); }

  ANYMASK_HD Band of(int batch, int queries, int keys) const {
    return {window.diagonals(queries, keys), limits.query_limit(batch, queries), limits.key_limit(batch, keys)};
  }
};

}  // namespace anymask::planning
