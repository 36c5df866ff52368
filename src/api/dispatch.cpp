#include "api/validate.h"

#include <algorithm>
#include <array>

#include "core/gpu.h"

namespace anymask {
namespace {

/// The fastest first.
constexpr std::array kBackends = {Backend::kHopper, Backend::kPortable, Backend::kGeneric, Backend::kCpu};

BackendStatus status_on(Backend backend, Device device) {
  return backend == Backend::kCpu ? cpu::status(device) : gpu::status(backend, device);
}

}  // namespace

std::string to_string(Backend backend) {
  constexpr std::array kNames = {"auto", "hopper", "portable", "cpu", "generic"};
  return kNames.at(static_cast<size_t>(backend));
}

Backend backend_named(std::string_view name) {
  if (name == "auto") return Backend::kAuto;
  std::string names;
  for (const Backend backend : kBackends) {
    if (to_string(backend) == name) return backend;
    names += text(names.empty() ? "" : ", ", backend);
  }
  throw ValueError(text("backend is '", name, "', but must be one of ", names));
}

std::vector<BackendStatus> backends() {
  const auto gpus = static_cast<int>(gpu::inventory().devices.size());
  std::vector<BackendStatus> all;
  for (const Backend backend : kBackends) {
    BackendStatus best = status_on(backend, Device::cpu());
    for (int index = 0; index < gpus && !best.available; ++index) best = status_on(backend, Device::cuda(index));
    all.push_back(best);
  }
  return all;
}

Target api::choose_backend(Backend wanted, const AttentionInputs& inputs) {
  const auto& [q, k, v] = inputs;
  std::string reasons;
  for (const Backend backend : kBackends) {
    if (wanted == Backend::kAuto ? q.device.is_cpu() != (backend == Backend::kCpu) : wanted != backend) continue;
    if (const BackendStatus status = status_on(backend, q.device); !status.available) {
      reasons += text(reasons.empty() ? "" : "; ", "backend '", backend, "' cannot run: ", status.detail);
      continue;
    }
    require<TypeError>(k.dtype != DType::kFloat8E4M3 || backend == Backend::kHopper, "k has type ", k.dtype,
                       ", which only backend 'hopper' takes, and not '", backend, "'; convert the inputs to 16 bits");
    if (backend == Backend::kCpu) return cpu::target();
    const Target target = gpu::target(backend, q.device);
    const int64_t dim = std::max(q.shape[3], v.shape[3]);
    if (wanted != Backend::kAuto) gpu::check_inputs(target, k.dtype, dim);
    if (gpu::takes_inputs(target, k.dtype, dim)) return target;
  }
  throw ValueError(reasons);
}

}  // namespace anymask
