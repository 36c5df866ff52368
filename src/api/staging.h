#pragma once

#include <utility>
#include <vector>

#include "anymask/tensor.h"
#include "core/executor.h"

namespace anymask::api {

/// GPU kernels move rows in 16-byte chunks. A tensor that does not allow that goes through a copy that does, with its
/// head dim padded with zeros to a whole chunk. So does an output that may overlap an input, on any device. All others
/// are used in place.
class Staging {
 public:
  /// `also_read` is an input that needs no staging.
  explicit Staging(Executor& executor, const OptionalTensor& also_read);

  static bool fits(const Tensor& tensor);
  Tensor input(const Tensor& tensor);
  /// It must come after the inputs.
  Tensor output(const Tensor& tensor);
  /// Copies the outputs to where the caller wants them.
  void finish() const;

 private:
  Tensor stand_in(const Tensor& tensor);

  Executor& executor_;
  /// The caller's own, which outlive this.
  std::vector<const Tensor*> inputs_;
  std::vector<std::pair<Tensor, Tensor>> outputs_;
};

}  // namespace anymask::api
