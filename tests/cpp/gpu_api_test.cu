// The C++ API on a GPU, with its own allocator and no PyTorch.
#include <random>
#include <thread>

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

TEST_F(GpuApi, LeavesTheThreadsContextAsItWas) {
  const auto driver = []<class... Arguments>(const char* name, Arguments... arguments) {
    EXPECT_EQ(reinterpret_cast<int (*)(Arguments...)>(gpu::driver_function(name))(arguments...), 0) << name;
  };
  const auto current = [&] {
    void* context = nullptr;
    return driver("cuCtxGetCurrent", &context), context;
  };
  constexpr int64_t kLength = 256, kDim = 128;  // its kernel must be allowed much shared memory in each context
  const std::vector<Float16> ones(kLength * kDim, Float16::nearest(1)), zeros(ones.size());
  const auto attend = [](const OnGpu<Float16>& x, const OnGpu<Float16>& out) {
    const Tensor q(x.data(), DType::kFloat16, Device::cuda(), {1, 1, kLength, kDim});
    attention({q, q, q}, {Tensor(out.data(), q.dtype, q.device, q.sizes())}, {.mask = masks::chunked(100)});
  };
  const OnGpu<Float16> x(ones), out(zeros);
  attend(x, out);
  std::thread([&] {
    attend(x, out);
    EXPECT_EQ(current(), nullptr);
  }).join();

  void* own = nullptr;
  driver("cuCtxCreate", &own, static_cast<void*>(nullptr), 0, 0U, 0);  // no affinities, no flags, device 0
  {
    const OnGpu<Float16> own_x(ones), own_out(zeros);
    attend(own_x, own_out);
    EXPECT_EQ(current(), own);
    EXPECT_EQ(static_cast<float>(own_out.download().back()), 1);
  }
  driver("cuCtxDestroy", own);
}

}  // namespace
}  // namespace anymask
