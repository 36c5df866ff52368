// The memory for the gradients of the biases, and the passes that fill it (attention/bias_gradients.h).
#pragma once

#include <functional>

#include "anymask/attention.h"
#include "attention/problem.h"

namespace anymask::api {

/// Calls `backward` with where to add dS; twice, if the sums must be repeatable.
void sum_bias_gradients(Executor& executor, const AttentionParams& attn, const AttentionGradients& wanted,
                        bool deterministic, const std::function<void(const BiasGradients&)>& backward);

}  // namespace anymask::api
