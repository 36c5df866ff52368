// What the host can tell of how finely a mask is sparse. Nothing may wait for the GPU, so it goes by kinds and shapes.
#pragma once

#include "plan/lowering.h"
#include "plan/mask_tile.h"

namespace anymask::planning {

/// Whether the mask is block-sparse, in blocks that can empty a mask tile but are lower than a Q tile; or narrower than
/// a KV tile.
bool has_fine_blocks(const LoweredMask& lowered, Major side);

/// A permutation, if the mask is a neighbourhood and that leaves clearly fewer tiles to visit. A mask that can hide
/// whole tokens is never permuted, since tokens outside its valid ranges might come to lie inside.
mask::TokenPermutation choose_permutation(const LoweredMask& lowered);

/// At most so many mask tiles are partial under that permutation.
int64_t partial_tiles_in_squares(const LoweredMask& lowered);

/// The same mask, asked about its tokens in the permuted order.
LoweredMask permuted(LoweredMask lowered, mask::TokenPermutation permutation);

}  // namespace anymask::planning
