// Compiled once for each ANYMASK_ELEMENT.
#include "gpu/sm90/decode.cuh"
#include "gpu/sm90/passes.h"

namespace anymask::sm90 {
namespace {

template <class Element, int kShapeIndex = 0>
void launch_first_that_fits(Executor& executor, const decode::Problem& problem) {
  using Config = DecodeConfig<Element, kShapeIndex, decode::Path::kGeneral>;
  using Usual = DecodeConfig<Element, kShapeIndex, decode::Path::kFast>;
  if constexpr (kShapeIndex + 1 < kDecodeShapes.size()) {
    if (problem.k.shape[3] > Config::kDim || problem.v.shape[3] > Config::kValueDim) {
      return launch_first_that_fits<Element, kShapeIndex + 1>(executor, problem);
    }
  }
  const decode::DecodeParams& call = problem.call;
  const int rows = call.attn.shape.q_len * call.group;
  const bool one_is_idle = Config::kHoldsQueries && rows <= kMaskTile;
  const int splits_per_cta = one_is_idle && !problem.batch_invariant ? 2 : 1;
  DecodeKernelParams params{{},
                            {},
                            decode::DecodeArgs::make(executor, problem, Config::kRows,
                                                     gpu::properties(executor.device()).sm_count, splits_per_cta),
                            rows > Config::kRows ? ptx::Reuse::kLikely : ptx::Reuse::kNone};
  const decode::DecodeArgs& args = params.args;
  if (args.contiguous_keys != 0)
    params.k = TmaTensor::of(problem.k, args.contiguous_keys),
    params.v = TmaTensor::of(problem.v, args.contiguous_keys);
  const auto launch = problem.takes_fast_path() ? launch_ctas<DecodeKernel<Usual>> : launch_ctas<DecodeKernel<Config>>;
  launch(executor, args.schedule.ctas(), params);
  combine_splits_early(executor, args.call, args.schedule, args.outputs);
}

}  // namespace

template <>
void launch_decode<ANYMASK_ELEMENT>(Executor& executor, const decode::Problem& problem) {
  launch_first_that_fits<ANYMASK_ELEMENT>(executor, problem);
}

}  // namespace anymask::sm90
