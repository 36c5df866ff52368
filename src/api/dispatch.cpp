#include "api/dispatch.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "core/gpu.h"

namespace anymask {
namespace {

struct Entry {
  Backend backend;
  std::string_view name;
  /// Null if the build left it out.
  const Implementation* implementation;
};

/// The fastest first.
constexpr std::array kEntries = {
#if ANYMASK_WITH_HOPPER
    Entry{Backend::kHopper, "hopper", &sm90::kImplementation},
#else
    Entry{Backend::kHopper, "hopper", nullptr},
#endif
#if ANYMASK_WITH_CUDA
    Entry{Backend::kPortable, "portable", &sm80::kImplementation},
#else
    Entry{Backend::kPortable, "portable", nullptr},
#endif
    Entry{Backend::kCpu, "cpu", &cpu::kImplementation},
};

BackendStatus status_on(const Entry& entry, Device device) {
  if (entry.backend != Backend::kCpu) {
    if (gpu::inventory().devices.empty()) return {entry.backend, false, gpu::inventory().why_none};
    if (device.is_cpu()) return {entry.backend, false, "the tensors are on the CPU"};
  }
  if (entry.implementation == nullptr)
    return {entry.backend, false, "this build is for another card; rebuild anymask with ANYMASK_CARD=all"};
  return entry.implementation->status(device);
}

}  // namespace

std::string to_string(Backend backend) {
  for (const Entry& entry : kEntries) {
    if (entry.backend == backend) return std::string(entry.name);
  }
  return "auto";
}

Backend backend_named(std::string_view name) {
  std::string names;
  for (const Entry& entry : kEntries) {
    if (entry.name == name) return entry.backend;
    names += text(names.empty() ? "" : ", ", entry.name);
  }
  require(name == "auto", "backend is '", name, "', but must be one of ", names);
  return Backend::kAuto;
}

std::vector<BackendStatus> backends() {
  const auto gpus = static_cast<int>(gpu::inventory().devices.size());
  std::vector<BackendStatus> all;
  for (const Entry& entry : kEntries) {
    BackendStatus best = status_on(entry, Device::cpu());
    for (int index = 0; index < gpus && !best.available; ++index) best = status_on(entry, Device::cuda(index));
    all.push_back(best);
  }
  return all;
}

const Implementation& api::choose_backend(Backend wanted, const AttentionInputs& inputs) {
  const Device device = inputs.q.device;
  std::string reasons;
  for (const Entry& entry : kEntries) {
    if (wanted == Backend::kAuto ? device.is_cpu() != (entry.backend == Backend::kCpu) : wanted != entry.backend)
      continue;
    const BackendStatus status = status_on(entry, device);
    if (status.available) {
      entry.implementation->check(device, inputs.k.dtype, std::max(inputs.q.shape[3], inputs.v.shape[3]));
      return *entry.implementation;
    }
    reasons += text(reasons.empty() ? "" : "; ", "backend '", entry.name, "' cannot run: ", status.detail);
  }
  throw ValueError(reasons);
}

}  // namespace anymask
