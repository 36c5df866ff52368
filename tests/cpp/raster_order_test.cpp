#include "gpu/common/raster_order.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace anymask::gpu {
namespace {

// The backward kernel clears a head's sums of dQ when it has begun, and rounds them when it has ended.
TEST(RasterOrder, EachWorkTileComesOnceAndBetweenItsHeadsBeginningAndEnd) {
  std::mt19937 random(0);
  const auto draw = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  for (int trial = 0; trial < 200; ++trial) {
    const int batch = draw(1, 5), heads = draw(1, 9), ranks = draw(1, 12);
    const RasterOrder order(batch, heads, ranks, draw(1, 7), draw(0, 60));
    ASSERT_EQ(order.work_count(), batch * heads * ranks);
    std::set<int> items;
    for (int work_index = 0; work_index < order.work_count(); ++work_index) {
      const RasterOrder::Place place = order.at(work_index);
      const int batch_head = place.batch * heads + place.head;
      ASSERT_TRUE(place.batch < batch && place.head < heads && place.rank < ranks);
      ASSERT_TRUE(items.insert(batch_head * ranks + place.rank).second);
      ASSERT_LE(order.heads_ended(work_index), batch_head);
      ASSERT_LT(batch_head, order.heads_begun(work_index));
      ASSERT_LE(order.heads_ended(work_index), order.heads_ended(work_index + 1));
      ASSERT_LE(order.heads_begun(work_index), order.heads_begun(work_index + 1));
    }
    ASSERT_EQ(order.heads_begun(order.work_count() + 1000), batch * heads);
  }
}

}  // namespace
}  // namespace anymask::gpu
