#include <array>
#include <cstdlib>
#include <string_view>

#include "attention/backend.h"
#include "core/check.h"
#include "core/gpu.h"
#include "gpu/common/variant.h"
#include "gpu/sm80/variants.h"

namespace anymask::sm80 {
namespace {

constexpr int kTuring = 75, kMaxTuringDim = 128;

struct Target {
  Generation generation;
  Card card;
};

/// The device itself, unless ANYMASK_PORTABLE_AS asks for the kernels of a smaller one.
Target target_for(Device device) {
  const gpu::Properties& own = gpu::properties(device);
  Target target{own.capability == kTuring ? Generation::kTuring : Generation::kLater, {own.shared_bytes, own.sm_count}};
  const char* variable = std::getenv("ANYMASK_PORTABLE_AS");
  const std::string_view name = variable == nullptr ? "" : variable;
  if (name.empty()) return target;
  const int bytes = name == "sm_75" ? kSmallCard : name == "sm_86" ? kMiddleCard : name == "sm_80" ? kLargeCard : 0;
  require(bytes > 0, "ANYMASK_PORTABLE_AS is ", name, ", but must be sm_75, sm_86 or sm_80");
  require(bytes <= own.shared_bytes, "ANYMASK_PORTABLE_AS is ", name, ", which has more shared memory than the ",
          own.name);
  target.card.shared_bytes = bytes;
  if (name == "sm_75") target.generation = Generation::kTuring;
  return target;
}

bool is_built(Generation generation) {
  constexpr std::array<bool, 2> kBuilt = {ANYMASK_WITH_TURING, ANYMASK_WITH_LATER};
  return kBuilt.at(static_cast<size_t>(generation));
}

BackendStatus status(Device device) {
  const gpu::Properties& card = gpu::properties(device);
  if (card.capability < kTuring) return {Backend::kPortable, false, gpu::lacks_capability(card, "7.5 or later")};
  if (!is_built(target_for(device).generation) ||
      (ANYMASK_ONLY_CAPABILITY != 0 && card.capability != ANYMASK_ONLY_CAPABILITY)) {
    return {Backend::kPortable, false, "this build is for another card; rebuild anymask with ANYMASK_CARD=all"};
  }
  return {Backend::kPortable, true, card.name};
}

void check(Device device, DType dtype, int64_t dim) {
  refuse_float8(dtype, Backend::kPortable);
  gpu::check_element_type(dtype);
  if (target_for(device).generation != Generation::kTuring) return;
  require<TypeError>(dtype == DType::kFloat16, "q has type ", dtype,
                     ", but compute capability 7.5 has only float16; convert q, k and v");
  require(dim <= kMaxTuringDim, "q or v has head dim ", dim, ", but on compute capability 7.5 the most is ",
          kMaxTuringDim, "; larger ones need 8.0 or later, or the CPU");
}

/// Calls `launch.operator()<Element, kGeneration>(card)`.
template <class Launch>
void with_variant(Device device, DType dtype, Launch launch) {
  const Target target = target_for(device);
  gpu::with_element(dtype, [&]<class Element>() {
    if constexpr (ANYMASK_WITH_TURING && std::is_same_v<Element, Float16>) {
      if (target.generation == Generation::kTuring)
        return launch.template operator()<Element, Generation::kTuring>(target.card);
    }
    if constexpr (ANYMASK_WITH_LATER) launch.template operator()<Element, Generation::kLater>(target.card);
  });
}

void forward(Executor& executor, const ForwardProblem& problem) {
  with_variant(executor.device(), problem.q.dtype, [&]<class Element, Generation kGeneration>(const Card& card) {
    launch_forward<Element, kGeneration>(executor, problem, card);
  });
}

void backward(Executor& executor, const BackwardProblem& problem) {
  with_variant(executor.device(), problem.q.dtype, [&]<class Element, Generation kGeneration>(const Card& card) {
    launch_backward<Element, kGeneration>(executor, problem, card);
  });
}

void decode(Executor& executor, const decode::Problem& problem) {
  with_variant(executor.device(), problem.q.dtype, [&]<class Element, Generation kGeneration>(const Card& card) {
    launch_decode<Element, kGeneration>(executor, problem, card);
  });
}

void key_weights(Executor& executor, const KeyWeightsProblem& problem) {
  with_variant(executor.device(), problem.q.dtype, [&]<class Element, Generation kGeneration>(const Card& /*card*/) {
    launch_key_weights<Element, kGeneration>(executor, problem);
  });
}

}  // namespace

const Implementation kImplementation{Backend::kPortable, status, check, forward, backward, decode, key_weights};

}  // namespace anymask::sm80
