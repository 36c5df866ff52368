// Whole matrix products from wgmma instructions.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ptx/wgmma.cuh"
#include "tile/fragment.cuh"
#include "tile/shared_tile.h"

namespace anymask::tile {

template <class Tile>
ANYMASK_DEVICE KMajor<Tile> k_major(const Tile& tile, int first_row = 0, int first_column = 0) {
  return KMajor<Tile>(ptx::shared_address(&tile), first_row, first_column);
}

template <class Tile>
ANYMASK_DEVICE MnMajor<Tile> mn_major(const Tile& tile, int first_column = 0) {
  return MnMajor<Tile>(ptx::shared_address(&tile), first_column);
}

/// Starts d = A B, or d += A B, as one wgmma group. A has 64 rows and `kDepth` columns, and is a shared operand or a
/// Packed array, which must stay unchanged until the product is done. B has as many columns as d.
template <int kDepth, int kCount, class A, class B>
ANYMASK_DEVICE void start_product(float (&d)[kCount], const A& a, const B& b, bool accumulate) {
  using Element = typename B::Element;
  constexpr int kN = lesser(2 * kCount, 128);
  ptx::wgmma_begin(d);
#pragma unroll
  for (int k = 0; k < kDepth / kProductDepth; ++k) {
#pragma unroll
    for (int column = 0; column < 2 * kCount; column += kN) {
      const bool add = accumulate || k > 0;
      if constexpr (std::is_array_v<A>) {
        ptx::wgmma<Element, kN, false, B::kTransposed>(d + column / 2, a + 4 * k, b.at(k, column), add);
      } else {
        ptx::wgmma<Element, kN, A::kTransposed, B::kTransposed>(d + column / 2, a.at(k), b.at(k, column), add);
      }
    }
  }
  ptx::wgmma_commit();
}

/// Calls `move(address, n)` for each 16 x 16 block of a warp's rows, with this lane's address for ldmatrix or stmatrix
/// and the block's first packed register.
template <int kColumns, class Tile, class Move>
ANYMASK_DEVICE void for_each_block(const Tile& tile, int first_row, int first_column, Move move) {
  const int lane = ptx::lane();
  const uint32_t first = ptx::shared_address(&tile) + Tile::offset(first_row + lane % 16, first_column + lane / 16 * 8);
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) {
    // Within a slab, moving along a row flips the bits that the swizzle has already flipped.
    const uint32_t within = Tile::plain_offset(0, column % Tile::kSlabColumns);
    move((first ^ within) + column / Tile::kSlabColumns * Tile::kSlabBytes, column / 4);
  }
}

/// Writes a warp's 16 rows of packed values into a tile.
template <int kColumns, class Tile>
ANYMASK_DEVICE void write_rows(Tile& tile, int first_row, int first_column, const uint32_t* pairs) {
  for_each_block<kColumns>(tile, first_row, first_column,
                           [&](uint32_t at, int n) { ptx::store_matrices(at, pairs + n); });
}

template <class Tile>
ANYMASK_DEVICE void read_rows(Packed<Tile::kColumns>& pairs, const Tile& tile, int first_row) {
  for_each_block<Tile::kColumns>(tile, first_row, 0, [&](uint32_t at, int n) { ptx::load_matrices(pairs + n, at); });
}

}  // namespace anymask::tile
