// wgmma would need an 8-bit cache widened in shared memory, which has not the bandwidth. mma.sync reads registers.
#include "gpu/sm80/decode.cuh"
#include "gpu/sm90/passes.h"
#include "gpu/sm90/variants.h"

namespace anymask::hopper {

template <>
void launch_serving<Float8>(Executor& executor, const serving::Problem& problem) {
  const serving::Job job =
      serving::launch_warps<Float8>(executor, problem, gpu::properties(executor.device()).shared_bytes);
  join_parts_early(executor, job.scene, job.schedule, job.results);
}

}  // namespace anymask::hopper
