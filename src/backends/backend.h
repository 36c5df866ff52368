// What the API knows of a back end.
#pragma once

#include "anymask/backend.h"
#include "backends/problem.h"
#include "core/executor.h"

namespace anymask {

struct Implementation {
  Backend backend;
  /// Whether it runs on this device; and on what, or why not.
  BackendStatus (*status)(Device device);
  /// Throws unless it computes in this type, and up to this head dim, on this device.
  void (*check)(Device device, DType dtype, int64_t dim);
  void (*forward)(Executor& executor, const ForwardProblem& problem);
  void (*backward)(Executor& executor, const BackwardProblem& problem);
};

namespace cpu {
extern const Implementation kImplementation;
}

namespace portable {
extern const Implementation kImplementation;
}

namespace hopper {
extern const Implementation kImplementation;
}

}  // namespace anymask
