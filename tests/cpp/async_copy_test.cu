// Real copies of each width, with and without prefetch, and with each way to treat an unwanted one.
#include <numeric>

#include "gpu/ptx/async_copy.cuh"
#include "on_gpu.cuh"

namespace anymask::ptx {
namespace {

constexpr int kThreads = 32, kUntouched = -1;

/// Every third thread's copy is not wanted, and has a null source.
template <int kBits, Otherwise kOtherwise, Prefetch kPrefetch>
__global__ void copy_through_shared(const int* from, int* to) {
  constexpr int kEach = kBits / 32;
  __shared__ alignas(16) int staged[2][kThreads * kEach];
  const int first = threadIdx.x * kEach;
  const bool wanted = threadIdx.x % 3 != 0;
  for (auto& group : staged) {
    for (int n = 0; n < kEach; ++n) group[first + n] = kUntouched;
    __syncthreads();
    cp_async<kBits, kOtherwise, kPrefetch>(shared_address(group + first), wanted ? from + first : nullptr, wanted);
    cp_async_commit();
  }
  cp_async_wait<1>();
  for (int n = 0; n < kEach; ++n) to[first + n] = staged[0][first + n];
  cp_async_wait<0>();
  for (int n = 0; n < kEach; ++n) to[first + n] += staged[1][first + n];
}

template <int kBits, Otherwise kOtherwise, Prefetch kPrefetch>
void check_copy() {
  std::vector<int> values(kThreads * kBits / 32);
  std::iota(values.begin(), values.end(), 1);
  const OnGpu<int> from(values), to(values);
  copy_through_shared<kBits, kOtherwise, kPrefetch><<<1, kThreads>>>(from.data(), to.data());
  for (size_t n = 0; n < values.size(); ++n) {
    values[n] = 2 * (n / (kBits / 32) % 3 != 0 ? values[n] : kOtherwise == Otherwise::kZero ? 0 : kUntouched);
  }
  EXPECT_EQ(to.download(), values);
}

using AsyncCopy = OnAnyGpu;

TEST_F(AsyncCopy, ZeroFill) {
  check_copy<128, Otherwise::kZero, Prefetch::kNone>();
  check_copy<256, Otherwise::kZero, Prefetch::kLine>();
}

TEST_F(AsyncCopy, Predicated) {
  check_copy<128, Otherwise::kLeave, Prefetch::kLine>();
  check_copy<256, Otherwise::kLeave, Prefetch::kNone>();
}

}  // namespace
}  // namespace anymask::ptx
