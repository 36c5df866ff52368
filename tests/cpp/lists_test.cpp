// Unions and inverted lists, as the gather kernels rely on them.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <span>
#include <vector>

#include "anymask/anymask.h"
#include "attention/invert_lists.h"
#include "plan/layout.h"

namespace anymask::gather {
namespace {

constexpr int kBatch = 2, kQueries = 333, kKeys = 900, kEntries = 4, kWindow = 70;

/// `causal() & (indices(chosen, 1, size) | sliding_window(kWindow))`, united for so many heads to a token.
struct United {
  int size, heads;
  std::vector<int32_t> chosen = draw(size);
  Plan planned = plan(
      masks::causal() & (masks::indices({chosen.data(), DType::kInt32, {}, {kBatch, kQueries, kEntries}}, 1, size) |
                         masks::sliding_window(kWindow)),
      shape(kQueries), shape(kKeys));
  ListedMask mask = planned.layout().lists->view(planned.storage());
  Grouping grouping{{kBatch, {kQueries, kKeys}, {}}, 1, max(kMaxTokens / heads, 1)};
  Executor executor{Device::cpu(), {}};

  static Tensor shape(int64_t length) { return {nullptr, DType::kFloat32, Device::cpu(), {kBatch, 1, length, 1}}; }

  static std::vector<int32_t> draw(int size) {
    std::mt19937 random(0);
    std::vector<int32_t> entries(size_t{kBatch} * kQueries * kEntries);
    for (int32_t& entry : entries) entry = std::uniform_int_distribution(-1, kKeys / size + 1)(random);
    return entries;
  }

  Unions unite(Range which) {
    const Unions unions = allocate_unions(executor, {mask, grouping.tokens, kKeys}, grouping.tokens, which.size());
    unite_lists(executor, mask, grouping, heads, which.begin, unions);
    return unions;
  }

  bool sees(int batch, int query, int key) const {
    const int position = query + kKeys - kQueries;
    const auto list = chosen.begin() + int64_t{kEntries} * (batch * kQueries + query);
    return key <= position && (key > position - kWindow || std::count(list, list + kEntries, key / size) > 0);
  }

  /// How often each pair was met must be whether it is visible.
  void expect_each_once(const std::vector<int>& met) const {
    for (int pair = 0; pair < kBatch * kQueries * kKeys; ++pair)
      ASSERT_EQ(met[pair], sees(pair / kKeys / kQueries, pair / kKeys % kQueries, pair % kKeys)) << pair;
  }
};

TEST(Unions, HoldEachVisiblePairOnce) {
  for (const auto& [size, heads] : {std::pair{1, 128}, {1, 16}, {5, 1}, {64, 1}, {64, 12}, {192, 200}}) {
    United own{size, heads};
    const Unions unions = own.unite({0, static_cast<int>(own.grouping.count())});
    std::vector<int> met(size_t{kBatch} * kQueries * kKeys);
    for (int index = 0; index < unions.count; ++index) {
      const Union& united = unions.unions[index];
      ASSERT_LE(united.steps, unions.capacity);
      for (int place = 0; place < united.steps * kMaskTile; ++place) {
        const int step = place / kMaskTile, key = unions.key(index, step, place % kMaskTile);
        for (int token = 0; token < united.tokens.size(); ++token) {
          if ((unions.bits(index, step, token) >> place % kMaskTile & 1) == 0) continue;
          ASSERT_NE(key, kNoKey);
          ++met[(united.batch * kQueries + united.tokens.begin + token) * kKeys + key];
        }
      }
    }
    own.expect_each_once(met);
  }
}

TEST(InvertedLists, HoldEachVisiblePairOnceAlsoInParts) {
  for (const auto& [size, heads] : {std::pair{64, 1}, {64, 12}, {128, 64}, {192, 200}}) {
    United own{size, heads};
    std::vector<int> met(size_t{kBatch} * kQueries * kKeys);
    for (int part = 0; part < 3; ++part) {
      const Range which = Range{0, static_cast<int>(own.grouping.count())}.split(part, 3);
      const Unions unions = own.unite(which);
      const Inverter inverter(own.executor, own.grouping, unions, heads, UnionBounds(own.mask, 1, kKeys).steps);
      const InvertedLists inverted = inverter.invert(unions, which.begin);
      for (const InvertedList& list : std::span(inverted.lists, *inverted.count)) {
        const Union& first = unions.unions[list.first_union];
        for (const ListingToken token : std::span(inverted.tokens + list.tokens.begin, list.tokens.size())) {
          const int query = token.query;
          for (int n = 0; n < 2 * kMaskTile; ++n) {
            const int key = list.column * kMaskTile + n;
            const bool is_listed = (token.listed >> n / kMaskTile & 1) != 0;
            const KeyBits cut = first.cut_bits(key / kMaskTile, query - first.tokens.begin, is_listed);
            if (token.is_cut ? (cut >> n % kMaskTile & 1) == 0 : !is_listed) continue;
            ASSERT_TRUE(list.valid.contains(key));
            ++met[(first.batch * kQueries + query) * kKeys + key];
          }
        }
      }
    }
    own.expect_each_once(met);
  }
}

TEST(TransposedWindows, HoldExactlyTheQueriesThatSeeAPatchAndKeepTheirBound) {
  std::mt19937 random(0);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 3000; ++trial) {
    const int length = up_to(70), size = up_to(length), side = up_to(12);
    const auto edge = static_cast<mask::GridWindow::Edge>(up_to(3) - 1);
    const int left = edge == mask::GridWindow::Edge::kCausal ? size - 1 : size / 2;
    const mask::GridWindow window{1, length, left, size - 1 - left, edge, up_to(2) == 1 ? 1 : up_to(size)};
    mask::GridWindow transposed = window;
    transposed.is_transposed = true;
    for (int first = 0; first < length; first += side) {
      const Range keys{first, min(first + side, length)}, queries = transposed.around(keys, length);
      ASSERT_LE(queries.size(), transposed.most_around(side)) << "trial " << trial;
      for (int query = 0; query < length; ++query)
        ASSERT_EQ(queries.contains(query), !(window.around(query, length) & keys).empty()) << "trial " << trial;
    }
  }
}

}  // namespace
}  // namespace anymask::gather
