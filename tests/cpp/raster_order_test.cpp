#include "gpu/common/raster_order.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace anymask::gpu {
namespace {

// The backward kernel clears a head's sums of dQ when it has begun, and rounds them when it has ended.
TEST(WorkOrder, EachItemComesOnceAndBetweenItsHeadsBeginningAndEnd) {
  std::mt19937 random(0);
  const auto draw = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  for (int trial = 0; trial < 200; ++trial) {
    const int batch = draw(1, 5), heads = draw(1, 9), ranks = draw(1, 12);
    const WorkOrder order(batch, heads, ranks, draw(1, 7), draw(0, 60));
    ASSERT_EQ(order.tickets(), batch * heads * ranks);
    std::set<int> items;
    for (int ticket = 0; ticket < order.tickets(); ++ticket) {
      const WorkOrder::Place place = order.at(ticket);
      const int unit = place.batch * heads + place.head;
      ASSERT_TRUE(place.batch < batch && place.head < heads && place.rank < ranks);
      ASSERT_TRUE(items.insert(unit * ranks + place.rank).second);
      ASSERT_LE(order.units_ended(ticket), unit);
      ASSERT_LT(unit, order.units_begun(ticket));
      ASSERT_LE(order.units_ended(ticket), order.units_ended(ticket + 1));
      ASSERT_LE(order.units_begun(ticket), order.units_begun(ticket + 1));
    }
    ASSERT_EQ(order.units_begun(order.tickets() + 1000), batch * heads);
  }
}

}  // namespace
}  // namespace anymask::gpu
