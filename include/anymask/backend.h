#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace anymask {

enum class Backend {
  kAuto,      ///< The fastest that fits the tensors.
  kHopper,    ///< TMA and wgmma, on compute capability 9.0.
  kPortable,  ///< cp.async and mma.sync, on compute capability 7.5 and later.
  kCpu,       ///< Threads and SIMD.
  kGeneric,   ///< One plain kernel: float32 on every GPU, and all types on compute capability 7.0 and 7.5.
};

std::string to_string(Backend backend);
/// The back end that `to_string` gives this name.
Backend backend_named(std::string_view name);

struct BackendStatus {
  Backend backend;
  bool available;
  /// What it runs on, or why it cannot run.
  std::string detail;
};

/// Which back ends work on this machine.
std::vector<BackendStatus> backends();

}  // namespace anymask
