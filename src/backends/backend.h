// What the API knows of a back end.
#pragma once

#include <string>

#include "anymask/backend.h"
#include "backends/problem.h"
#include "core/executor.h"

namespace anymask {

struct Implementation {
  Backend backend;
  /// Whether it runs on this device; and on what, or why not.
  BackendStatus (*status)(Device device);
  /// Why it cannot compute in this type on this device, or nothing.
  std::string (*refusal)(Device device, DType dtype);
  void (*forward)(Executor& executor, const ForwardProblem& problem);
  void (*backward)(Executor& executor, const BackwardProblem& problem);
};

namespace cpu {
extern const Implementation kImplementation;
}

namespace hopper {
extern const Implementation kImplementation;
}

}  // namespace anymask
