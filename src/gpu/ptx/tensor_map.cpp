#include "gpu/ptx/tensor_map.h"

#include <cudaTypedefs.h>

#include <stdexcept>

#include "core/check.h"
#include "core/gpu.h"

namespace anymask::ptx {
namespace {

CUtensorMapSwizzle native(Swizzle swizzle) {
  switch (swizzle) {
    case Swizzle::k32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case Swizzle::k64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case Swizzle::k128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

/// Plain copies care only for the size of an element.
CUtensorMapDataType native(DType dtype) {
  switch (size_of(dtype)) {
    case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }
}

}  // namespace

CUtensorMap encode_tensor_map(const Tensor& tensor, std::span<const int> box, Swizzle swizzle) {
  static const auto encode =
      reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(gpu::driver_function("cuTensorMapEncodeTiled"));
  const int rank = tensor.rank;
  require(std::ssize(box) == rank, "a box of rank ", box.size(), " does not fit ", tensor);
  std::array<cuuint64_t, Tensor::kMaxRank> sizes{}, stride_bytes{};
  std::array<cuuint32_t, Tensor::kMaxRank> sides{}, steps{};
  for (int n = 0; n < rank; ++n) {  // the hardware counts axes from the contiguous one
    const int axis = rank - 1 - n;
    sizes[n] = tensor.shape[axis];
    stride_bytes[n] = tensor.shape[axis] == 1 ? 16 : tensor.strides[axis] * size_of(tensor.dtype);
    sides[n] = box[axis];
    steps[n] = 1;
  }
  CUtensorMap map;
  const CUresult status = encode(&map, native(tensor.dtype), rank, tensor.data, sizes.data(), &stride_bytes[1],
                                 sides.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, native(swizzle),
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<std::runtime_error>(status == CUDA_SUCCESS, "the driver refused a tensor map for ", tensor, " with strides ",
                              Sizes(tensor.strides.data(), rank), " (error ", static_cast<int>(status), ")");
  return map;
}

}  // namespace anymask::ptx
