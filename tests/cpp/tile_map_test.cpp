// The two levels of a plan. Only very long sequences need the upper one, so these tests shrink the pool of supertiles.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "anymask/anymask.h"
#include "plan/planner.h"
#include "plan/tile_iterator.h"

namespace anymask::planning {
namespace {

constexpr int kQueries = 130 * kMaskTile + 7, kKeys = 163 * kMaskTile - 20, kBatch = 2;
constexpr int kAllSupertiles = 5 * 6;

struct Mapped {
  std::shared_ptr<void> storage;
  PlanView view;

  Mapped(const Mask& mask, int supertiles) {
    const LoweredMask lowered = lower_mask(mask, {kBatch, 1, 1, kQueries, kKeys}, {});
    Layout layout = make_layout(lowered);
    layout.supertiles = supertiles;
    layout.bytes = layout.divide(nullptr).bytes;
    Executor executor(Device::cpu(), {});
    storage = executor.allocate(layout.bytes);
    std::fill_n(static_cast<uint8_t*>(storage.get()), layout.bytes, 0xa5);
    build(executor, lowered, layout, storage.get());
    view = layout.divide(storage.get()).view;
  }
};

class Masks {
 public:
  explicit Masks(int seed) : random_(seed) {}

  Mask draw(int depth = 2) {  // NOLINT(misc-no-recursion)
    switch (between(depth > 0 ? 0 : 4, 10)) {
      case 0:
      case 1: return draw(depth - 1) & draw(depth - 1);
      case 2: return draw(depth - 1) | draw(depth - 1);
      case 3: return ~draw(depth - 1);
      case 4: return masks::causal() & draw(0);
      case 5: return masks::window(between(0, 6000), between(0, 3000));
      case 6: return masks::prefix(between(1, 5000));
      case 7: return masks::chunked(int64_t{kMaskTile} * between(1, 70));
      case 8: return masks::padding(ints({between(0, kKeys), kKeys}), ints({kQueries, between(0, kQueries)}));
      default: return masks::documents(ids());
    }
  }

 private:
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  /// Runs of any id, some of them -1.
  Tensor ids() {
    std::vector<int32_t> values;
    const int longest = between(0, 1) == 0 ? 300 : 7000, unit = between(0, 1) == 0 ? 1 : kMaskTile;
    while (std::ssize(values) < int64_t{kBatch} * kKeys)
      values.insert(values.end(), round_up(between(1, longest), unit), between(-1, 9));
    return {kept_.emplace_back(values).data(), DType::kInt32, Device::cpu(), {kBatch, kKeys}};
  }

  Tensor ints(const std::vector<int32_t>& values) {
    return {kept_.emplace_back(values).data(), DType::kInt32, Device::cpu(), {std::ssize(values)}};
  }

  std::mt19937 random_;
  std::vector<std::vector<int32_t>> kept_;
};

/// The work tiles of one side must between them yield each tile that is not empty, once.
template <Major kMajor>
void expect_work_covers_the_plan(const PlanView& plan, const HeadMask& head) {
  std::vector<int> visits(static_cast<size_t>(plan.rows) * plan.columns);
  for (int rank = 0; rank < plan.tile_index<kMajor>().work_tiles; ++rank) {
    const WorkTile work = plan.longest<kMajor>(head, rank);
    if (!work.exists()) continue;
    TileIterator<kMajor, 2> tiles(plan, 2 * work.tile);
    for (tiles.start(head, work.mask_tiles); !tiles.done();) {
      const auto tile = tiles.next(head);
      for (const int n : {0, 1}) {
        const int line = 2 * work.tile + n;
        if (tile.refs[n] == kEmptyRef) continue;
        ++visits.at(kMajor == Major::kQuery ? line * plan.columns + tile.index : tile.index * plan.columns + line);
      }
    }
  }
  for (int tile = 0; tile < plan.rows * plan.columns; ++tile)
    ASSERT_EQ(visits[tile], plan.mask_ref(head, tile / plan.columns, tile % plan.columns) == kEmptyRef ? 0 : 1);
}

void expect_the_same_pairs(const PlanView& plan, const PlanView& whole, const HeadMask& head) {
  for (int tile = 0; tile < plan.rows * plan.columns; ++tile) {
    const int row = tile / plan.columns, column = tile % plan.columns, thread = tile % kMaskTileWords;
    const MaskRef ref = plan.mask_ref(head, row, column), exact = whole.mask_ref(head, row, column);
    ASSERT_EQ(plan.word(head, row, column, ref, thread), whole.word(head, row, column, exact, thread));
    if (ref != kUnstoredRef && exact != kUnstoredRef) {
      ASSERT_EQ(std::min(ref, 0), std::min(exact, 0));
    }
    if (head.band.within(row, column).state() == kEmpty) {
      ASSERT_EQ(ref, kEmptyRef);
    }
  }
  const auto box = [&](const PlanView& own) {
    const auto [queries, keys] = own.valid_ranges(head.band, head.batch);
    return std::tuple(queries.begin, queries.end, keys.begin, keys.end);
  };
  EXPECT_EQ(box(plan), box(whole));
}

TEST(TileMap, ShowsTheSamePairsHoweverFewSupertilesItHolds) {
  for (int seed = 0; seed < 30; ++seed) {
    Masks masks(seed);
    const Mask mask = masks.draw();
    SCOPED_TRACE(to_string(mask));
    const Mapped whole(mask, kAllSupertiles), part(mask, seed % 3 == 0 ? kAllSupertiles - 1 : seed % 7);
    for (int batch = 0; batch < kBatch; ++batch) {
      const HeadMask head = whole.view.head_mask(batch, 0, 1);
      expect_the_same_pairs(part.view, whole.view, head);
      for (const PlanView& plan : {whole.view, part.view}) {
        expect_work_covers_the_plan<Major::kQuery>(plan, head);
        expect_work_covers_the_plan<Major::kKey>(plan, head);
      }
    }
  }
}

TEST(TileMap, ASupertileThatProvesEmptyOrFullTakesNoPlace) {
  std::vector<int32_t> ids(kKeys);
  for (int n = 0; n < kKeys; ++n) ids[n] = n / 500 * 7919 % 101;  // all different, and in no order
  const Mask documents = masks::documents({ids.data(), DType::kInt32, Device::cpu(), {kKeys}});
  const Mapped apart(documents, kAllSupertiles - 1), all(documents | ~documents, 0);
  EXPECT_EQ(apart.view.map.place(0, 3, 0), kEmptyRef);
  EXPECT_EQ(all.view.map.place(0, 3, 0), kFullRef);
}

/// Of causal documents.
size_t plan_bytes(int length, DType id_type = DType::kInt32) {
  const Tensor ids(nullptr, id_type, Device::cpu(), {1, length});
  return make_layout(lower_mask(masks::causal() & masks::documents(ids), {1, 32, 8, length, length}, {})).bytes;
}

TEST(TileMap, TenTimesTheTokensTakeAtMostTwelveTimesThePlan) {
  for (const int length : {10'000, 30'000, 100'000, 1'000'000, 5'000'000})
    EXPECT_LE(plan_bytes(10 * length), 12 * plan_bytes(length)) << length;
  // Only past 50M tokens does the upper level show, which has three bits for each supertile.
  EXPECT_LE(plan_bytes(100'000'000), 3'400'000'000U);
}

TEST(TileMap, AMillionTokensTakeAtMost40Megabytes) {
  constexpr int kLength = 1 << 20;
  const Mask sinks = masks::sliding_window(4096) | (masks::causal() & masks::prefix(4));
  EXPECT_LE(make_layout(lower_mask(sinks, {1, 32, 8, kLength, kLength}, {})).bytes, 40'000'000U);
  EXPECT_LE(plan_bytes(kLength, DType::kInt64), 40'000'000U);
}

}  // namespace
}  // namespace anymask::planning
