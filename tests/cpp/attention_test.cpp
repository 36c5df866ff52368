// The C++ API on the CPU. The Python tests cover its breadth.
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "anymask/anymask.h"

namespace anymask {
namespace {

constexpr int64_t kLength = 70, kDim = 5;

struct Head {
  std::vector<float> data = std::vector<float>(kLength * kDim);

  explicit Head(unsigned seed = 0) {
    std::mt19937 random(seed);
    for (float& value : data) value = std::normal_distribution<float>()(random);
  }
  Tensor tensor() const { return {data.data(), DType::kFloat32, Device::cpu(), {1, 1, kLength, kDim}}; }
};

bool every_third(int /*batch*/, int /*head*/, int query, int key) { return (query - key) % 3 == 0; }

class Attention : public testing::Test {
 protected:
  Head q{1}, k{2}, v{3}, out;
  std::vector<float> lse = std::vector<float>(kLength);
  AttentionInputs inputs{q.tensor(), k.tensor(), v.tensor()};
  AttentionOutputs outputs{out.tensor(), Tensor(lse.data(), DType::kFloat32, Device::cpu(), {1, 1, kLength})};
  AttentionOptions options{.mask = masks::causal() & masks::from_function(every_third)};

  double exact(int i, int d) const {
    double total = 0, sum = 0;
    for (int j = i % 3; j <= i; j += 3) {
      double product = 0;
      for (int n = 0; n < kDim; ++n) product += double{q.data[i * kDim + n]} * k.data[j * kDim + n];
      const double weight = std::exp(product / std::sqrt(double{kDim}));
      total += weight * v.data[j * kDim + d], sum += weight;
    }
    return total / sum;
  }
};

TEST_F(Attention, MatchesItsDefinition) {
  attention(inputs, outputs, options);
  for (int n = 0; n < kLength * kDim; ++n) ASSERT_NEAR(out.data[n], exact(n / kDim, n % kDim), 1e-5);
}

TEST_F(Attention, GradientsMatchDifferences) {
  const Head d_out(4), dq, dk, dv;
  attention(inputs, outputs, options);
  attention_backward(inputs, outputs, {d_out.tensor()}, {dq.tensor(), dk.tensor(), dv.tensor()}, options);
  const auto loss = [&] {
    double total = 0;
    for (int n = 0; n < kLength * kDim; ++n) total += exact(n / kDim, n % kDim) * d_out.data[n];
    return total;
  };
  for (const auto& [input, gradient] : {std::pair(&q, &dq), std::pair(&k, &dk), std::pair(&v, &dv)}) {
    for (const int n : {0, 33, 340}) {
      constexpr float kStep = 1.0F / 256;
      input->data[n] += kStep;
      const double above = loss();
      input->data[n] -= 2 * kStep;
      EXPECT_NEAR(gradient->data[n], (above - loss()) / (2 * kStep), 1e-3);
      input->data[n] += kStep;
    }
  }
}

TEST_F(Attention, PlansUseTheGivenAllocator) {
  size_t asked = 0;
  const auto allocate = [&](size_t bytes, Device /*device*/) {
    asked += bytes;
    return std::shared_ptr<void>(std::aligned_alloc(64, (bytes + 63) / 64 * 64), std::free);
  };
  EXPECT_EQ(plan(masks::chunked(16), inputs.q, inputs.k, {}, {.allocator = allocate}).bytes(), asked);
  EXPECT_GT(asked, 0U);
}

TEST_F(Attention, AFunctionsExceptionReachesTheCaller) {
  options.mask = masks::from_function([](int, int, int, int) -> bool { throw std::out_of_range("no"); });
  EXPECT_THROW(attention(inputs, outputs, options), std::out_of_range);
}

TEST_F(Attention, ExplainCountsTilesAndWritesNothing) {
  const Explanation report = explain(inputs, {.mask = masks::causal()});
  EXPECT_EQ(report.backend, Backend::kCpu);
  EXPECT_TRUE(report.variant.starts_with("cpu_forward"));
  EXPECT_EQ(std::pair(report.tiles_visited, report.tiles), std::pair(int64_t{3}, int64_t{4}));
  EXPECT_DOUBLE_EQ(report.visible_share, kLength * (kLength + 1) / 2.0 / (3 * 64 * 64));
  EXPECT_NE(to_string(report).find("3 of 4 visited"), std::string::npos);
}

TEST_F(Attention, BadArgumentsThrow) {
  EXPECT_THROW(attention(inputs, {inputs.v}), ValueError);
  EXPECT_THROW(attention(inputs, outputs, {.dropout_p = 0.5}), ValueError);
  EXPECT_THROW(attention(inputs, outputs, {.backend = Backend::kHopper}), ValueError);
  EXPECT_THROW(masks::documents(inputs.q), TypeError);
  inputs.k.data = nullptr;
  EXPECT_THROW(attention(inputs, outputs), ValueError);
}

TEST(Mask, PrintsItsExpression) {
  const Mask mask = ~(masks::causal() | masks::prefix(4)) & masks::window(2, std::nullopt);
  EXPECT_EQ(to_string(mask), "~(causal() | prefix(4)) & window(2, None)");
}

}  // namespace
}  // namespace anymask
