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

/// A slab with no swizzle, in which every address is one register plus a constant. Its rows are padded instead, which
/// spreads a column over the banks. It loads in runs of 128 bytes, as a SharedTile does.
template <class ElementType>
struct alignas(32) PaddedSlab {
  using Element = ElementType;
  static constexpr int kRowBytes = 128, kSlabBytes = kRowBytes, kSlabs = kMaskTile * sizeof(Element) / kRowBytes;
  static constexpr int kPitch = kSlabs * kRowBytes + 16;
  std::byte bytes[kMaskTile * kPitch];

  ANYMASK_DEVICE static uint32_t offset(uint32_t row, uint32_t column) {
    return row * kPitch + column * sizeof(Element);
  }

  template <class T>
  ANYMASK_DEVICE const T* at(int row, int column) const {
    return reinterpret_cast<const T*>(bytes + offset(row, column));
  }
};

/// Where a warp puts a block of its products, to read them back as fragments.
struct alignas(32) Exchange {
  static constexpr int kColumns = 32, kPitch = kColumns + 4;
  float at[kWarpRows][kPitch];

  ANYMASK_DEVICE static Exchange& of_warp() {
    __shared__ Exchange all[kThreads / 32];
    return all[ptx::thread_index() / 32];
  }
};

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

/// wmma is the only way to Volta's tensor cores. It knows no swizzle, and hides its fragment layout.
template <>
struct Math<Float16, Instruction::kWmma> {
  using Slab = PaddedSlab<Float16>;
  static constexpr int kBlock = 16, kPitch = Slab::kPitch / sizeof(Float16);

  template <bool kTransposeA, bool kTransposeB>
  ANYMASK_DEVICE static void multiply(Sums& sums, const Slab& a, const Slab& b) {
    using namespace nvcuda::wmma;
    fragment<accumulator, kBlock, kBlock, kBlock, float> products[kMaskTile / kBlock];
#pragma unroll
    for (int n = 0; n < kMaskTile / kBlock; ++n) fill_fragment(products[n], 0.0F);
#pragma unroll 1
    for (int k = 0; k < kMaskTile; k += kBlock) {
      fragment<matrix_a, kBlock, kBlock, kBlock, __half, std::conditional_t<kTransposeA, col_major, row_major>> rows;
      load_matrix_sync(rows, kTransposeA ? a.at<__half>(k, warp_row()) : a.at<__half>(warp_row(), k), kPitch);
#pragma unroll
      for (int n = 0; n < kMaskTile / kBlock; ++n) {
        fragment<matrix_b, kBlock, kBlock, kBlock, __half, std::conditional_t<kTransposeB, row_major, col_major>>
            columns;
        load_matrix_sync(columns, kTransposeB ? b.at<__half>(k, n * kBlock) : b.at<__half>(n * kBlock, k), kPitch);
        mma_sync(products[n], rows, columns, products[n]);
      }
    }
    auto& block = Exchange::of_warp().at;
#pragma unroll
    for (int first = 0; first < 32; first += 8) {
      __syncwarp();
      store_matrix_sync(block[0], products[first / 8], Exchange::kPitch, mem_row_major);
      __syncwarp();
#pragma unroll
      for (int n = 0; n < 8; ++n)
        sums[first + n] += block[fragment_row(ptx::lane(), n)][fragment_column(ptx::lane(), n)];
    }
  }
};

template <>
struct Math<float, Instruction::kTf32> {
  using Slab = tile::SharedTile<float, kMaskTile, kMaskTile>;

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
/// each. A thread's fragment of 2 x 16 would wait for its loads. So threads compute 4 x 8 instead, and then exchange.
///
/// A thread has four neighbouring rows. Its columns are those that it can load 16 bytes at a time with no bank
/// conflict: two runs of four if B is transposed, and otherwise every eighth.
template <>
struct Math<float, Instruction::kFma> {
  using Slab = PaddedSlab<float>;

  template <bool kTransposeA, bool kTransposeB>
  ANYMASK_DEVICE static void multiply(Sums& sums, const Slab& a, const Slab& b) {
    // Two lanes are a pair if they differ in just one of their two lowest bits. So rows get one, and columns the other.
    const int lane = ptx::lane(), row = (lane & 2) * 2 + (lane & 16) / 2, column = (lane & 1) + (lane & 12) / 2;
    float products[4][8] = {};
#pragma unroll 4
    for (int k = 0; k < kMaskTile; k += 4) {
      float rows[4][4], columns[8][4];
      load<kTransposeA>(rows, a, warp_row() + row, 1, k);
      load<kTransposeB>(columns, b, kTransposeB ? 4 * column : column, 8, k);
      load<kTransposeB>(columns + 4, b, (kTransposeB ? 4 * column : column) + Exchange::kColumns, 8, k);
#pragma unroll
      for (int n = 0; n < 4 * 32; ++n) products[n / 8 % 4][n % 8] += rows[n / 8 % 4][n / 32] * columns[n % 8][n / 32];
    }
    exchange<kTransposeB>(sums, products, row, column);
  }

 private:
  /// Four steps of the sum, from `k` on, of four rows or columns. They are `apart`, or neighbours if transposed.
  template <bool kTransposed>
  ANYMASK_DEVICE static void load(float (*to)[4], const Slab& from, int first, int apart, int k) {
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const float4 four = *(kTransposed ? from.at<float4>(k + m, first) : from.at<float4>(first + m * apart, k));
      const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int n = 0; n < 4; ++n) (kTransposed ? to[n][m] : to[m][n]) = values[n];
    }
  }

  template <bool kTransposeB>
  ANYMASK_DEVICE static void exchange(Sums& sums, const float (&products)[4][8], int row, int column) {
    auto& block = Exchange::of_warp().at;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      __syncwarp();
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const float* four = products[m] + 4 * half;
        *reinterpret_cast<float4*>(&block[row + m][4 * column]) = {four[0], four[1], four[2], four[3]};
      }
      __syncwarp();
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        const int own = fragment_column(ptx::lane(), n), place = kTransposeB ? own : own % 8 * 4 + n / 4;
        sums[16 * half + n] += block[fragment_row(ptx::lane(), n)][place];
      }
    }
  }
};

}  // namespace anymask::generic
