// Matrix products from ldmatrix and mma.sync. Unlike wgmma's they are a single warp's, and are done on return.
#pragma once

#include <cstdint>

#include "gpu/ptx/mma.cuh"
#include "gpu/tile/ldmatrix.cuh"

namespace anymask::tile {

enum class Operand { kLeft, kRight };

/// An operand in a shared tile. If it is not `kTransposed`, the tile's columns are the axis that is summed over, K.
template <class Tile, Operand kSide, bool kTransposed>
class WarpOperand {
 public:
  using Element = typename Tile::Element;

  /// It starts at `first` along the other axis, and at `first_k` along K.
  ANYMASK_DEVICE WarpOperand(const Tile& tile, int first, int first_k = 0)
      : blocks_(tile, kTransposed ? first_k : first, kTransposed ? first : first_k) {}

  ANYMASK_DEVICE void load(uint32_t (&block)[4], int index, int k) const {
    ptx::load_matrices<kTransposed>(block, kTransposed ? blocks_.at(k, index) : blocks_.at(index, k));
  }

 private:
  Blocks<Tile, (kSide == Operand::kLeft) != kTransposed ? Quarters::kDownFirst : Quarters::kAcrossFirst> blocks_;
};

template <bool kTransposed = false, class Tile>
ANYMASK_DEVICE auto left(const Tile& tile, int first, int first_k = 0) {
  return WarpOperand<Tile, Operand::kLeft, kTransposed>(tile, first, first_k);
}

template <bool kTransposed = false, class Tile>
ANYMASK_DEVICE auto right(const Tile& tile, int first = 0, int first_k = 0) {
  return WarpOperand<Tile, Operand::kRight, kTransposed>(tile, first, first_k);
}

/// d += A B, for `kBands` bands of 16 rows that lie a cell apart and share each load of B. A is a WarpOperand, or a
/// Packed array for each band.
template <int kDepth, int kBands, int kCount, class A, class B>
ANYMASK_DEVICE void add_product(float (&d)[kBands][kCount], const A& a, const B& b) {
#pragma unroll
  for (int k = 0; k < kDepth; k += kProductDepth<typename B::Element>) {
    uint32_t rows[kBands][4];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      if constexpr (std::is_array_v<A>) {
#pragma unroll
        for (int n = 0; n < 4; ++n) rows[band][n] = a[band][k / 4 + n];
      } else {
        a.load(rows[band], band * planning::kCell, k);
      }
    }
#pragma unroll
    for (int column = 0; column < 2 * kCount; column += 16) {
      uint32_t columns[4];
      b.load(columns, column, k);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        ptx::mma<typename B::Element>(d[band] + column / 2, rows[band], columns);
        ptx::mma<typename B::Element>(d[band] + column / 2 + 4, rows[band], columns + 2);
      }
    }
  }
}

}  // namespace anymask::tile
