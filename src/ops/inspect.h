#pragma once

#include "core/executor.h"
#include "plan/plan_view.h"

namespace anymask {

/// Over a plan's mask heads. The type is that of CUDA's atomics.
struct TileCounts {
  unsigned long long partial, full, visible_pairs;
  /// Partial tiles that only the band cuts, and those that found the bit pool full.
  unsigned long long in_band, overflowed;
  /// The tiles that a kernel computes, if it skips only where `skips_together` rows of them are all empty.
  unsigned long long computed;
};

/// It waits for the GPU.
TileCounts count_pairs(Executor& executor, const planning::PlanView& plan, int skips_together = 1);

}  // namespace anymask
