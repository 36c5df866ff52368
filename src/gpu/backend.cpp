// The back ends `hopper` and `portable`. They share one table of kernels, of which `portable` leaves out sm_90's.
#include <algorithm>
#include <cstdlib>

#include "core/gpu.h"
#include "gpu/common/variant.h"

namespace anymask::gpu {
namespace {

constexpr int kTuring = 75, kMaxTuringDim = 128;

/// The device itself, unless ANYMASK_PORTABLE_AS asks for the kernels of a smaller one.
Target target_for(Backend backend, const Properties& own) {
  Target target{backend, kernels(), 90, own.shared_bytes, own.sm_count};
  if (backend == Backend::kHopper) return target;
  const char* variable = std::getenv("ANYMASK_PORTABLE_AS");
  const std::string_view name = variable == nullptr ? "" : variable;
  target.arch = own.capability == kTuring || name == "sm_75" ? kTuring : 80;
  if (name.empty()) return target;
  target.shared_bytes = name == "sm_75" ? kSmallGpu : name == "sm_86" ? kMiddleGpu : name == "sm_80" ? kLargeGpu : 0;
  require(target.shared_bytes > 0, "ANYMASK_PORTABLE_AS is ", name, ", but must be sm_75, sm_86 or sm_80");
  require(target.shared_bytes <= own.shared_bytes, "ANYMASK_PORTABLE_AS is ", name,
          ", which has more shared memory than the ", own.name);
  return target;
}

}  // namespace

BackendStatus status(Backend backend, Device device) {
  if (inventory().devices.empty()) return {backend, false, inventory().why_none};
  if (device.is_cpu()) return {backend, false, "the tensors are on the CPU"};
  const Properties& own = properties(device);
  const bool is_hopper = backend == Backend::kHopper;
  if (is_hopper ? own.capability != 90 : own.capability < kTuring) {
    return {backend, false,
            text("it needs compute capability ", is_hopper ? "9.0" : "7.5 or later", ", and the ", own.name, " has ",
                 own.capability / 10, ".", own.capability % 10)};
  }
  const bool is_built = std::ranges::count(kernels(), target_for(backend, own).arch, &Kernel::arch) > 0;
  if (!is_built || (ANYMASK_ONLY_CAPABILITY != 0 && own.capability != ANYMASK_ONLY_CAPABILITY))
    return {backend, false, "this build is for another card; rebuild anymask with ANYMASK_CARD=all"};
  return {backend, true, own.name};
}

Target target(Backend backend, Device device, DType dtype, int64_t dim) {
  require<TypeError>(size_of(dtype) <= 2, "q has type ", dtype,
                     ", but on a GPU it must be bfloat16 or float16; convert q, k and v, or use autocast");
  const Target own = target_for(backend, properties(device));
  if (own.arch != kTuring) return own;
  require<TypeError>(dtype == DType::kFloat16, "q has type ", dtype,
                     ", but compute capability 7.5 has only float16; convert q, k and v");
  require(dim <= kMaxTuringDim, "q or v has head dim ", dim, ", but on compute capability 7.5 the most is ",
          kMaxTuringDim, "; larger ones need 8.0 or later, or the CPU");
  return own;
}

}  // namespace anymask::gpu
