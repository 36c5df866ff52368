// Whole GEMMs from wgmma instructions.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/ptx/wgmma.cuh"
#include "gpu/tile/ldmatrix.cuh"
#include "gpu/tile/shared_tile.h"

namespace anymask::tile {

template <class Tile>
ANYMASK_DEVICE KMajor<Tile> k_major(const Tile& tile, int first_row = 0, int first_column = 0) {
  return KMajor<Tile>(ptx::shared_address(&tile), first_row, first_column);
}

template <class Tile>
ANYMASK_DEVICE MnMajor<Tile> mn_major(const Tile& tile, int first_column = 0, int first_row = 0) {
  return MnMajor<Tile>(ptx::shared_address(&tile) + Tile::plain_offset(first_row, 0), first_column);
}

/// Issues d = A B, or d += A B, as one wgmma group. A has 64 rows and `kDepth` columns, and is a shared operand or a
/// Packed array, which must stay unchanged until the GEMM is done. B has as many columns as d. Any `more` are
/// called to add wgmmas to the group.
template <int kDepth, int kCount, class A, class B, class... More>
ANYMASK_DEVICE void issue_gemm(float (&d)[kCount], const A& a, const B& b, bool accumulate, More... more) {
  using Element = typename B::Element;
  constexpr int kN = 2 * kCount < 128 ? 2 * kCount : 2 * kCount % 128 == 0 ? 128 : 64;
  ptx::wgmma_fence(d);
#pragma unroll
  for (int k = 0; k < kDepth / kMmaK<Element>; ++k) {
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
  (more(), ...);
  ptx::wgmma_commit();
}

}  // namespace anymask::tile
