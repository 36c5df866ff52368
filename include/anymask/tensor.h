#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>

namespace anymask {

enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,  ///< With no infinities, as PyTorch's float8_e4m3fn.
};

/// Bytes per element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
    case DType::kInt8:
    case DType::kFloat8E4M3: return 1;
    case DType::kInt16:
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    case DType::kInt32:
    case DType::kFloat32: return 4;
    default: return 8;
  }
}

/// The CPU, or one CUDA device.
struct Device {
  int index = -1;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {index}; }
  constexpr bool is_cpu() const { return index < 0; }
  friend bool operator==(Device, Device) = default;
};

/// A view of memory that the caller owns. Strides count elements.
struct Tensor {
  static constexpr int kMaxRank = 5;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  Tensor() = default;
  /// Without strides, the tensor is contiguous and row-major.
  Tensor(const void* data, DType dtype, Device device, std::span<const int64_t> shape,
         std::span<const int64_t> strides = {});
  Tensor(const void* data, DType dtype, Device device, std::initializer_list<int64_t> shape,
         std::initializer_list<int64_t> strides = {})
      : Tensor(data, dtype, device, std::span(shape), std::span(strides)) {}

  std::span<const int64_t> sizes() const { return {shape.data(), static_cast<size_t>(rank)}; }
  int64_t elements() const;
  /// The same memory with an axis of size 1 put before `axis`.
  Tensor unsqueeze(int axis) const;
  /// The same memory with two axes swapped.
  Tensor transpose(int first, int second) const;
};

using OptionalTensor = std::optional<Tensor>;

std::string to_string(DType dtype);
std::string to_string(Device device);
/// The type and shape, as in "int32[2, 512]".
std::string to_string(const Tensor& tensor);

}  // namespace anymask
