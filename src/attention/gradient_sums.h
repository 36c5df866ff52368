// Where the gather kernels add up dK and dV, and the KV-major one dQ too: a row of sums for each token and head, which
// many work tiles add to.
//
// Float addition depends on its order. So a deterministic pass on a GPU runs twice: first to find the largest term of
// each key's dK and of its dV, and then to add the terms as 64-bit integers, in units of 2^-30 of that.
#pragma once

#include "core/portability.h"

namespace anymask::gather {

struct GradientSums {
  enum class Mode { kFloats, kLargest, kIntegers };

  /// Within each 16 columns, sums lie so that what a warp adds at once is contiguous. With kByFours, a thread's four
  /// accumulators of a row are neighbours; with kByLanes, the four threads of a row are.
  enum class Order { kByColumns, kByFours, kByLanes };

  Mode mode;
  Order order;
  void* data;
  /// The bits of two floats for each key. dK may be far larger than dV, or overflow, so they do not share one.
  uint32_t* largest;
  /// The columns of a row, and that at which dV begins. That is 0 if only dK + dV is wanted.
  int width, value_column;
  int heads, length;
  /// CPU threads that share a KV head each have a copy of their own, this many rows apart.
  int copies;
  int64_t rows;
  /// The token that has a head's first row.
  int first_token = 0;

  ANYMASK_HD int64_t row(int batch, int head, int token) const {
    return (int64_t{batch} * heads + head) * length + token - first_token;
  }

  static constexpr int kRun = 16;

  /// Where a column lies among its 16.
  ANYMASK_HD static constexpr int place(Order order, int column) {
    const int lane = column % 8 / 2, n = column / 8 * 2 + column % 2;
    return order == Order::kByColumns ? column : order == Order::kByFours ? 4 * lane + n : 4 * n + lane;
  }

  ANYMASK_HD uint32_t& largest_of(int64_t key_row, int column) const {
    return largest[2 * key_row + (column >= value_column ? 1 : 0)];
  }

  /// The power of two that turns a key's terms into integers below 2^30.
  ANYMASK_HD float integer_scale(int64_t key_row, int column) const {
    const auto exponent = static_cast<int>(largest_of(key_row, column) >> 23) - 126;  // its terms are below 2^exponent
    return bits_as<float>((min(30 - exponent, 126) + 127) << 23);
  }

  /// Those of 16 columns from `column` on.
  ANYMASK_HD void read_totals(float (&totals)[kRun], int64_t key_row, int column) const {
    struct alignas(16) Run {
      float at[kRun];
    } run;
    const int64_t at = key_row * width + column;
    if (mode == Mode::kFloats) {
      const auto* first = static_cast<const float*>(data) + at;
      run = *reinterpret_cast<const Run*>(first);
      for (int copy = 1; copy < copies; ++copy) {
        ANYMASK_UNROLL
        for (int n = 0; n < kRun; ++n) run.at[n] += first[copy * rows * width + n];
      }
    } else {
      const auto term = bits_as<float>(largest_of(key_row, column));
      const auto* integers = static_cast<const int64_t*>(data) + at;
      ANYMASK_UNROLL
      for (int n = 0; n < kRun; ++n)
        run.at[n] = term < kInfinity ? static_cast<float>(integers[n]) / integer_scale(key_row, column) : term;
    }
    ANYMASK_UNROLL
    for (int n = 0; n < kRun; ++n) {
      totals[n] = order == Order::kByColumns ? run.at[n]
                  : order == Order::kByFours ? run.at[place(Order::kByFours, n)]
                                             : run.at[place(Order::kByLanes, n)];
    }
  }
};

}  // namespace anymask::gather
