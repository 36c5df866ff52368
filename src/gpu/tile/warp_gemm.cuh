// GEMMs from ldmatrix and mma.sync. Unlike wgmma's they are a single warp's, and are done on return.
#pragma once

#include <cstdint>

#include "gpu/ptx/mma.cuh"
#include "gpu/tile/ldmatrix.cuh"

namespace anymask::tile {

enum class Operand { kA, kB };

/// An operand in a shared tile. If it is not `kTransposed`, the tile's columns are the axis that is summed over, K.
template <class Tile, Operand kSide, bool kTransposed>
class WarpOperand {
 public:
  using Element = typename Tile::Element;

  /// It starts at `first` along the other axis, and at `first_k` along K.
  ANYMASK_DEVICE WarpOperand(const Tile& tile, int first, int first_k = 0)
      : address_(tile, kTransposed ? first_k : first, kTransposed ? first : first_k) {}

  ANYMASK_DEVICE void load(uint32_t (&block)[4], int index, int k) const {
    ptx::ldmatrix<kTransposed>(block, kTransposed ? address_.at(k, index) : address_.at(index, k));
  }

 private:
  LdmatrixAddress<Tile, (kSide == Operand::kA) != kTransposed ? Quarters::kDownFirst : Quarters::kAcrossFirst> address_;
};

template <bool kTransposed = false, class Tile>
ANYMASK_DEVICE auto operand_a(const Tile& tile, int first, int first_k = 0) {
  return WarpOperand<Tile, Operand::kA, kTransposed>(tile, first, first_k);
}

template <bool kTransposed = false, class Tile>
ANYMASK_DEVICE auto operand_b(const Tile& tile, int first = 0, int first_k = 0) {
  return WarpOperand<Tile, Operand::kB, kTransposed>(tile, first, first_k);
}

/// d += A B, for `kMTiles` sets of 16 rows that lie `kApart` and share each load of B. A is a WarpOperand, or a Packed
/// array for each set.
template <int kDepth, int kApart = kWarpgroupRows, int kMTiles, int kCount, class A, class B>
ANYMASK_DEVICE void warp_gemm(float (&d)[kMTiles][kCount], const A& a, const B& b) {
#pragma unroll
  for (int k = 0; k < kDepth; k += kMmaK<typename B::Element>) {
    uint32_t rows[kMTiles][4];
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      if constexpr (std::is_array_v<A>) {
#pragma unroll
        for (int n = 0; n < 4; ++n) rows[m][n] = a[m][k / 4 + n];
      } else {
        a.load(rows[m], m * kApart, k);
      }
    }
#pragma unroll
    for (int column = 0; column < 2 * kCount; column += 16) {
      uint32_t columns[4];
      b.load(columns, column, k);
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) {
        ptx::mma<typename B::Element>(d[m] + column / 2, rows[m], columns);
        ptx::mma<typename B::Element>(d[m] + column / 2 + 4, rows[m], columns + 2);
      }
    }
  }
}

}  // namespace anymask::tile
