// What the API knows of a back end.
#pragma once

#include "anymask/backend.h"
#include "attention/decode_problem.h"
#include "attention/problem.h"
#include "core/check.h"
#include "core/executor.h"

namespace anymask {

struct Implementation {
  Backend backend;
  /// Whether it runs on this device; and on what, or why not.
  BackendStatus (*status)(Device device);
  /// Throws unless it computes with keys of this type, and up to this head dim, on this device.
  void (*check)(Device device, DType dtype, int64_t dim);
  void (*forward)(Executor& executor, const ForwardProblem& problem);
  void (*backward)(Executor& executor, const BackwardProblem& problem);
  void (*decode)(Executor& executor, const decode::Problem& problem);
  void (*key_weights)(Executor& executor, const KeyWeightsProblem& problem);
  /// What `forward` and `backward` can read.
  planning::TokenOrder token_order = planning::TokenOrder::kGiven;
};

inline void refuse_float8(DType dtype, Backend backend) {
  require<TypeError>(dtype != DType::kFloat8E4M3, "k has type ", dtype,
                     ", which only backend 'hopper' takes, and not '", backend, "'; convert the inputs to 16 bits");
}

namespace cpu {
extern const Implementation kImplementation;
}

namespace sm80 {
extern const Implementation kImplementation;
}

namespace sm90 {
extern const Implementation kImplementation;
}

}  // namespace anymask
