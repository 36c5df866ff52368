// The steps of a backward pass that need whole rows rather than tiles.
#pragma once

#include "anymask/attention.h"
#include "backends/problem.h"
#include "core/executor.h"

namespace anymask {

/// On a GPU, the rows of both `out` tensors must be contiguous and 16-byte aligned, and padded to that with zeros.
const RowStatistics* measure_rows(Executor& executor, const Setting& setting, const AttentionOutputs& outputs,
                                  const AttentionOutputs& d_outputs);

void sink_gradients(const Executor& executor, const Setting& setting, const RowStatistics* statistics,
                    const Tensor& d_sinks);

}  // namespace anymask
