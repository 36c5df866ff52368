// The vocabulary of validation. A message is built only when its check fails.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "anymask/error.h"
#include "anymask/tensor.h"

namespace anymask {

/// The longest sequence, chosen so that a position plus a length fits an int.
inline constexpr int64_t kMaxLength = 1'000'000'000;

using Sizes = std::span<const int64_t>;

std::string list_text(Sizes sizes);
std::string real_text(double value);

/// Joins strings, numbers, lists of sizes and anything with a `to_string`.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::string result;
  const auto write = [&result]<class Part>(const Part& part) {
    if constexpr (std::is_convertible_v<Part, std::string_view>) {
      result += part;
    } else if constexpr (std::is_floating_point_v<Part>) {
      result += real_text(part);
    } else if constexpr (std::is_convertible_v<Part, Sizes>) {
      result += list_text(part);
    } else {
      using std::to_string;
      result += to_string(part);
    }
  };
  (write(parts), ...);
  return result;
}

template <class Error = ValueError, class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) [[unlikely]] {
    throw Error(text(message...));
  }
}

/// The bytes from a tensor's lowest element to its highest, counted from `data`.
struct Extent {
  int64_t begin, end;
};

Extent extent_of(const Tensor& tensor);
/// Whether their extents meet, which they also do where their elements alternate.
bool may_overlap(const Tensor& a, const Tensor& b);

/// A tensor with the name that the caller knows it by.
struct Argument {
  std::string_view name;
  const Tensor& tensor;

  /// float16, bfloat16 or float32.
  const Argument& is_real() const;
  /// int32 or int64.
  const Argument& is_index() const;
  /// Boolean, or any integer type.
  const Argument& is_flag() const;
  const Argument& has_type(DType dtype) const;
  /// `axes` names them for the message, as in "[batch, length]".
  const Argument& has_rank(int rank, std::string_view axes) const;
  const Argument& has_shape(Sizes shape) const;
  const Argument& has_shape(std::initializer_list<int64_t> shape) const { return has_shape(Sizes(shape)); }
  const Argument& is_on(Device device) const;
  /// No two elements share their memory.
  const Argument& is_writable() const;
  /// Every index lies from `low` to `high`. Only CPU tensors are read: nothing waits for a GPU.
  const Argument& has_values_in(int64_t low, int64_t high) const;
  /// Along the last of its one or two axes, running totals that end at `length` or before. Likewise on the CPU only.
  const Argument& holds_offsets(int64_t length) const;

  /// The tensor with leading axes of size 1 added, up to `rank`.
  Tensor padded_to(int rank, std::string_view axes) const;
  /// The tensor, padded to the rank of `shape`, to which it must broadcast.
  Tensor broadcast_to(std::initializer_list<int64_t> shape, std::string_view axes) const;
};

}  // namespace anymask
