// A matrix in shared memory whose type says how it is laid out. Nothing here needs a GPU.
//
// It is stored as slabs, each as wide as the swizzle and as tall as the matrix. One TMA box fills one slab, or some
// of its rows.
//
//   columns:  0 .. 63    64 .. 127         (16-bit elements, 128-byte swizzle)
//           +---------+ +---------+
//     rows  | slab 0  | | slab 1  |
//           +---------+ +---------+
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portability.h"
#include "gpu/ptx/descriptor.h"

namespace anymask::tile {

using ptx::Descriptor;
using ptx::Swizzle;

template <class ElementType, int kRowCount, int kColumnCount, Swizzle kSwizzleMode = Swizzle::k128>
struct alignas(8 * ptx::width_of(kSwizzleMode)) SharedTile {
  using Element = ElementType;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr Swizzle kSwizzle = kSwizzleMode;
  static constexpr int kRowBytes = ptx::width_of(kSwizzle);  // within a slab
  static constexpr int kSlabColumns = kRowBytes / sizeof(Element);
  static constexpr int kSlabs = kColumns / kSlabColumns;
  static constexpr int kSlabBytes = kRows * kRowBytes;
  static_assert(kRows % 8 == 0 && kColumns % kSlabColumns == 0);

  std::byte bytes[kSlabs * kSlabBytes];

  /// Where an element would lie without the swizzle. Descriptors and TMA boxes start at such places.
  ANYMASK_HD static constexpr uint32_t plain_offset(uint32_t row, uint32_t column) {
    return column / kSlabColumns * kSlabBytes + row * kRowBytes + column % kSlabColumns * sizeof(Element);
  }

  /// Where an element lies.
  ANYMASK_HD static constexpr uint32_t offset(uint32_t row, uint32_t column) {
    return ptx::swizzled(plain_offset(row, column), kSwizzle);
  }
};

/// One instruction consumes this many elements of the axis that is summed over, K.
template <class Element>
inline constexpr int kMmaK = 32 / sizeof(Element);

/// A tile as an operand whose columns are K, such as Q and K in Q Kᵀ.
template <class Tile>
struct KMajor {
  using Element = typename Tile::Element;
  static constexpr bool kTransposed = false;
  Descriptor start;

  /// The stride offset leads to the next 8 rows. The leading offset, to the next slab, is read only without a swizzle.
  ANYMASK_HD constexpr explicit KMajor(uint32_t tile_address, int first_row = 0, int first_column = 0)
      : start(tile_address + Tile::plain_offset(first_row, first_column), Tile::kSlabBytes, 8 * Tile::kRowBytes,
              Tile::kSwizzle) {}

  /// The operand of step `k`, from M or N index `first` on.
  ANYMASK_HD constexpr Descriptor at(int k, int first = 0) const {
    return start.advanced(Tile::plain_offset(first, k * kMmaK<Element>));
  }
};

/// A tile as an operand whose rows are K, such as V in P V. wgmma transposes it as it reads.
template <class Tile>
struct MnMajor {
  using Element = typename Tile::Element;
  static constexpr bool kTransposed = true;
  Descriptor start;

  /// One offset leads to the next slab and the other to the next 8 rows. Without a swizzle they trade places.
  ANYMASK_HD constexpr explicit MnMajor(uint32_t tile_address, int first_column = 0)
      : start(tile_address + Tile::plain_offset(0, first_column), kPlain ? 8 * Tile::kRowBytes : Tile::kSlabBytes,
              kPlain ? Tile::kSlabBytes : 8 * Tile::kRowBytes, Tile::kSwizzle) {}

  ANYMASK_HD constexpr Descriptor at(int k, int first = 0) const {
    return start.advanced(Tile::plain_offset(k * kMmaK<Element>, first));
  }

 private:
  static constexpr bool kPlain = Tile::kSwizzle == Swizzle::kNone;
};

}  // namespace anymask::tile
