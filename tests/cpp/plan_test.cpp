// The format of a plan, as kernels rely on it.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <vector>

#include "anymask/anymask.h"
#include "plan/layout.h"
#include "plan/tile_iterator.h"

namespace anymask::planning {
namespace {

Tensor ints(const std::vector<int32_t>& values) {
  return {values.data(), DType::kInt32, Device::cpu(), {std::ssize(values)}};
}

struct Planned {
  Plan plan;
  PlanView view = plan.layout().divide(plan.storage()).view;
  HeadMask head = view.head_mask(0, 0, 1);

  Planned(const Mask& mask, int64_t length) : plan(anymask::plan(mask, shape(length), shape(length))) {}
  static Tensor shape(int64_t length) { return {nullptr, DType::kFloat32, Device::cpu(), {1, 1, length, 1}}; }
  int mask_ref(int row, int column) const { return view.mask_ref(head, row, column); }
};

TEST(MaskTile, WordsAndBitsAreInAccumulatorOrder) {
  EXPECT_EQ(word_of(17, 34), 37);
  EXPECT_EQ(bit_of(17, 34), 16);
  for (int pair = 0; pair < kMaskTile * kMaskTile; ++pair) {
    const int row = pair / kMaskTile, column = pair % kMaskTile;
    ASSERT_EQ(fragment_row(word_of(row, column), bit_of(row, column)), row);
    ASSERT_EQ(fragment_column(word_of(row, column), bit_of(row, column)), column);
  }
}

TEST(Band, StatesAndWordsMatchThePairsFromBothSides) {
  std::mt19937 random(0);
  const auto draw = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  for (int trial = 0; trial < 300; ++trial) {
    const int lowest = draw(-200, 130), row = draw(0, 2), column = draw(0, 2);
    const Band band{{lowest, lowest + draw(1, 300)}, draw(0, 260), draw(0, 260)};
    const int ref = band.within(row, column).as_ref();
    ASSERT_TRUE(is_band_ref(ref));
    const Band tile = Band::of_ref(ref);
    int visible = 0;
    for (int pair = 0; pair < kMaskTile * kMaskTile; ++pair) {
      const int r = pair / kMaskTile, c = pair % kMaskTile, i = row * kMaskTile + r, j = column * kMaskTile + c;
      const bool seen = i < band.rows && j < band.columns && band.diagonals.contains(j - i);
      visible += seen ? 1 : 0;
      ASSERT_EQ(tile.word(word_of(r, c)) >> bit_of(r, c) & 1, seen);
      ASSERT_EQ(tile.seen_from<Major::kKey>().word(word_of(c, r)) >> bit_of(c, r) & 1, seen);
    }
    ASSERT_EQ(band.within(row, column).state(), visible == 0                       ? kEmpty
                                                : visible == kMaskTile * kMaskTile ? kFull
                                                                                   : kPartial);
  }
}

TEST(Plan, ABandHasNoStorage) {
  EXPECT_EQ(Planned(masks::causal() & masks::sliding_window(100) & masks::prefix(5000), 1 << 20).plan.bytes(), 0U);
}

TEST(Plan, AnUndecidedTileThatProvesEmptyOrFullTakesNoPlaceInThePool) {
  const Planned planned(masks::prefix(10) | ~masks::prefix(10), 256);
  EXPECT_EQ(planned.mask_ref(1, 0), kFullRef);
  EXPECT_EQ(*planned.view.partial_tiles, 0U);
}

constexpr int kManyTiles = 130;

/// Checks some pairs of every mask tile and of its transpose, and gives the number of tiles that are unstored.
int check_documents(std::vector<int32_t> ids) {
  const std::vector<int32_t> given = ids;
  const Planned planned(masks::documents(ints(ids)), kManyTiles * kMaskTile);
  std::ranges::fill(ids, 0);  // the plan is a snapshot, also for the tiles that it computes later

  int unstored = 0, wrong = 0;
  for (int tile = 0; tile < kManyTiles * kManyTiles; ++tile) {
    const int row = tile / kManyTiles, column = tile % kManyTiles, thread = tile % kMaskTileWords;
    const MaskRef ref = planned.mask_ref(row, column);
    unstored += ref == kUnstoredRef ? 1 : 0;
    const uint32_t word = planned.view.word(planned.head, row, column, ref, thread);
    const uint32_t transposed = planned.view.evaluate<Major::kKey>(planned.head, row, column, kUnstoredRef, thread);
    const auto visible = [&](int i, int j) -> uint32_t {
      return given[row * kMaskTile + i] >= 0 && given[row * kMaskTile + i] == given[column * kMaskTile + j] ? 1 : 0;
    };
    for (int n = 0; n < kWordBits; ++n) {
      const int down = fragment_row(thread, n), across = fragment_column(thread, n);
      wrong += (word >> n & 1) != visible(down, across) || (transposed >> n & 1) != visible(across, down) ? 1 : 0;
    }
  }
  EXPECT_EQ(wrong, 0);
  return unstored;
}

TEST(Plan, EveryTileMayBePartialAndDifferent) {
  std::mt19937 random(0);
  // Ids that lie within a byte of each other, that just do not, and that are far apart.
  for (const int spacing : {21, 22, 100000}) {
    std::vector<int32_t> ids(size_t{kManyTiles} * kMaskTile);
    for (int32_t& id : ids) id = (static_cast<int>(random() % 8) - 1) * spacing;
    EXPECT_GT(check_documents(ids), kManyTiles * kManyTiles / 2);
  }
}

TEST(Plan, EqualTilesShareTheirBits) {
  std::vector<int32_t> ids(size_t{kManyTiles} * kMaskTile);
  for (int n = 0; n < std::ssize(ids); ++n) ids[n] = n % 7;
  EXPECT_EQ(check_documents(ids), 0);
}

TEST(Plan, TheValidRangesAreTheBoxOfVisiblePairs) {
  const std::vector<int32_t> q_offsets = {70, 75, 201}, kv_offsets = {3, 100, 131};
  const Planned planned(masks::ragged(ints(q_offsets), ints(kv_offsets)), 300);
  const ValidRanges valid_ranges = planned.view.valid_ranges(planned.head.band, 0);
  EXPECT_EQ(std::tuple(valid_ranges.queries.begin, valid_ranges.queries.end), std::tuple(70, 201));
  EXPECT_EQ(std::tuple(valid_ranges.keys.begin, valid_ranges.keys.end), std::tuple(3, 131));
}

TEST(Plan, AKeyThatEveryQuerySeesIsSplit) {
  const Planned planned(masks::sliding_window(128) | masks::prefix(4), 256 * kMaskTile);
  const TileIndex& side = planned.view.tile_index<Major::kKey>();
  int next_row = 0, longest = 0;
  for (int rank = 0; rank < side.work_tiles; ++rank) {
    const WorkTile work = side.in_order[rank];
    longest = std::max(longest, work.mask_tiles.size());
    if (!work.exists() || work.tile != 0) continue;
    EXPECT_EQ(work.mask_tiles.begin, next_row);
    next_row = work.mask_tiles.end;
  }
  EXPECT_EQ(next_row, 256);
  EXPECT_LE(longest, 16);
}

TEST(Plan, TilesRunLongestFirst) {
  std::vector<int32_t> ids(4096);
  for (int n = 0; n < 4096; ++n) ids[n] = n < 500 ? 0 : n < 3000 ? 1 : 2;
  const Planned planned(masks::causal() & masks::documents(ints(ids)), 4096);
  const TileIndex& side = planned.view.tile_index<Major::kQuery>();
  std::vector<int> tiles, lengths;
  for (int rank = 0; rank < side.work_tiles; ++rank) {
    tiles.push_back(side.longest_first[rank].tile);
    lengths.push_back(side.ranges[tiles.back()].length);
  }
  EXPECT_TRUE(std::is_sorted(lengths.rbegin(), lengths.rend()));
  std::sort(tiles.begin(), tiles.end());
  EXPECT_EQ(std::adjacent_find(tiles.begin(), tiles.end()), tiles.end());
}

template <Major kMajor>
void expect_every_tile_once(const Planned& planned, int first_line, int across) {
  TileIterator<kMajor, 2> tiles(planned.view, first_line, planned.head);
  for (int index = across - 1; index >= 0; --index) {
    const auto ref = [&](int line) {
      return kMajor == Major::kQuery ? planned.mask_ref(line, index) : planned.mask_ref(index, line);
    };
    if (ref(first_line) == kEmptyRef && ref(first_line + 1) == kEmptyRef) continue;
    ASSERT_FALSE(tiles.done());
    const auto tile = tiles.next(planned.head);
    ASSERT_EQ(std::tuple(tile.index, tile.refs[0], tile.refs[1]),
              std::tuple(index, ref(first_line), ref(first_line + 1)));
  }
  EXPECT_TRUE(tiles.done());
}

TEST(TileIterator, YieldsEveryTileThatIsNotEmptyFromLastToFirst) {
  constexpr int kTiles = 201, kLength = kTiles * kMaskTile - 9;
  std::mt19937 random(0);
  std::vector<int32_t> ids(kLength);
  for (int n = 0; n < kLength; ++n)
    ids[n] = n > 0 && random() % 200 != 0 ? ids[n - 1] : static_cast<int>(random() % 40);
  for (const Mask& mask : {masks::window(300, 70), masks::sliding_window(100) | masks::prefix(4),
                           masks::causal() & masks::documents(ints(ids))}) {
    const Planned planned(mask, kLength);
    for (int line = 0; line < kTiles; line += 2) {
      expect_every_tile_once<Major::kQuery>(planned, line, kTiles);
      expect_every_tile_once<Major::kKey>(planned, line, kTiles);
    }
  }
}

Layout layout_of(const Mask& mask, int length) { return make_layout(lower_mask(mask, {1, 1, 1, length, length}, {})); }

TEST(TokenPermutation, AreChosenForANeighbourhoodAloneAndOnlyWhereTheyHelp) {
  const Mask near = masks::neighborhood({32, 128}, {4, 4});
  EXPECT_EQ(layout_of(near, 4096).permutation.width(), 128);
  EXPECT_EQ(layout_of(masks::neighborhood({2, 12, 80}, {0, 4, 2}), 1920).permutation.width(), 80);
  for (const Mask& other : {~near, near & masks::causal(), near & masks::prefix(9), near | masks::prefix(9),
                            masks::neighborhood({32, 128}, {0, 128}), masks::neighborhood({4, 1024}, {1, 1}),
                            masks::neighborhood({1024, 4}, {1, 1}), masks::neighborhood({4096}, {4})}) {
    EXPECT_FALSE(layout_of(other, 4096).permutation) << to_string(other);
  }
}

TEST(TokenPermutation, ShowTheSamePairsInFewerTiles) {
  constexpr int kHeight = 24, kWidth = 72, kLength = kHeight * kWidth;
  const Planned given(masks::neighborhood({kHeight, kWidth}, {5, 3}), kLength);
  const PlanView view = given.plan.layout().divide(given.plan.storage(), TokenOrder::kAny).view;
  std::vector<int> tokens;
  int saved = 0;
  for (int i = 0; i < kLength; ++i) {
    const int query = tokens.emplace_back(view.permutation.token(i));
    for (int j = 0; j < kLength; ++j) {
      const int key = view.permutation.token(j), row = i / kMaskTile, column = j / kMaskTile, r = i % kMaskTile,
                c = j % kMaskTile;
      const int ref = view.mask_ref(given.head, row, column);
      ASSERT_EQ(view.word(given.head, row, column, ref, word_of(r, c)) >> bit_of(r, c) & 1,
                std::abs(query / kWidth - key / kWidth) <= 5 && std::abs(query % kWidth - key % kWidth) <= 3);
      if (r == 0 && c == 0) saved += int{ref == kEmptyRef} - int{given.mask_ref(row, column) == kEmptyRef};
    }
  }
  std::sort(tokens.begin(), tokens.end());
  for (int i = 0; i < kLength; ++i) ASSERT_EQ(tokens[i], i);
  EXPECT_GT(saved, 100);
}

}  // namespace
}  // namespace anymask::planning
