// What the API knows of a back end: a table of kernel variants, of which a problem gets the first that it fits.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "anymask/backend.h"
#include "attention/decode_problem.h"
#include "attention/gather_problem.h"
#include "core/executor.h"

namespace anymask {

/// What a problem may have that lets a specialised kernel run it.
enum Trait : uint32_t {
  /// The two rows of mask tiles in a Q tile often visit different columns (plan/granularity.h).
  kFineMask = 1,
  /// The mask is fine, or no query sees many keys.
  kShortRuns = 2,
  /// decode::Problem::takes_fast_path
  kFastDecode = 4,
  kVAliasesK = 8,
  /// Only dK + dV is wanted.
  kAddsDvToDk = 16,
  /// The inputs have 16 bits, and no row sees so many keys as to need a long sum (gpu/tile/long_sum.cuh).
  kPlainGather = 32,
  /// The lists name whole mask tiles, and the sums need not be repeatable (plan/inverted_lists.h).
  kInvertible = 64,
  /// As kFineMask, for the two columns of a KV tile.
  kFineColumns = 128,
  kAllowsTf32 = 256,
  /// Each row's largest score is wanted.
  kWantsMax = 512,
  /// P may be rounded to FP8.
  kFloat8Probs = 1024,
  /// As well as the cache.
  kFloat8Queries = 2048,
  /// Some requests of a paged call may be long enough for the forward kernel.
  kPrefill = 4096,
  /// A request has no more rows for a KV head than one warpgroup takes.
  kFewRows = 8192,
};

/// What a problem has, or the most that a kernel takes. A kernel for kRuntime takes any score modifier, and one with no
/// `dtype`, which is that of K, takes any type.
struct Signature {
  std::optional<DType> dtype;
  int dim, value_dim;
  ScoreModKind score_mod;
  /// A kernel needs all of its own.
  uint32_t traits;
};

/// Whether TMA can read a dense bias as it lies.
bool is_aligned(const DenseBias& bias);

Signature signature_of(const ForwardProblem& problem);
Signature signature_of(const decode::Problem& problem);
Signature signature_of(const AttentionParams& attn, const Tensor& k, const Tensor& v);
Signature signature_of(const BackwardProblem& problem);
inline Signature signature_of(const KeyWeightsProblem& own) { return signature_of(own.attn, own.k, own.k); }
inline Signature signature_of(const RenormaliseProblem& own) { return signature_of(own.attn, own.k, own.k); }

struct Kernel;

/// A back end on one device. It runs the kernels up to its `arch`, such as 80, that fit `shared_bytes` for each CTA.
struct Target {
  Backend backend;
  const std::vector<Kernel>& kernels;
  int arch = 0, shared_bytes = 0, sm_count = 0;
  bool has_tf32 = false;

  /// The generic back end has only gather kernels, which take any mask and any head dim.
  bool only_gathers() const { return backend == Backend::kGeneric; }

  /// TMA can read the tokens in any order.
  planning::TokenOrder token_order() const {
    return arch == 90 ? planning::TokenOrder::kAny : planning::TokenOrder::kGiven;
  }
};

template <class Problem>
using Launch = void (*)(Executor& executor, const Problem& problem, const Target& target);

struct Kernel {
  std::string name;
  std::variant<Launch<ForwardProblem>, Launch<BackwardProblem>, Launch<decode::Problem>, Launch<KeyWeightsProblem>,
               Launch<RenormaliseProblem>, Launch<gather::ForwardProblem>, Launch<gather::BackwardProblem>,
               Launch<gather::PatchesProblem>, Launch<gather::WeightsProblem>, Launch<gather::RenormaliseProblem>>
      launch;
  Signature takes = {{}, kMaxDim, kMaxDim, ScoreModKind::kRuntime, 0};
  int arch = 0, shared_bytes = 0;
  /// The rows of mask tiles that must all be empty for it to skip them.
  int skips_together = 1;
  /// The rows of mask tiles in its Q tile.
  int q_mask_tiles = 1;

  bool fits(const Signature& problem, const Target& target) const;
};

template <class Problem>
const Kernel* find_variant(const Target& target, const Signature& signature) {
  for (const Kernel& kernel : target.kernels) {
    if (std::holds_alternative<Launch<Problem>>(kernel.launch) && kernel.fits(signature, target)) return &kernel;
  }
  return nullptr;
}

/// The API has checked that some kernel fits.
template <class Problem>
const Kernel& choose_variant(const Target& target, const Signature& signature) {
  if (const Kernel* kernel = find_variant<Problem>(target, signature)) return *kernel;
  throw std::logic_error("no kernel fits the problem");
}

/// The kernel for a paged call's long requests, if there may be any and it has one. The problem then says which they
/// are.
const Kernel* choose_prefill(const Target& target, decode::Problem& problem);

/// Where this thread lists the kernels that it launches, if anywhere. By it, tests know that they have run every one.
inline thread_local std::vector<std::string>* launch_log = nullptr;

template <class Problem>
void run(Executor& executor, const Target& target, const Kernel& kernel, const Problem& problem) {
  if (launch_log != nullptr) launch_log->push_back(kernel.name);
  std::get<Launch<Problem>>(kernel.launch)(executor, problem, target);
}

template <class Problem>
void run(Executor& executor, const Target& target, const Problem& problem) {
  run(executor, target, choose_variant<Problem>(target, signature_of(problem)), problem);
}

// `status` says whether a back end runs on a device; and on what, or why not. `check_inputs` throws unless it computes
// with this type and head dim there.

namespace cpu {
BackendStatus status(Device device);
Target target();
}  // namespace cpu

namespace gpu {
BackendStatus status(Backend backend, Device device);
Target target(Backend backend, Device device);
bool takes_inputs(const Target& target, DType dtype, int64_t dim);
void check_inputs(const Target& target, DType dtype, int64_t dim);
/// All that this build has, the newest architecture first. CMake writes it, from the tables in each variants.h.
const std::vector<Kernel>& kernels();
}  // namespace gpu

}  // namespace anymask
