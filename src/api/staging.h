#pragma once

#include <utility>
#include <vector>

#include "anymask/attention.h"
#include "attention/backend.h"

namespace anymask::api {

/// GPU kernels move rows in 16-byte chunks. A tensor that does not allow that goes through a copy that does, with its
/// head dim padded with zeros to a whole chunk. So does an output that may overlap an input, on any device; and
/// bfloat16 on the generic back end, which computes it as float32. All others are used in place.
class Staging {
 public:
  Staging(Executor& executor, const Target& target, const AttentionOptions& options);

  static bool is_aligned(const Tensor& tensor);
  static bool is_widened(const Target& target, const Tensor& tensor) {
    return target.only_gathers() && tensor.dtype == DType::kBFloat16;
  }
  Tensor input(const Tensor& tensor);
  /// It must come after the inputs.
  Tensor output(const Tensor& tensor);
  /// Copies the outputs to where the caller wants them.
  void finish() const;

 private:
  bool fits(const Tensor& tensor) const { return is_aligned(tensor) && !is_widened(target_, tensor); }
  Tensor stand_in(const Tensor& tensor);

  Executor& executor_;
  const Target& target_;
  /// The caller's own, which outlive this.
  std::vector<const Tensor*> inputs_;
  std::vector<std::pair<Tensor, Tensor>> outputs_;
};

}  // namespace anymask::api
