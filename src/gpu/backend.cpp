// The back ends `hopper`, `portable` and `generic`. They share one table of kernels, and each takes those up to some
// architecture.
#include <algorithm>
#include <cstdlib>

#include "core/gpu.h"
#include "gpu/common/variant.h"

namespace anymask::gpu {
namespace {

constexpr int kVolta = 70, kTuring = 75, kAmpere = 80, kMaxTuringDim = 128;

}  // namespace

/// The device itself, unless ANYMASK_PORTABLE_AS asks for the kernels of a smaller one.
Target target(Backend backend, Device device) {
  const Properties& own = properties(device);
  Target target{backend, kernels(), 90, own.shared_bytes, own.sm_count};
  if (backend == Backend::kHopper) return target;
  const char* variable = std::getenv("ANYMASK_PORTABLE_AS");
  const std::string_view name = variable == nullptr ? "" : variable;
  target.has_tf32 = own.capability >= kAmpere && name != "sm_75";
  target.arch = backend == Backend::kGeneric ? kVolta : target.has_tf32 ? kAmpere : kTuring;
  if (name.empty()) return target;
  target.shared_bytes = name == "sm_75" ? kSmallGpu : name == "sm_86" ? kMiddleGpu : name == "sm_80" ? kLargeGpu : 0;
  require(target.shared_bytes > 0, "ANYMASK_PORTABLE_AS is ", name, ", but must be sm_75, sm_86 or sm_80");
  require(target.shared_bytes <= own.shared_bytes, "ANYMASK_PORTABLE_AS is ", name,
          ", which has more shared memory than the ", own.name);
  return target;
}

BackendStatus status(Backend backend, Device device) {
  if (inventory().devices.empty()) return {backend, false, inventory().why_none};
  if (device.is_cpu()) return {backend, false, "the tensors are on the CPU"};
  const Properties& own = properties(device);
  const bool is_hopper = backend == Backend::kHopper, is_generic = backend == Backend::kGeneric;
  if (is_hopper ? own.capability != 90 : own.capability < (is_generic ? kVolta : kTuring)) {
    return {backend, false,
            text("it needs compute capability ",
                 is_hopper    ? "9.0"
                 : is_generic ? "7.0 or later"
                              : "7.5 or later",
                 ", and the ", own.name, " has ", own.capability / 10, ".", own.capability % 10)};
  }
  if (own.capability < ANYMASK_OLDEST_CAPABILITY && ANYMASK_ONLY_CAPABILITY == 0)
    return {backend, false,
            text("the ", own.name, " needs a build with CUDA 12, since later toolkits have dropped it")};
  const bool is_built = std::ranges::count(kernels(), target(backend, device).arch, &Kernel::arch) > 0;
  if (!is_built || (ANYMASK_ONLY_CAPABILITY != 0 && own.capability != ANYMASK_ONLY_CAPABILITY))
    return {backend, false, "this build is for another card; rebuild anymask with ANYMASK_CARD=all"};
  return {backend, true, own.name};
}

bool takes_inputs(const Target& target, DType dtype, int64_t dim) {
  if (target.arch == kTuring) return dtype == DType::kFloat16 && dim <= kMaxTuringDim;
  return target.arch == kVolta || size_of(dtype) <= 2;
}

void check_inputs(const Target& target, DType dtype, int64_t dim) {
  constexpr std::string_view kRemedy = "; leave backend out, and 'generic' runs";
  require<TypeError>(
      takes_inputs(target, dtype, 1), "q has type ", dtype, ", but backend '", target.backend, "' takes ",
      target.arch == kTuring ? "only float16 on compute capability 7.5" : "only bfloat16 and float16", kRemedy);
  require(takes_inputs(target, dtype, dim), "q or v has head dim ", dim, ", but on compute capability 7.5 backend '",
          target.backend, "' takes at most ", kMaxTuringDim, kRemedy);
}

}  // namespace anymask::gpu
