// Moving 16 x 16 blocks between a shared tile and a warp's registers.
#pragma once

#include <cstdint>

#include "gpu/tile/fragment.cuh"
#include "gpu/tile/shared_tile.h"

namespace anymask::tile {

/// An element's address, some multiples of 8 rows and columns on. Within a slab, moving along a row flips the bits that
/// the swizzle has already flipped.
template <class Tile>
ANYMASK_DEVICE uint32_t moved(uint32_t address, int rows, int columns) {
  const int within = columns % Tile::kSlabColumns;
  return (address ^ Tile::plain_offset(0, within)) + Tile::plain_offset(rows, columns - within);
}

/// The order of a block's four 8 x 8 quarters in registers.
enum class Quarters { kDownFirst, kAcrossFirst };

/// This lane's address for ldmatrix or stmatrix, in the blocks of a tile from some corner on. Unless the corner
/// begins a slab, they must stay within its half of the slab.
template <class Tile, Quarters kOrder = Quarters::kDownFirst>
class LdmatrixAddress {
 public:
  ANYMASK_DEVICE LdmatrixAddress(const Tile& tile, int row, int column) {
    const int lane = ptx::lane(), first = lane & 8, second = lane / 16 * 8;
    constexpr bool kDown = kOrder == Quarters::kDownFirst;
    corner_ = ptx::shared_address(&tile) +
              Tile::offset(row + lane % 8 + (kDown ? first : second), column + (kDown ? second : first));
  }

  ANYMASK_DEVICE uint32_t at(int row, int column) const { return moved<Tile>(corner_, row, column); }

 private:
  uint32_t corner_;
};

/// Writes a warp's 16 rows of packed values into a tile.
template <int kColumns, class Tile>
ANYMASK_DEVICE void write_rows(Tile& tile, int first_row, int first_column, const uint32_t* pairs) {
#if __CUDA_ARCH__ >= 900
  const LdmatrixAddress<Tile> address(tile, first_row, first_column);
#pragma unroll
  for (int column = 0; column < kColumns; column += 16) ptx::stmatrix(address.at(0, column), pairs + column / 4);
#else
  const int lane = ptx::lane();
  const uint32_t corner = ptx::shared_address(&tile) +
                          Tile::offset(first_row + fragment_row(lane, 0), first_column + fragment_column(lane, 0));
#pragma unroll
  for (int n = 0; n < kColumns / 4; ++n) {
    ptx::at_shared<uint32_t>(moved<Tile>(corner, fragment_row(0, 2 * n), fragment_column(0, 2 * n))) = pairs[n];
  }
#endif
}

template <int kWords, class Tile>
ANYMASK_DEVICE void read_rows(uint32_t (&pairs)[kWords], const Tile& tile, int first_row) {
  const LdmatrixAddress<Tile> address(tile, first_row, 0);
#pragma unroll
  for (int column = 0; column < 4 * kWords; column += 16) ptx::ldmatrix(pairs + column / 4, address.at(0, column));
}

/// Scales a warp's 16 rows, each by its own factor, and rounds them into a tile.
template <int kColumns, class Tile>
ANYMASK_DEVICE void write_scaled_rows(Tile& tile, int row, int column, const float* values, const float (&factor)[2]) {
  Packed<kColumns> pairs;
#pragma unroll
  for (int n = 0; n < kColumns / 4; ++n) {
    pairs[n] = ptx::pack<typename Tile::Element>(values[2 * n] * factor[n % 2], values[2 * n + 1] * factor[n % 2]);
  }
  write_rows<kColumns>(tile, row, column, pairs);
}

}  // namespace anymask::tile
