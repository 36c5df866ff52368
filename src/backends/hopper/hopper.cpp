#include "backends/backend.h"
#include "backends/gpu/variant.h"
#include "backends/hopper/variants.h"
#include "core/gpu.h"

namespace anymask::hopper {
namespace {

BackendStatus status(Device device) {
  const gpu::Properties& card = gpu::properties(device);
  if (card.capability == 90) return {Backend::kHopper, true, card.name};
  return {Backend::kHopper, false, gpu::lacks_capability(card, "9.0")};
}

void check(Device /*device*/, DType dtype, int64_t /*dim*/) { gpu::check_element_type(dtype); }

void forward(Executor& executor, const ForwardProblem& problem) {
  gpu::with_variant(problem,
                    [&]<class Element, bool kOptions>() { launch_forward<Element, kOptions>(executor, problem); });
}

void backward(Executor& executor, const BackwardProblem& problem) {
  gpu::with_variant(problem,
                    [&]<class Element, bool kOptions>() { launch_backward<Element, kOptions>(executor, problem); });
}

}  // namespace

const Implementation kImplementation{Backend::kHopper, status, check, forward, backward};

}  // namespace anymask::hopper
