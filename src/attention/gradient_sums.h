// Where the gather kernels add up dK and dV, and the KV-major one dQ too: a row of sums for each token and head, which
// many work tiles add to.
//
// Float addition depends on its order. So a deterministic pass on a GPU runs twice: first to find the largest term of
// each key's sums, and then to add the terms as 64-bit integers, in units of 2^-30 of that.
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
  /// The bits of a float, for each key.
  uint32_t* largest;
  /// The columns of a row, and that at which dV begins. That is 0 if only dK + dV is wanted.
  int width, value_column;
  int heads, length;
  /// CPU threads that share a KV head each have a copy of their own, this many rows apart.
  int copies;
  int64_t rows;

  ANYMASK_HD int64_t row(int batch, int head, int token) const {
    return (int64_t{batch} * heads + head) * length + token;
  }

  ANYMASK_HD int place(int column) const {
    const int lane = column % 8 / 2, n = column % 16 / 8 * 2 + column % 2;
    return order == Order::kByColumns ? column
                                      : column / 16 * 16 + (order == Order::kByFours ? 4 * lane + n : 4 * n + lane);
  }

  /// The power of two that turns a key's terms into integers below 2^30.
  ANYMASK_HD float integer_scale(int64_t key_row) const {
    const auto exponent = static_cast<int>(largest[key_row] >> 23) - 126;  // its terms are below 2^exponent
    return bits_as<float>((min(30 - exponent, 126) + 127) << 23);
  }

  ANYMASK_HD float total(int64_t key_row, int column) const {
    const int64_t at = key_row * width + place(column);
    if (mode == Mode::kFloats) {
      float sum = 0;
      for (int copy = 0; copy < copies; ++copy) sum += static_cast<const float*>(data)[at + copy * rows * width];
      return sum;
    }
    const auto term = bits_as<float>(largest[key_row]);
    return term < kInfinity ? static_cast<float>(static_cast<const int64_t*>(data)[at]) / integer_scale(key_row) : term;
  }
};

}  // namespace anymask::gather
