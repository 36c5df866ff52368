// What the host can tell of the grain of a mask. Nothing may wait for the GPU, so it goes by kinds and shapes alone.
#pragma once

#include "plan/lowering.h"

namespace anymask::planning {

/// Whether the mask is chosen block by block, in blocks that can empty a cell but are lower than a tile.
bool has_fine_blocks(const LoweredMask& lowered);

/// Patches, if the mask is a neighbourhood and they leave clearly fewer cells to visit. A mask that can hide whole
/// tokens is never reordered, since what lies outside its extent might come to lie inside.
mask::TokenPermutation choose_permutation(const LoweredMask& lowered);

/// The same mask, asked about its tokens in the order of `patches`.
LoweredMask permuted(LoweredMask lowered, mask::TokenPermutation permutation);

}  // namespace anymask::planning
