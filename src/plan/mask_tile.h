// The unit of a plan: a mask tile of 64 queries by 64 keys, which is empty, full or partial. FlexAttention calls it a
// block. A partial tile's bits are 128 words, one for each thread of a warpgroup (core/fragment_layout.h), so a kernel
// masks a tile with one load and a select per score.
#pragma once

#include "core/fragment_layout.h"

namespace anymask {

inline constexpr int kMaskTile = kWarpgroupRows, kMaskTileWords = 128;
/// A Q tile is two rows of mask tiles, and a KV tile is two columns.
inline constexpr int kMaskTilesPerTile = 2;

ANYMASK_HD constexpr Range tokens_of(int tile, int count = 1) { return {tile * kMaskTile, (tile + count) * kMaskTile}; }
/// The mask tiles that these tokens touch, and those that they fill.
ANYMASK_HD Range mask_tiles_of(Range tokens) {
  return tokens.empty() ? Range{} : Range{tokens.begin / kMaskTile, ceil_div(tokens.end, kMaskTile)};
}
ANYMASK_HD Range mask_tiles_within(Range tokens) {
  return tokens.empty() ? Range{} : Range{ceil_div(tokens.begin, kMaskTile), tokens.end / kMaskTile};
}

/// Which of queries and keys are a kernel's rows. The forward pass is Q-major, and the backward pass KV-major.
enum class Major { kQuery, kKey };

/// Before its pairs have been looked at, a tile that might be anything counts as partial.
enum TileState : uint32_t { kEmpty, kPartial, kFull };

ANYMASK_HD constexpr TileState operator&(TileState a, TileState b) { return min(a, b); }
ANYMASK_HD constexpr TileState operator|(TileState a, TileState b) { return max(a, b); }
ANYMASK_HD constexpr TileState operator~(TileState a) { return static_cast<TileState>(kFull - a); }

/// Where a mask tile's bits are: an index into the plan's bit pool, or one of the constants below. An unstored tile
/// found the pool full, and the kernel runs the mask program for it.
using MaskRef = int;
inline constexpr MaskRef kEmptyRef = -1, kFullRef = -2, kUnstoredRef = -3;

/// Any lower value is for a tile that only the band cuts, and encodes where (Band::as_ref).
ANYMASK_HD constexpr bool is_band_ref(MaskRef ref) { return ref < kUnstoredRef; }

}  // namespace anymask
