// The C++ API on a GPU, with its own allocator and no PyTorch.
#include <random>

#include "anymask/anymask.h"
#include "core/elements.h"
#include "on_gpu.cuh"

namespace anymask {
namespace {

using GpuApi = OnAnyGpu;

TEST_F(GpuApi, AgreesWithTheCpu) {
  constexpr int64_t kHeads = 3, kLength = 333, kDim = 20, kCount = kHeads * kLength * kDim;
  std::mt19937 random(0);
  std::vector<Float16> x(kCount), expected(kCount);
  for (Float16& value : x) value = Float16::nearest(std::normal_distribution<float>()(random));
  const OnGpu<Float16> x_on_gpu(x), out(expected);
  const Mask mask =
      masks::sliding_window(9) | masks::from_function([](int, int, int i, int j) { return i % 50 == j % 70; });
  cudaStream_t stream;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);

  const auto run = [&](const Float16* input, Float16* output, Device device) {
    const Tensor q(input, DType::kFloat16, device, {1, kHeads, kLength, kDim});
    const Context context{.stream = stream};
    attention({q, q, q}, {Tensor(output, q.dtype, device, q.sizes())}, {.mask = plan(mask, q, q, {}, context)},
              context);
  };
  run(x.data(), expected.data(), Device::cpu());
  run(x_on_gpu.data(), out.data(), Device::cuda());
  const std::vector<Float16> got = out.download();
  for (int n = 0; n < kCount; ++n) ASSERT_NEAR(static_cast<float>(got[n]), static_cast<float>(expected[n]), 5e-3) << n;
  cudaStreamDestroy(stream);
}

}  // namespace
}  // namespace anymask
