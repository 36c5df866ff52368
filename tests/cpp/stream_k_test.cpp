// The stream-K schedule of a decode call, which only a GPU runs in its even form.
#include "attention/stream_k.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

namespace anymask::decode {
namespace {

constexpr int kKvHeads = 4, kGroup = 3, kTileRows = 64, kBlocks = 132;

/// A causal call with these lengths, and all that its CTAs would do.
struct Dealt {
  std::vector<int> offsets, lengths;
  StreamK schedule{};
  std::vector<SplitTile> split_tiles;
  std::map<std::tuple<int, int, int>, std::vector<WorkTile>> by_tile;
  std::vector<int> tiles_by_cta;

  Dealt(const std::vector<int>& q_lens, std::vector<int> kv_lens, bool batch_invariant)
      : offsets{0}, lengths(std::move(kv_lens)) {
    for (const int count : q_lens) offsets.push_back(offsets.back() + count);
    const auto batch = static_cast<int>(lengths.size());
    const auto view = [](const std::vector<int>& values) {
      return View(Tensor(values.data(), DType::kInt32, {}, {std::ssize(values)}));
    };
    Problem problem{.batch_invariant = batch_invariant};
    DecodeParams& call = problem.call;
    call.attn.shape = {batch, kKvHeads * kGroup, kKvHeads, offsets.back(), 1 << 20};
    call.group = kGroup;
    call.requests = {batch, {offsets.back(), 1 << 20, view(lengths), {.right = 0}}, view(offsets)};
    schedule = StreamK::make(problem, kTileRows, kBlocks);
    split_tiles.resize(schedule.split_tile_count(call));
    schedule.split_tiles = split_tiles.data();
    const std::vector<Start> starts = find_starts(call, schedule);
    for (int cta = 0; cta < schedule.ctas(); ++cta) {
      tiles_by_cta.push_back(0);
      schedule.for_each_work_tile(call, cta, starts[cta], true, [&](const WorkTile& work) {
        by_tile[{work.tile.request.batch, work.tile.kv_head, work.tile.rows.begin}].push_back(work);
        tiles_by_cta.back() += work.iterations.size();
      });
    }
  }
};

void expect_whole_and_joined(const Dealt& dealt, const std::vector<WorkTile>& work_tiles, std::set<int>& splits) {
  int step = 0;
  for (const WorkTile& work : work_tiles) EXPECT_EQ(std::exchange(step, work.iterations.end), work.iterations.begin);
  EXPECT_EQ(step, work_tiles[0].kv_tiles.count());
  if (work_tiles.size() == 1) {
    EXPECT_EQ(work_tiles[0].split, WorkTile::kUnsplit);
    return;
  }
  for (const WorkTile& work : work_tiles) EXPECT_TRUE(splits.insert(work.split).second);
  const auto joins_them = [&](const SplitTile& split_tile) {
    return split_tile.splits.begin == work_tiles[0].split && split_tile.splits.end == work_tiles.back().split + 1 &&
           split_tile.splits.size() == std::ssize(work_tiles);
  };
  EXPECT_EQ(std::ranges::count_if(dealt.split_tiles, joins_them), 1);
  EXPECT_LT(work_tiles.back().split, std::ssize(dealt.split_tiles) * dealt.schedule.partials_per_tile());
}

TEST(StreamK, DealsEveryKvTileOnceAndCombinesEverySplit) {
  std::mt19937 random(0);  // NOLINT: the same cases each time
  for (int round = 0; round < 60; ++round) {
    std::vector<int> q_lens(1 + random() % 20), kv_lens(q_lens.size());
    for (int& count : q_lens) count = static_cast<int>(random() % (random() % 4 == 0 ? 400 : 4));
    for (int& count : kv_lens) count = static_cast<int>(random() % (random() % 4 == 0 ? 50000 : 300));
    const Dealt dealt(q_lens, kv_lens, round % 2 == 1);
    int tiles = 0;
    for (const int count : q_lens) tiles += kKvHeads * ceil_div(count * kGroup, kTileRows);
    EXPECT_EQ(std::ssize(dealt.by_tile), tiles);
    std::set<int> splits;
    for (const auto& [tile, work_tiles] : dealt.by_tile) expect_whole_and_joined(dealt, work_tiles, splits);
  }
}

TEST(StreamK, IsEvenHoweverUnevenTheRequests) {
  const Dealt dealt({1, 1, 1, 1}, {100, 500000, 3000, 64}, false);
  const int mean = kKvHeads * ceil_div(503164, kMaskTile) / kBlocks;
  EXPECT_LE(std::ranges::max(dealt.tiles_by_cta), mean + 2);
}

}  // namespace
}  // namespace anymask::decode
