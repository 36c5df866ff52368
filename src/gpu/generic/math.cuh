// The one GEMM of the plain kernels, on each instruction: a warp adds to its 16 rows of the product of two 64 x 64
// slabs in shared memory. Whatever the instruction's own layout, the sums are kept in that of core/fragment_layout.h,
// so that the rest of a kernel is the same for all.
//
//   multiply<kTransposeA, kTransposeB>(sums, a, b)
//
// The axis that is summed over is an operand's columns, or its rows if it is transposed.
#pragma once

#include <mma.h>

#include "gpu/generic/variants.h"
#include "gpu/tile/warp_gemm.cuh"

namespace anymask::generic {

inline constexpr int kThreads = 128;

using Sums = tile::Accumulator<kMaskTile>;

ANYMASK_DEVICE int warp_row() { return ptx::thread_index() / 32 * kWarpRows; }

template <class Slab>
ANYMASK_DEVICE void write_pairs(Slab& to, const uint32_t* values) {
  constexpr bool kIsWide = sizeof(typename Slab::Element) == 4;
  const int lane = ptx::lane();
#pragma unroll
  for (int n = 0; n < 32; n += 2) {
    std::byte* place = to.bytes + Slab::offset(warp_row() + fragment_row(lane, n), fragment_column(lane, n));
    if constexpr (kIsWide) {
      *reinterpret_cast<uint2*>(place) = {values[n], values[n + 1]};
    } else {
      *reinterpret_cast<uint32_t*>(place) = values[n / 2];
    }
  }
}

template <class Element, Instruction kInstruction>
struct Math;

template <class Element>
struct Math<Element, Instruction::kMmaSync> {
  using Slab = tile::SharedTile<Element, kMaskTile, kMaskTile>;

  template <bool kTransposeA, bool kTransposeB>
  ANYMASK_DEVICE static void multiply(Sums& sums, const Slab& a, const Slab& b) {
    tile::warp_gemm<kMaskTile>(reinterpret_cast<Sums(&)[1]>(sums), tile::operand_a<kTransposeA>(a, warp_row()),
                               tile::operand_b<kTransposeB>(b));
  }
};

/// wmma is the only way to Volta's tensor cores. It hides its fragment layout, so products go through shared memory.
template <>
struct Math<Float16, Instruction::kWmma> {
  /// wmma knows no swizzle, so rows are padded instead, which spreads a column over the banks.
  struct alignas(32) Slab {
    using Element = Float16;
    static constexpr int kRowBytes = 2 * kMaskTile, kPitch = kRowBytes + 16, kSlabs = 1,
                         kSlabBytes = kMaskTile * kPitch;
    std::byte bytes[kSlabBytes];

    ANYMASK_DEVICE static uint32_t offset(uint32_t row, uint32_t column) { return row * kPitch + 2 * column; }
    ANYMASK_DEVICE const __half* at(int row, int column) const {
      return reinterpret_cast<const __half*>(bytes + offset(row, column));
    }
  };

  static constexpr int kBlock = 16, kStaticBytes = kThreads / 32 * kBlock * kBlock * sizeof(float);

  template <bool kTransposeA, bool kTransposeB>
  ANYMASK_DEVICE static void multiply(Sums& sums, const Slab& a, const Slab& b) {
    using namespace nvcuda::wmma;
    fragment<accumulator, kBlock, kBlock, kBlock, float> products[kMaskTile / kBlock];
#pragma unroll
    for (int n = 0; n < kMaskTile / kBlock; ++n) fill_fragment(products[n], 0.0F);
#pragma unroll 1
    for (int k = 0; k < kMaskTile; k += kBlock) {
      fragment<matrix_a, kBlock, kBlock, kBlock, __half, std::conditional_t<kTransposeA, col_major, row_major>> rows;
      load_matrix_sync(rows, kTransposeA ? a.at(k, warp_row()) : a.at(warp_row(), k), Slab::kPitch / 2);
#pragma unroll
      for (int n = 0; n < kMaskTile / kBlock; ++n) {
        fragment<matrix_b, kBlock, kBlock, kBlock, __half, std::conditional_t<kTransposeB, row_major, col_major>>
            columns;
        load_matrix_sync(columns, kTransposeB ? b.at(k, n * kBlock) : b.at(n * kBlock, k), Slab::kPitch / 2);
        mma_sync(products[n], rows, columns, products[n]);
      }
    }
    float* block = own_block();
#pragma unroll
    for (int first = 0; first < 32; first += 8) {
      __syncwarp();
      store_matrix_sync(block, products[first / 8], kBlock, mem_row_major);
      __syncwarp();
#pragma unroll
      for (int n = 0; n < 8; ++n)
        sums[first + n] += block[fragment_row(ptx::lane(), n) * kBlock + fragment_column(ptx::lane(), n)];
    }
  }

 private:
  ANYMASK_DEVICE static float* own_block() {
    __shared__ __align__(32) float blocks[kStaticBytes / sizeof(float)];
    return blocks + warp_row() * kBlock;
  }
};

using FloatSlab = tile::SharedTile<float, kMaskTile, kMaskTile>;

template <>
struct Math<float, Instruction::kTf32> {
  using Slab = FloatSlab;

  template <bool kTransposeA, bool kTransposeB>
  ANYMASK_DEVICE static void multiply(Sums& sums, const Slab& a, const Slab& b) {
    const int row = ptx::lane() / 4, own_k = ptx::lane() % 4;
    // The operands' elements for k and k + 4, at some multiples of 8 from these.
    const auto corner = [&](const Slab& slab, bool is_transposed, int index, int k) {
      return ptx::shared_address(&slab) + (is_transposed ? Slab::offset(k, index) : Slab::offset(index, k));
    };
    const uint32_t of_a[2] = {corner(a, kTransposeA, warp_row() + row, own_k),
                              corner(a, kTransposeA, warp_row() + row, own_k + 4)};
    const uint32_t of_b[2] = {corner(b, kTransposeB, row, own_k), corner(b, kTransposeB, row, own_k + 4)};
#pragma unroll 2
    for (int k = 0; k < kMaskTile; k += 8) {
      const auto load = [&](uint32_t first, bool is_transposed, int index) {
        return ptx::at_shared<float>(tile::moved<Slab>(first, is_transposed ? k : index, is_transposed ? index : k));
      };
      const float rows[4] = {load(of_a[0], kTransposeA, 0), load(of_a[0], kTransposeA, 8),
                             load(of_a[1], kTransposeA, 0), load(of_a[1], kTransposeA, 8)};
#pragma unroll
      for (int column = 0; column < kMaskTile; column += 8)
        ptx::mma_tf32(sums + column / 2, rows,
                      {load(of_b[0], kTransposeB, column), load(of_b[1], kTransposeB, column)});
    }
  }
};

/// Shared memory delivers two floats to each lane in a cycle, if lanes read in pairs, while an SM does four FMAs for
/// each. A thread's fragment of 2 x 16 would wait for its loads. So threads compute 4 x 8 instead, and then trade.
template <>
struct Math<float, Instruction::kFma> {
  using Slab = FloatSlab;

  template <bool kTransposeA, bool kTransposeB>
  ANYMASK_DEVICE static void multiply(Sums& sums, const Slab& a, const Slab& b) {
    // The threads of two neighbouring rows have all their four rows, and each has half of their columns.
    const int role = role_of(ptx::lane()), half = role / 4 % 2;
    const int row = warp_row() + role / 8 * 2, column = role % 4 * 2 + half * (kTransposeB ? 8 : 1);
    const uint32_t at_a = ptx::shared_address(&a), at_b = ptx::shared_address(&b);
    const uint32_t of_a[2] = {at_a + (kTransposeA ? Slab::offset(0, row) : Slab::offset(row, 0)),
                              at_a + Slab::offset(row + 1, 0)};
    const uint32_t of_b = at_b + (kTransposeB ? Slab::offset(0, column) : Slab::offset(column, 0));
    float products[4][8] = {};
#pragma unroll 2
    for (int first = 0; first < kMaskTile; first += 8) {
#pragma unroll
      for (int k = 0; k < 8; k += 4) {
        float rows[4][4], columns[8][4];
#pragma unroll
        for (int m = 0; m < 4; m += 2) {
          if constexpr (kTransposeA) {
            load_across(rows + m, of_a[0], first, 4 * m, k);
          } else {
            load_along(rows[m], tile::moved<Slab>(of_a[0], 4 * m, first), k);
            load_along(rows[m + 1], tile::moved<Slab>(of_a[1], 4 * m, first), k);
          }
        }
#pragma unroll
        for (int n = 0; n < 8; n += kTransposeB ? 2 : 1) {
          kTransposeB ? load_across(columns + n, of_b, first, 8 * n, k)
                      : load_along(columns[n], tile::moved<Slab>(of_b, 8 * n, first), k);
        }
#pragma unroll
        for (int n = 0; n < 4 * 32; ++n) products[n / 8 % 4][n % 8] += rows[n / 8 % 4][n / 32] * columns[n % 8][n / 32];
      }
    }
    trade<kTransposeB>(sums, products, half);
  }

 private:
  /// Lanes that read the same address must differ in just one of their two lowest bits. So bits 1 and 3 change places.
  ANYMASK_DEVICE static int role_of(int lane) { return (lane & 0b10101) | (lane & 2) << 2 | (lane & 8) >> 2; }

  /// Four steps of the sum, from `k` on, of one row or column.
  ANYMASK_DEVICE static void load_along(float (&to)[4], uint32_t address, int k) {
    const float4 four = ptx::at_shared<float4>(address ^ 4 * k);
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
  }

  /// The same of two neighbours in a transposed operand. The swizzle flips an address by its row. That comes first, so
  /// that a few flipped addresses serve the whole loop.
  ANYMASK_DEVICE static void load_across(float (*to)[4], uint32_t corner, int first, int column, int k) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float2 two = ptx::at_shared<float2>(tile::moved<Slab>(corner ^ 16 * (k + n), first + k + n, column));
      to[0][n] = two.x, to[1][n] = two.y;
    }
  }

  template <bool kTransposeB>
  ANYMASK_DEVICE static void trade(Sums& sums, const float (&products)[4][8], int half) {
    const int lane = ptx::lane(), same = role_of(lane), other = role_of(lane ^ 4);
    const bool is_odd = (lane & 4) != 0;
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const int down = n / 8, across = n % 8;
      const float even = products[2 * down][across], odd = products[2 * down + 1][across];
      const float from_same = __shfl_sync(ptx::kAllLanes, half == 0 ? even : odd, same);
      const float from_other = __shfl_sync(ptx::kAllLanes, half == 0 ? odd : even, other);
      const int first = 2 * down + (kTransposeB ? across / 2 * 8 + across % 2 : 4 * across);
      sums[first] += is_odd ? from_other : from_same;
      sums[first + (kTransposeB ? 4 : 1)] += is_odd ? from_same : from_other;
    }
  }
};

}  // namespace anymask::generic
