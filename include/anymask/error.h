// Bad arguments throw one of these before anything is launched. A failing CUDA call throws std::runtime_error.
#pragma once

#include <stdexcept>

namespace anymask {

/// A bad shape, device or option.
class ValueError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// A bad element type.
class TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace anymask
