// Small float matrices in a thread's workspace, and their GEMM.
#pragma once

#include <cstdint>

#include "core/view.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace anymask::cpu::ANYMASK_ISA {

/// A GEMM's columns are worked through in panels of this many vectors.
inline constexpr int kPanelVectors = kVectorRegisters / 8;
inline constexpr int kPanel = kPanelVectors * kLanes;
static_assert(kPadding % kPanel == 0);

struct Matrix {
  float* data;
  int64_t row_stride, column_stride = 1;

  float* operator[](int64_t row) const { return data + row * row_stride; }
  float& at(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
  Matrix from_row(int64_t row) const { return {(*this)[row], row_stride, column_stride}; }
};

template <int kRows, int kColumns>
struct alignas(64) Buffer {
  /// One more cache line in each row keeps a column out of a single set of the cache.
  static constexpr int kSlack = 16;
  float data[kRows * (kColumns + kSlack)];

  Matrix with_columns(int columns) { return {data, round_up(columns, kPanel) + kSlack}; }
  Matrix whole() { return with_columns(kColumns); }
};

struct GemmShape {
  int rows, columns, depth;
};

enum class Into { kOverwrite, kAdd };

template <int kRows>
void gemm_block(Matrix c, Matrix a, Matrix b, int column, int depth, Into into) {
  Floats sums[kRows][kPanelVectors] = {};
  for (int k = 0; k < depth; ++k) {
    Floats right[kPanelVectors];
    for (int n = 0; n < kPanelVectors; ++n) right[n] = load(b[k] + column + n * kLanes);
    for (int row = 0; row < kRows; ++row) {
      for (int n = 0; n < kPanelVectors; ++n) sums[row][n] += a.at(row, k) * right[n];
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int n = 0; n < kPanelVectors; ++n) {
      float* to = c[row] + column + n * kLanes;
      store(to, into == Into::kAdd ? load(to) + sums[row][n] : sums[row][n]);
    }
  }
}

/// c = a b, or c += a b. Elements of `a` are read one by one, so it may have any strides. The rows of `b` and `c` are
/// contiguous, and are read and written up to a whole panel.
[[gnu::noinline, gnu::flatten]] inline void gemm(Matrix c, Matrix a, Matrix b, GemmShape shape, Into into) {
  for (int column = 0; column < shape.columns; column += kPanel) {
    int row = 0;
    const auto blocks_of = [&]<int kRows>() {
      for (; row + kRows <= shape.rows; row += kRows) {
        gemm_block<kRows>(c.from_row(row), a.from_row(row), b, column, shape.depth, into);
      }
    };
    blocks_of.template operator()<6>();
    blocks_of.template operator()<4>();
    blocks_of.template operator()<2>();
    blocks_of.template operator()<1>();
  }
}

inline void clear(Matrix matrix, int rows, int columns) {
  for (int row = 0; row < rows; ++row) std::memset(matrix[row], 0, round_up(columns, kPanel) * sizeof(float));
}

/// One head of a tensor [B, H, L, dim].
class Head {
 public:
  Head(const Tensor& tensor, int batch, int head)
      : view_(tensor), batch_(batch), head_(head), dim_(static_cast<int>(tensor.shape[3])) {}

  int dim() const { return dim_; }

  /// Token `origin + n` goes to row n, for the tokens in `rows`.
  void read(Matrix to, Range rows, int origin) const {
    switch (view_.dtype) {
      case DType::kBFloat16: return read_as<BFloat16>(to, rows, origin);
      case DType::kFloat16: return read_as<Float16>(to, rows, origin);
      default: return read_as<float>(to, rows, origin);
    }
  }

  void write(int token, Matrix from, int row, float factor) const {
    for (int d = 0; d < dim_; ++d) {
      view_.store(view_.offset(batch_, head_, token, d), factor == 0 ? 0 : from.at(row, d) * factor);
    }
  }

 private:
  template <class Element>
  void read_as(Matrix to, Range rows, int origin) const {
    const int64_t step = view_.strides[3];
    for (int token = rows.begin; token < rows.end; ++token) {
      const Element* from = view_.as<Element>() + view_.offset(batch_, head_, token);
      float* row = to[token - origin];
      if (step == 1 && to.column_stride == 1) {
        for (int d = 0; d < dim_; ++d) row[d] = static_cast<float>(from[d]);
      } else {
        for (int d = 0; d < dim_; ++d) row[d * to.column_stride] = static_cast<float>(from[d * step]);
      }
    }
  }

  View view_;
  int batch_, head_, dim_;
};

}  // namespace anymask::cpu::ANYMASK_ISA
