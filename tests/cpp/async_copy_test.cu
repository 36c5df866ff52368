// Real copies in two groups, of which the unwanted ones write zeros.
#include <numeric>

#include "gpu/ptx/async_copy.cuh"
#include "on_gpu.cuh"

namespace anymask::ptx {
namespace {

constexpr int kThreads = 32, kEach = 4, kUntouched = -1;

/// Every third thread's copy is not wanted, and has a null source.
__global__ void copy_through_shared(const int* from, int* to) {
  __shared__ alignas(16) int staged[2][kThreads * kEach];
  const int first = threadIdx.x * kEach;
  const bool wanted = threadIdx.x % 3 != 0;
  for (auto& group : staged) {
    for (int n = 0; n < kEach; ++n) group[first + n] = kUntouched;
    __syncthreads();
    cp_async(shared_address(group + first), wanted ? from + first : nullptr, wanted);
    cp_async_commit();
  }
  cp_async_wait<1>();
  for (int n = 0; n < kEach; ++n) to[first + n] = staged[0][first + n];
  cp_async_wait<0>();
  for (int n = 0; n < kEach; ++n) to[first + n] += staged[1][first + n];
}

using AsyncCopy = OnAnyGpu;

TEST_F(AsyncCopy, ZeroFill) {
  std::vector<int> values(kThreads * kEach);
  std::iota(values.begin(), values.end(), 1);
  const OnGpu<int> from(values), to(values);
  copy_through_shared<<<1, kThreads>>>(from.data(), to.data());
  for (size_t n = 0; n < values.size(); ++n) values[n] = n / kEach % 3 != 0 ? 2 * values[n] : 0;
  EXPECT_EQ(to.download(), values);
}

}  // namespace
}  // namespace anymask::ptx
