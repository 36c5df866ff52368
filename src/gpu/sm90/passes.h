// The small kernels that run before or after Hopper's large ones.
#pragma once

#include "attention/split_kv.h"
#include "core/executor.h"

namespace anymask::hopper {

/// A bfloat16 copy of an 8-bit tensor, times `scales`, of which each serves `group` heads.
Tensor widen(Executor& executor, const Tensor& tensor, const View& scales, int group);

/// As serving::join_parts, but launched while the kernel before it still runs.
void join_parts_early(const Executor& executor, const serving::Scene& scene, const serving::Schedule& schedule,
                      const serving::Results& results);

}  // namespace anymask::hopper
