// The unit of a plan: a cell of 64 queries by 64 keys, which is empty, full or mixed.
//
// A mixed cell is 128 words of 32 bits in accumulator order. Word t belongs to thread t of a warpgroup, and its bit n
// to that thread's accumulator n, so a kernel applies a cell with one load and a select per score.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace anymask {

inline constexpr int kMaskTile = 64;
inline constexpr int kMaskTilesPerTile = 2;
inline constexpr int kMaskTileWords = 128;
inline constexpr int kWordBits = 32;
inline constexpr uint32_t kAllVisible = 0xffffffff;

/// The row of a thread's accumulator n. It has two, 8 apart.
ANYMASK_HD constexpr int fragment_row(int thread, int n) { return thread / 32 * 16 + thread % 32 / 4 + n / 2 % 2 * 8; }
/// The column of a thread's accumulator n.
ANYMASK_HD constexpr int fragment_column(int thread, int n) { return n / 4 * 8 + thread % 4 * 2 + n % 2; }

/// The word that holds a pair, and its bit.
ANYMASK_HD constexpr int word_of(int row, int column) { return row / 16 * 32 + row % 8 * 4 + column % 8 / 2; }
ANYMASK_HD constexpr int bit_of(int row, int column) { return column / 8 * 4 + row / 8 % 2 * 2 + column % 2; }

/// The bits of a word that lie in its thread's first row.
inline constexpr uint32_t kFirstRowBits = 0x33333333;

ANYMASK_HD constexpr Range tokens_of(int tile, int count = 1) { return {tile * kMaskTile, (tile + count) * kMaskTile}; }
ANYMASK_HD Range mask_tiles_of(Range tokens) {
  return tokens.empty() ? Range{} : Range{tokens.begin / kMaskTile, ceil_div(tokens.end, kMaskTile)};
}

/// Which of queries and keys are a kernel's rows. The forward pass owns queries; the backward pass owns keys.
enum class Major { kQuery, kKey };

/// What is known of a rectangle. The low bit says that some pair may be visible and the high bit that all are, so
/// & and | combine covers as they combine pairs.
enum TileState : uint32_t { kEmpty = 0, kPartial = 1, kFull = 3 };

ANYMASK_HD constexpr TileState opposite(TileState state) {
  return state == kPartial ? kPartial : state == kFull ? kEmpty : kFull;
}

/// Where a cell's bits are: a place in the plan's pool, or one of these.
inline constexpr int kEmptyRef = -1, kFullRef = -2, kUnstoredRef = -3;

/// Any lower slot is that of a cell which only a band cuts, and says where (Band::as_slot).
ANYMASK_HD constexpr bool is_band_ref(int ref) { return ref < kUnstoredRef; }

}  // namespace anymask
