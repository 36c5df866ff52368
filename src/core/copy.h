#pragma once

#include "anymask/tensor.h"
#include "core/executor.h"

namespace anymask {

/// Copies between floating tensors of rank 4 and any strides. Where `to` has the longer last axis, the rest is 0. An
/// FP8 tensor is copied only to another.
void copy(const Executor& executor, const Tensor& to, const Tensor& from);

/// Sets every element of a floating tensor of rank 4.
void fill(const Executor& executor, const Tensor& to, float value);

}  // namespace anymask
