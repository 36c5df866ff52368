#include "anymask/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "core/check.h"

namespace anymask {

Tensor::Tensor(const void* data, DType dtype, Device device, std::span<const int64_t> shape,
               std::span<const int64_t> strides)
    : data(const_cast<void*>(data)), dtype(dtype), device(device), rank(static_cast<int>(shape.size())) {
  require(rank <= kMaxRank, "shape ", shape, " has more than ", kMaxRank, " axes");
  require(strides.empty() || strides.size() == shape.size(), "strides ", strides, " do not match shape ", shape);
  int64_t contiguous = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    require(shape[axis] >= 0, "shape ", shape, " has a negative size");
    this->shape[axis] = shape[axis];
    this->strides[axis] = strides.empty() ? contiguous : strides[axis];
    contiguous *= shape[axis];
  }
}

int64_t Tensor::elements() const {
  return std::accumulate(shape.begin(), shape.begin() + rank, int64_t{1}, std::multiplies<>());
}

Tensor Tensor::unsqueeze(int axis) const {
  require(rank < kMaxRank && 0 <= axis && axis <= rank, "axis ", axis, " cannot be added to ", *this);
  Tensor result = *this;
  std::shift_right(result.shape.begin() + axis, result.shape.end(), 1);
  std::shift_right(result.strides.begin() + axis, result.strides.end(), 1);
  result.shape[axis] = 1;
  result.strides[axis] = 0;
  ++result.rank;
  return result;
}

Tensor Tensor::transpose(int first, int second) const {
  require(std::min(first, second) >= 0 && std::max(first, second) < rank, "axes ", first, " and ", second,
          " are not both axes of ", *this);
  Tensor result = *this;
  std::swap(result.shape[first], result.shape[second]);
  std::swap(result.strides[first], result.strides[second]);
  return result;
}

std::string to_string(DType dtype) {
  constexpr std::array kNames = {"bool",    "uint8",    "int8",    "int16",   "int32",        "int64",
                                 "float16", "bfloat16", "float32", "float64", "float8_e4m3fn"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string to_string(Device device) { return device.is_cpu() ? "cpu" : text("cuda:", device.index); }

std::string to_string(const Tensor& tensor) { return text(tensor.dtype, tensor.sizes()); }

}  // namespace anymask
