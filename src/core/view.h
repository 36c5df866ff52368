#pragma once

#include <cstdint>

#include "anymask/tensor.h"
#include "core/elements.h"
#include "core/portability.h"

namespace anymask {

/// A checked tensor of up to four axes, as kernels read it. Axes of size 1 broadcast. The default view is absent.
struct View {
  void* data = nullptr;
  int64_t strides[4] = {};
  DType dtype = DType::kFloat32;

  View() = default;
  explicit View(const Tensor& tensor) : data(tensor.data), dtype(tensor.dtype) {
    for (int axis = 0; axis < tensor.rank; ++axis) strides[axis] = tensor.shape[axis] == 1 ? 0 : tensor.strides[axis];
  }
  explicit View(const OptionalTensor& tensor) : View(tensor ? View(*tensor) : View()) {}

  bool operator==(const View&) const = default;
  ANYMASK_HD explicit operator bool() const { return data != nullptr; }

  ANYMASK_HD int64_t offset(int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) const {
    return a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }

  template <class T>
  ANYMASK_HD T* as() const {
    return static_cast<T*>(data);
  }

  /// An element of an int32 or int64 tensor.
  ANYMASK_HD int64_t index(int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) const {
    const int64_t at = offset(a, b, c, d);
    return dtype == DType::kInt32 ? as<int32_t>()[at] : as<int64_t>()[at];
  }

  /// The same of a vector that may be absent. It has no branch, so that several such loads overlap.
  ANYMASK_HD int64_t index_or(int a, int64_t otherwise) const {
    const bool is_wide = dtype == DType::kInt64;
    const int32_t* at = as<int32_t>() + (offset(a) << (is_wide ? 1 : 0));
    const int32_t low = data != nullptr ? at[0] : 0, high = data != nullptr && is_wide ? at[1] : low >> 31;
    return data != nullptr ? int64_t{high} << 32 | static_cast<uint32_t>(low) : otherwise;
  }

  /// Whether an element of a boolean or integer tensor is set.
  ANYMASK_HD bool flag(int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) const {
    if (dtype == DType::kInt32 || dtype == DType::kInt64) return index(a, b, c, d) != 0;
    const int64_t at = offset(a, b, c, d);
    return (dtype == DType::kInt16 ? as<int16_t>()[at] : as<uint8_t>()[at]) != 0;
  }

  /// An element of a float16, bfloat16 or float32 tensor.
  ANYMASK_HD float real(int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) const {
    const int64_t at = offset(a, b, c, d);
    if (dtype == DType::kFloat32) return as<float>()[at];
    const uint16_t bits = as<uint16_t>()[at];
    return dtype == DType::kBFloat16 ? static_cast<float>(BFloat16{bits}) : static_cast<float>(Float16{bits});
  }

  ANYMASK_HD void store(int64_t at, float value) const {
    if (dtype == DType::kFloat32) {
      as<float>()[at] = value;
    } else {
      as<uint16_t>()[at] = nearest_bits(value, dtype);
    }
  }
};

/// Splits a row-major index over four axes, of which the first is unbounded.
struct Index4 {
  int64_t a, b, c, d;

  ANYMASK_HD Index4(int64_t flat, int64_t size_b, int64_t size_c, int64_t size_d = 1) {
    d = take(flat, size_d), c = take(flat, size_c), b = take(flat, size_b), a = flat;
  }

 private:
  ANYMASK_HD static int64_t take(int64_t& flat, int64_t size) {
    const int64_t rest = flat / size, remainder = flat - rest * size;
    flat = rest;
    return remainder;
  }
};

}  // namespace anymask
