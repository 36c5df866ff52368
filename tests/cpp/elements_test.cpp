#include "core/elements.h"

#include <gtest/gtest.h>

#include <numeric>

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
  constexpr int kMaskTiles = 400;
  for (const double p : {0.001, 0.1, 0.25, 0.998}) {
    const Dropout dropout = Dropout::with_probability(p, &seed);
    double kept[kWordBits] = {};
    for (int tile = 0; tile < kMaskTiles; ++tile) {
      uint32_t words[kMaskTileWords];
      dropout.kept_words(words, tile % 3, tile / 20, tile % 20);
      for (int n = 0; n < kMaskTileWords * kWordBits; ++n)
        kept[n % kWordBits] += words[n / kWordBits] >> n % kWordBits & 1;
    }
    const double count = kMaskTiles * kMaskTileWords, deviation = std::sqrt(p * (1 - p) / count);
    for (const double own : kept) EXPECT_NEAR(own / count, 1 - p, 4.5 * deviation);
    EXPECT_NEAR(std::accumulate(kept, kept + kWordBits, 0.0) / kWordBits / count, 1 - p,
                4.5 * deviation / std::sqrt(kWordBits));
  }
}

TEST(Dropout, APairAloneFaresAsInItsWord) {
  const int64_t seed = -7;
  const Dropout dropout = Dropout::with_probability(0.4, &seed);
  uint32_t words[kMaskTileWords];
  dropout.kept_words(words, 5, 2, 3);
  for (int n = 0; n < kMaskTile * kMaskTile; ++n) {
    const int row = n / kMaskTile, column = n % kMaskTile;
    ASSERT_EQ(dropout.keeps(5, 2 * kMaskTile + row, 3 * kMaskTile + column),
              (words[word_of(row, column)] >> bit_of(row, column) & 1) != 0);
  }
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
