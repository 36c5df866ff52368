// The backward preprocess, which gathers each row's LSE and delta = rowsum(dO ∘ O); and the gradient of the sinks.
#pragma once

#include <span>

#include "anymask/attention.h"
#include "attention/problem.h"
#include "core/executor.h"

namespace anymask {

/// On a GPU, the rows of both `out` tensors must be contiguous and 16-byte aligned, and padded to that with zeros.
BackwardPreprocess make_preprocess(Executor& executor, const AttentionParams& attn, const AttentionOutputs& outputs,
                                   const AttentionOutputs& d_outputs);

/// It also clears `counters`, which saves a GPU back end a launch.
void preprocess_backward(const Executor& executor, const AttentionParams& attn, const BackwardPreprocess& rows,
                         std::span<int> counters = {});

void sink_gradients(const Executor& executor, const AttentionParams& attn, const RowStatistics* statistics,
                    const Tensor& d_sinks);

}  // namespace anymask
