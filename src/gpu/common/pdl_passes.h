// Small sm_90 kernels that run before or after the large ones. They use programmatic dependent launch (PDL), so each is
// launched while the kernel before it still runs.
#pragma once

#include "attention/split_kv.h"

namespace anymask::gpu {

/// A bfloat16 copy of an FP8 tensor, times `descales`, of which each serves `group` heads.
Tensor dequantise(Executor& executor, const Tensor& tensor, const View& descales = {}, int group = 1);

/// As decode::combine_splits.
void combine_splits_early(const Executor& executor, const decode::DecodeParams& call, const decode::StreamK& schedule,
                          const decode::Outputs& outputs);

}  // namespace anymask::gpu
