// Every check of attention's arguments, for all back ends and both languages.
#pragma once

#include "anymask/attention.h"
#include "backends/problem.h"
#include "core/executor.h"
#include "plan/recipe.h"

namespace anymask::api {

/// Checks what a plan depends on: the first three axes, and the device.
planning::Shape check_queries_and_keys(const Tensor& q, const Tensor& k);
planning::Shape check_inputs(const AttentionInputs& inputs);

/// `prefix` is "" for results and "d_" for their gradients.
void check_outputs(const AttentionInputs& inputs, const AttentionOutputs& outputs, std::string_view prefix);
void check_gradients(const AttentionInputs& inputs, const AttentionGradients& gradients,
                     const AttentionOptions& options);

/// Checks the options, and only then plans the mask, if it is not yet a plan.
Setting make_setting(Executor& executor, const planning::Shape& shape, int64_t dim, const AttentionOptions& options);

}  // namespace anymask::api
