#include "api/staging.h"

#include <algorithm>

#include "core/check.h"
#include "core/copy.h"
#include "core/portability.h"

namespace anymask::api {
namespace {
constexpr int kChunkBytes = 16, kMostInputs = 7;
}

Staging::Staging(Executor& executor, const Target& target, const AttentionOptions& options)
    : executor_(executor), target_(target) {
  inputs_.reserve(kMostInputs);
  for (const OptionalTensor* bias : {&options.bias, &options.relative_bias}) {
    if (*bias) inputs_.push_back(&**bias);
  }
}

bool Staging::is_aligned(const Tensor& tensor) {
  if (tensor.device.is_cpu() || tensor.elements() == 0) return true;
  const int chunk = kChunkBytes / size_of(tensor.dtype);
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t stride = tensor.strides[axis], least = axis == 2 ? 1 : 0;
    if (tensor.shape[axis] > 1 && (stride < least || stride % chunk != 0)) return false;
  }
  return bits_as<uintptr_t>(tensor.data) % kChunkBytes == 0 && tensor.strides[3] == 1 && tensor.shape[3] % chunk == 0;
}

Tensor Staging::stand_in(const Tensor& tensor) {
  const auto& shape = tensor.shape;
  const int64_t dim = tensor.device.is_cpu() ? shape[3] : round_up(shape[3], kChunkBytes / size_of(tensor.dtype));
  return executor_.scratch_tensor(is_widened(target_, tensor) ? DType::kFloat32 : tensor.dtype,
                                  {shape[0], shape[1], shape[2], dim});
}

Tensor Staging::input(const Tensor& tensor) {
  if (fits(tensor)) return *inputs_.emplace_back(&tensor);
  const Tensor staged = stand_in(tensor);
  copy(executor_, staged, tensor);
  return staged;
}

Tensor Staging::output(const Tensor& tensor) {
  const bool is_apart = std::ranges::none_of(inputs_, [&](const Tensor* input) { return may_overlap(*input, tensor); });
  return is_apart && fits(tensor) ? tensor : outputs_.emplace_back(tensor, stand_in(tensor)).second;
}

void Staging::finish() const {
  for (const auto& [wanted, staged] : outputs_) copy(executor_, wanted, staged);
}

}  // namespace anymask::api
