#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>

#include "anymask/tensor.h"
#include "gpu/ptx/descriptor.h"

namespace anymask::ptx {

/// Tells TMA of a tensor in global memory and of the box that one copy moves. Kernels take it as a __grid_constant__.
template <int kRank>
struct TensorMap {
  static_assert(2 <= kRank && kRank <= 5);
  CUtensorMap native;
};

CUtensorMap encode_tensor_map(const Tensor& tensor, std::span<const int> box, Swizzle swizzle);

/// Axes are in the tensor's own order, the contiguous one last. Its address and other strides must be multiples of 16
/// bytes. A box's sides are at most 256, and if it is swizzled, its rows are at most as wide as the swizzle.
template <int kRank>
TensorMap<kRank> make_tensor_map(const Tensor& tensor, const std::array<int, kRank>& box, Swizzle swizzle) {
  return {encode_tensor_map(tensor, box, swizzle)};
}

}  // namespace anymask::ptx
