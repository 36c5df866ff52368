// Descriptors and shared tiles, against the addresses that the PTX manual gives for each mode.
#include <gtest/gtest.h>

#include <set>

#include "core/elements.h"
#include "gpu/tile/shared_tile.h"

namespace anymask::tile {
namespace {

TEST(Descriptor, FieldsLieWhereTheHardwareReadsThem) {
  EXPECT_EQ(Descriptor(0x12340, 0x4560, 0x7890, Swizzle::kNone).bits(), 0x0000'0789'0456'1234U);
  EXPECT_EQ(Descriptor(0, 0, 0, Swizzle::k128).bits(), uint64_t{1} << 62);
  EXPECT_EQ(Descriptor(0, 0, 0, Swizzle::k64).bits(), uint64_t{2} << 62);
  EXPECT_EQ(Descriptor(0, 0, 0, Swizzle::k32).bits(), uint64_t{3} << 62);
  EXPECT_EQ(Descriptor(0x400, 16, 32, Swizzle::kNone).advanced(0x20).bits(), 0x0000'0002'0001'0042U);
}

TEST(Descriptor, BaseOffsetIsSetOnlyOffThePattern) {
  const auto base_offset = [](uint32_t start, Swizzle swizzle) {
    return Descriptor(start, 0, 0, swizzle, start).bits() >> 49 & 7;
  };
  EXPECT_EQ(base_offset(2048, Swizzle::k128), 0U);
  EXPECT_EQ(base_offset(1024 + 384, Swizzle::k128), 3U);
  EXPECT_EQ(base_offset(512, Swizzle::k64), 0U);
  EXPECT_EQ(base_offset(640, Swizzle::k64), 5U);
}

/// Reads a descriptor back, as the hardware would.
struct Fields {
  uint32_t start, leading, stride, width;

  explicit Fields(Descriptor descriptor) {
    const uint64_t bits = descriptor.bits();
    constexpr uint32_t kWidths[] = {16, 128, 64, 32};
    start = (bits & 0x3fff) * 16, leading = (bits >> 16 & 0x3fff) * 16, stride = (bits >> 32 & 0x3fff) * 16;
    width = kWidths[bits >> 62];
  }

  uint32_t swizzle(uint32_t address) const { return address ^ 16 * (address / 128 % (width / 16)); }

  uint32_t k_major(uint32_t row, uint32_t byte) const {
    if (width == 16) return start + row / 8 * stride + 16 * (row % 8) + byte / 16 * leading + byte % 16;
    return swizzle(start + row / 8 * stride + width * (row % 8) + byte);
  }

  uint32_t mn_major(uint32_t byte, uint32_t k) const {
    if (width == 16) return start + byte / 16 * stride + byte % 16 + 16 * (k % 8) + k / 8 * leading;
    return swizzle(start + byte / width * leading + byte % width + width * (k % 8) + k / 8 * stride);
  }
};

template <class Tile>
class Tiles : public testing::Test {};
template <Swizzle kSwizzle>
using Square = SharedTile<BFloat16, 128, 128, kSwizzle>;
using Modes = testing::Types<Square<Swizzle::kNone>, Square<Swizzle::k32>, Square<Swizzle::k64>, Square<Swizzle::k128>>;
TYPED_TEST_SUITE(Tiles, Modes);

constexpr uint32_t kAddress = 5 * 1024;

TYPED_TEST(Tiles, EachElementHasAPlaceOfItsOwn) {
  std::set<uint32_t> places;
  for (uint32_t n = 0; n < 128 * 128; ++n) places.insert(TypeParam::offset(n / 128, n % 128));
  EXPECT_EQ(places.size(), 128U * 128);
  EXPECT_EQ(*places.rbegin(), sizeof(TypeParam) - 2);
}

TYPED_TEST(Tiles, KMajorStepsReadTheRightElements) {
  for (int k = 0; k < 128; ++k) {
    const Fields step(KMajor<TypeParam>(kAddress, 64).at(k / kMmaK<Float16>));
    for (int row = 0; row < 64; ++row) {
      ASSERT_EQ(step.k_major(row, 2 * (k % kMmaK<Float16>)), kAddress + TypeParam::offset(64 + row, k));
    }
  }
}

TYPED_TEST(Tiles, MnMajorStepsReadTheRightElements) {
  for (int k = 0; k < 128; ++k) {
    const Fields step(MnMajor<TypeParam>(kAddress).at(k / kMmaK<Float16>));
    for (int column = 0; column < 128; ++column) {
      ASSERT_EQ(step.mn_major(2 * column, k % kMmaK<Float16>), kAddress + TypeParam::offset(k, column));
    }
  }
}

}  // namespace
}  // namespace anymask::tile
