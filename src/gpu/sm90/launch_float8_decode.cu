// wgmma would need an 8-bit cache widened in shared memory, which has not the bandwidth. mma.sync reads registers.
#include "gpu/sm80/decode.cuh"
#include "gpu/sm90/passes.h"
#include "gpu/sm90/variants.h"

namespace anymask::sm90 {

template <>
void launch_decode<Float8>(Executor& executor, const decode::Problem& problem) {
  const decode::DecodeArgs args =
      decode::launch_warps<Float8>(executor, problem, gpu::properties(executor.device()).shared_bytes);
  combine_splits_early(executor, args.call, args.schedule, args.outputs);
}

}  // namespace anymask::sm90
