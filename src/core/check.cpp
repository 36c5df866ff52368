#include "core/check.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "core/view.h"

namespace anymask {

std::string list_text(Sizes sizes) {
  std::string result = "[";
  for (const int64_t size : sizes) result += text(result.size() > 1 ? ", " : "", size);
  return result + "]";
}

std::string real_text(double value) {
  std::ostringstream out;
  out << value;
  return out.str();
}

Extent extent_of(const Tensor& tensor) {
  Extent extent{0, size_of(tensor.dtype)};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return {0, 0};
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * size_of(tensor.dtype);
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  return extent;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  const Extent of_a = extent_of(a), of_b = extent_of(b);
  const int64_t distance = bits_as<intptr_t>(b.data) - bits_as<intptr_t>(a.data);
  return std::max(of_a.begin, of_b.begin + distance) < std::min(of_a.end, of_b.end + distance);
}

const Argument& Argument::is_real() const {
  const DType dtype = tensor.dtype;
  require<TypeError>(dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kFloat32, name,
                     " has type ", dtype, "; convert it to bfloat16, float16 or float32");
  return *this;
}

const Argument& Argument::is_index() const {
  require<TypeError>(tensor.dtype == DType::kInt32 || tensor.dtype == DType::kInt64, name, " has type ", tensor.dtype,
                     "; convert it to int32 or int64");
  return *this;
}

const Argument& Argument::is_flag() const {
  require<TypeError>(tensor.dtype <= DType::kInt64, name, " has type ", tensor.dtype,
                     ", but must be boolean or integer; numbers to add to the scores are a bias");
  return *this;
}

const Argument& Argument::has_type(DType dtype) const {
  require<TypeError>(tensor.dtype == dtype, name, " has type ", tensor.dtype, ", but must have type ", dtype);
  return *this;
}

const Argument& Argument::has_rank(int rank, std::string_view axes) const {
  require(tensor.rank == rank, name, " has shape ", tensor.sizes(), ", but must be ", axes);
  return *this;
}

const Argument& Argument::has_shape(Sizes shape) const {
  const Sizes sizes = tensor.sizes();
  require(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()), name, " has shape ", sizes,
          ", but must have shape ", shape);
  return *this;
}

const Argument& Argument::is_on(Device device) const {
  require(tensor.device == device, name, " is on device ", tensor.device, "; move it to ", device);
  require(tensor.data != nullptr || tensor.elements() == 0, name, " has shape ", tensor.sizes(),
          " but no data; was its storage resized or freed?");
  return *this;
}

const Argument& Argument::is_writable() const {
  if (tensor.elements() == 0) return *this;
  std::array<std::pair<int64_t, int64_t>, Tensor::kMaxRank> axes{};
  for (int axis = 0; axis < tensor.rank; ++axis) axes[axis] = {std::abs(tensor.strides[axis]), tensor.shape[axis]};
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (size <= 1) continue;
    require(stride > reach, name, " has strides ", Sizes(tensor.strides.data(), tensor.rank),
            ", which overlap its elements; give a tensor that is not expanded");
    reach += stride * (size - 1);
  }
  return *this;
}

const Argument& Argument::has_values_in(int64_t low, int64_t high) const {
  if (!tensor.device.is_cpu() || tensor.data == nullptr) return *this;
  const Tensor padded = padded_to(4, "of rank 4 at most");
  const View view(padded);
  for (int64_t flat = 0, count = padded.elements(); flat < count; ++flat) {
    const Index4 at(flat, padded.shape[1], padded.shape[2], padded.shape[3]);
    const int64_t value = view.index(at.a, at.b, at.c, at.d);
    require(low <= value && value <= high, name, " holds ", value, ", but its values must be from ", low, " to ", high);
  }
  return *this;
}

const Argument& Argument::holds_offsets(int64_t length) const {
  has_values_in(0, length);
  if (!tensor.device.is_cpu() || tensor.data == nullptr) return *this;
  const Tensor padded = padded_to(2, "[batch, offsets]");
  const View view(padded);
  for (int64_t batch = 0; batch < padded.shape[0]; ++batch) {
    for (int64_t n = 1; n < padded.shape[1]; ++n) {
      require(view.index(batch, n - 1) <= view.index(batch, n), name, " falls from ", view.index(batch, n - 1), " to ",
              view.index(batch, n), "; offsets are running totals of the lengths");
    }
  }
  return *this;
}

Tensor Argument::padded_to(int rank, std::string_view axes) const {
  require(tensor.rank <= rank, name, " has shape ", tensor.sizes(), ", but must be ", axes);
  Tensor result = tensor;
  while (result.rank < rank) result = result.unsqueeze(0);
  return result;
}

Tensor Argument::broadcast_to(std::initializer_list<int64_t> shape, std::string_view axes) const {
  const Tensor result = padded_to(static_cast<int>(shape.size()), axes);
  const auto fits = [](int64_t wanted, int64_t size) { return size == wanted || size == 1; };
  require(std::equal(shape.begin(), shape.end(), result.shape.begin(), fits), name, " has shape ", tensor.sizes(),
          ", which does not broadcast to ", axes, " = ", Sizes(shape));
  return result;
}

}  // namespace anymask
