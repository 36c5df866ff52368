#include "core/elements.h"

#include <gtest/gtest.h>

#include <cmath>

#include "attention/dropout.h"
#include "core/divisor.h"

namespace anymask {
namespace {

template <class Element>
class Elements : public testing::Test {};
using Types = testing::Types<Float16, BFloat16>;
TYPED_TEST_SUITE(Elements, Types);

TYPED_TEST(Elements, EveryValueSurvivesARoundTrip) {
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const auto value = static_cast<float>(TypeParam{static_cast<uint16_t>(bits)});
    const TypeParam back = TypeParam::nearest(value);
    ASSERT_TRUE(std::isnan(value) ? std::isnan(static_cast<float>(back)) : back.bits == bits) << bits;
  }
}

TYPED_TEST(Elements, RoundsToNearestAndTiesToEven) {
  for (uint16_t bits = 0; std::isfinite(static_cast<float>(TypeParam{static_cast<uint16_t>(bits + 1)})); ++bits) {
    const auto low = static_cast<float>(TypeParam{bits});
    const auto high = static_cast<float>(TypeParam{static_cast<uint16_t>(bits + 1)});
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(TypeParam::nearest(std::nextafter(middle, low)).bits, bits);
    ASSERT_EQ(TypeParam::nearest(std::nextafter(middle, high)).bits, bits + 1);
    ASSERT_EQ(TypeParam::nearest(middle).bits, bits + bits % 2);
  }
}

TEST(Float16, KnownValues) {
  EXPECT_EQ(static_cast<float>(Float16{0x3c00}), 1);
  EXPECT_EQ(static_cast<float>(Float16{0x0001}), 0x1p-24F);
  EXPECT_EQ(static_cast<float>(Float16{0xfbff}), lowest_value(DType::kFloat16));
  EXPECT_EQ(Float16::nearest(65520).bits, 0x7c00);
}

TEST(Dropout, KeepsTheShareAskedForAtEveryBit) {
  const int64_t seed = 42;
  const Dropout dropout{&seed, 1 << 14, 1};
  constexpr int kMaskTiles = 100;
  int kept[kWordBits] = {};
  for (int cell = 0; cell < kMaskTiles; ++cell) {
    for (int thread = 0; thread < kMaskTileWords; ++thread) {
      const uint32_t word = dropout.kept_word(cell % 3, cell / 10, cell % 10, thread);
      for (int n = 0; n < kWordBits; ++n) kept[n] += word >> n & 1;
    }
  }
  for (const int count : kept) EXPECT_NEAR(count / (1.0 * kMaskTiles * kMaskTileWords), 0.75, 0.02);
}

TEST(Divisor, AgreesWithDivisionUpToTheLargestInt) {
  for (const int by : {1, 2, 3, 7, 48, 64, 132, 641, 65537, 1'000'000'000, INT32_MAX}) {
    for (const int n : {0, 1, by - 1, by, INT32_MAX / by * by - 1, INT32_MAX / by * by, INT32_MAX}) {
      EXPECT_EQ(n / Divisor(by), n / by);
      EXPECT_EQ(n % Divisor(by), n % by);
    }
  }
}

}  // namespace
}  // namespace anymask
