// The small kernels that run before or after Hopper's large ones.
#pragma once

#include "attention/split_kv.h"
#include "core/executor.h"

namespace anymask::sm90 {

/// A bfloat16 copy of an 8-bit tensor, times `scales`, of which each serves `group` heads.
Tensor dequantise(Executor& executor, const Tensor& tensor, const View& descales, int group);

/// As serving::join_parts, but launched while the kernel before it still runs.
void combine_splits_early(const Executor& executor, const decode::DecodeParams& call, const decode::StreamK& schedule,
                          const decode::Outputs& results);

}  // namespace anymask::sm90
