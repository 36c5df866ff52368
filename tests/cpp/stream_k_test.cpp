// The schedule of a serving call, which only a GPU runs in its even form.
#include "attention/stream_k.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

namespace anymask::serving {
namespace {

constexpr int kKvHeads = 4, kGroup = 3, kTileRows = 64, kBlocks = 132;

/// A causal call with these lengths, and all that its blocks would do.
struct Dealt {
  std::vector<int> offsets, lengths;
  Schedule schedule{};
  std::vector<Cut> cuts;
  std::map<std::tuple<int, int, int>, std::vector<Item>> by_tile;
  std::vector<int> cells_by_block;

  Dealt(const std::vector<int>& q_lens, std::vector<int> kv_lens, bool batch_invariant)
      : offsets{0}, lengths(std::move(kv_lens)) {
    for (const int count : q_lens) offsets.push_back(offsets.back() + count);
    const auto batch = static_cast<int>(lengths.size());
    const auto view = [](const std::vector<int>& values) {
      return View(Tensor(values.data(), DType::kInt32, {}, {std::ssize(values)}));
    };
    Problem problem{.batch_invariant = batch_invariant};
    Scene& scene = problem.scene;
    scene.setting.shape = {batch, kKvHeads * kGroup, kKvHeads, offsets.back(), 1 << 20};
    scene.group = kGroup;
    scene.requests = {batch, {offsets.back(), 1 << 20, view(lengths), {.right = 0}}, view(offsets)};
    schedule = Schedule::make(problem, kTileRows, kBlocks);
    cuts.resize(schedule.cut_count(scene));
    schedule.cuts = cuts.data();
    const std::vector<Start> starts = find_starts(scene, schedule);
    for (int block = 0; block < schedule.blocks(); ++block) {
      cells_by_block.push_back(0);
      schedule.for_each_item(scene, block, starts[block], true, [&](const Item& item) {
        by_tile[{item.tile.request.batch, item.tile.kv_head, item.tile.rows.begin}].push_back(item);
        cells_by_block.back() += item.steps.size();
      });
    }
  }
};

void expect_whole_and_joined(const Dealt& dealt, const std::vector<Item>& items, std::set<int>& parts) {
  int step = 0;
  for (const Item& item : items) EXPECT_EQ(std::exchange(step, item.steps.end), item.steps.begin);
  EXPECT_EQ(step, items[0].cells.count());
  if (items.size() == 1) {
    EXPECT_EQ(items[0].part, Item::kWhole);
    return;
  }
  for (const Item& item : items) EXPECT_TRUE(parts.insert(item.part).second);
  const auto joins_them = [&](const Cut& cut) {
    return cut.parts.begin == items[0].part && cut.parts.end == items.back().part + 1 &&
           cut.parts.size() == std::ssize(items);
  };
  EXPECT_EQ(std::ranges::count_if(dealt.cuts, joins_them), 1);
  EXPECT_LT(items.back().part, std::ssize(dealt.cuts) * dealt.schedule.parts_per_cut());
}

TEST(Schedule, DealsEveryCellOnceAndJoinsEveryPart) {
  std::mt19937 random(0);  // NOLINT: the same cases each time
  for (int round = 0; round < 60; ++round) {
    std::vector<int> q_lens(1 + random() % 20), kv_lens(q_lens.size());
    for (int& count : q_lens) count = static_cast<int>(random() % (random() % 4 == 0 ? 400 : 4));
    for (int& count : kv_lens) count = static_cast<int>(random() % (random() % 4 == 0 ? 50000 : 300));
    const Dealt dealt(q_lens, kv_lens, round % 2 == 1);
    int tiles = 0;
    for (const int count : q_lens) tiles += kKvHeads * ceil_div(count * kGroup, kTileRows);
    EXPECT_EQ(std::ssize(dealt.by_tile), tiles);
    std::set<int> parts;
    for (const auto& [tile, items] : dealt.by_tile) expect_whole_and_joined(dealt, items, parts);
  }
}

TEST(Schedule, IsEvenHoweverUnevenTheRequests) {
  const Dealt dealt({1, 1, 1, 1}, {100, 500000, 3000, 64}, false);
  const int mean = kKvHeads * ceil_div(503164, kCell) / kBlocks;
  EXPECT_LE(std::ranges::max(dealt.cells_by_block), mean + 2);
}

}  // namespace
}  // namespace anymask::serving
