#include "backends/backend.h"
#include "backends/hopper/variants.h"
#include "core/check.h"
#include "core/gpu.h"

namespace anymask::hopper {
namespace {

BackendStatus status(Device device) {
  const gpu::Properties& card = gpu::properties(device);
  if (card.capability == 90) return {Backend::kHopper, true, card.name};
  return {Backend::kHopper, false,
          text("it needs compute capability 9.0, and the ", card.name, " has ", card.capability / 10, ".",
               card.capability % 10)};
}

std::string refusal(Device /*device*/, DType dtype) {
  return size_of(dtype) == 2 ? "" : "on a GPU it must be bfloat16 or float16; convert q, k and v, or use autocast";
}

/// Calls `launch.operator()<Element, kWithOptions>()` for the variant that a problem needs.
template <class Problem, class Launch>
void with_variant(const Problem& problem, Launch launch) {
  const auto with_element = [&]<class Element>() {
    problem.setting.is_plain() ? launch.template operator()<Element, false>()
                               : launch.template operator()<Element, true>();
  };
  problem.q.dtype == DType::kBFloat16 ? with_element.template operator()<BFloat16>()
                                      : with_element.template operator()<Float16>();
}

void forward(Executor& executor, const ForwardProblem& problem) {
  with_variant(problem, [&]<class Element, bool kOptions>() { launch_forward<Element, kOptions>(executor, problem); });
}

void backward(Executor& executor, const BackwardProblem& problem) {
  with_variant(problem, [&]<class Element, bool kOptions>() { launch_backward<Element, kOptions>(executor, problem); });
}

}  // namespace

const Implementation kImplementation{Backend::kHopper, status, refusal, forward, backward};

}  // namespace anymask::hopper
