// The steps of a backward pass that need whole rows rather than tiles.
#pragma once

#include <span>

#include "anymask/attention.h"
#include "attention/problem.h"
#include "core/executor.h"

namespace anymask {

/// On a GPU, the rows of both `out` tensors must be contiguous and 16-byte aligned, and padded to that with zeros.
RowMeasure prepare_rows(Executor& executor, const Setting& setting, const AttentionOutputs& outputs,
                        const AttentionOutputs& d_outputs);

/// It also clears `counters`, which saves a GPU back end a launch.
void measure_rows(const Executor& executor, const Setting& setting, const RowMeasure& rows,
                  std::span<int> counters = {});

void sink_gradients(const Executor& executor, const Setting& setting, const RowStatistics* statistics,
                    const Tensor& d_sinks);

}  // namespace anymask
