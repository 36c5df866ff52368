// A counting sort: count the tokens of each list, give each list its place, and then put the tokens there.
#include "attention/invert_lists.h"

#include "core/for_each.h"

namespace anymask::gather {
namespace {

constexpr int kKvTile = kMaskTilesPerTile * kMaskTile;

/// The rows of q in a range, which take 16 MB of L2 at head dim 128; and the most in a list.
constexpr int kRangeRows = 16384, kListRows = 2048;

/// Calls `Visit` with each KV tile of a union.
template <class Visit>
struct ForEachKvTile {
  using Workers = Team<kWarp>;
  Unions unions;
  Inverter::Tally* tallies;
  int first, unions_per_head, unions_per_range, kv_tiles;
  Visit visit;

  ANYMASK_HD void operator()(int64_t own_index) const {
    const auto index = static_cast<int>(own_index);
    const Union& own = unions.unions[index];
    const int range = index / unions_per_range + (first + index) / unions_per_head - first / unions_per_head;
    const auto kv_tile = [&](int step) { return unions.tile(index, step).column / kMaskTilesPerTile; };
    for (int step = Workers::rank(); step < own.steps; step += Workers::size()) {
      if (step > 0 && kv_tile(step - 1) == kv_tile(step)) continue;
      const Range steps{step, step + (step + 1 < own.steps && kv_tile(step + 1) == kv_tile(step) ? 2 : 1)};
      const UnitedTile &low = unions.tile(index, steps.begin), &high = unions.tile(index, steps.end - 1);
      TokenSet seeing;
      int count = 0;
      ANYMASK_UNROLL
      for (int word = 0; word < kMaxTokens / kWordBits; ++word)
        count += count_bits(seeing.words[word] = seen_by(own, low, word) | seen_by(own, high, word));
      if (count > 0) visit(tallies[int64_t{range} * kv_tiles + kv_tile(step)], index, own, low, high, seeing, count);
    }
  }

  /// A word of the set of tokens that see any of a mask tile.
  ANYMASK_HD static uint32_t seen_by(const Union& own, const UnitedTile& tile, int word) {
    if (!tile.is_cut) return tile.listed.words[word];
    uint32_t seeing = 0;
    ANYMASK_NO_UNROLL
    for (int token = word * kWordBits; token < min((word + 1) * kWordBits, own.tokens.size()); ++token)
      seeing |= uint32_t{own.cut_bits(tile.column, token, tile.listed.contains(token)) != 0} << token % kWordBits;
    return seeing;
  }
};

struct CountTokens {
  int unions;

  ANYMASK_HD void operator()(Inverter::Tally& tally, int index, const Union& own, const UnitedTile& low,
                             const UnitedTile& /*high*/, const TokenSet& /*seeing*/, int count) const {
    const Range valid = own.valid - low.column / kMaskTilesPerTile * kKvTile;
    atomic_add(&tally.tokens, count);
    atomic_max(&tally.unions_from_first, unions - index);
    atomic_max(&tally.keys_from_first, kKvTile - max(valid.begin, 0));
    atomic_max(&tally.keys_end, min(valid.end, kKvTile));
  }
};

/// Turns each count into the place of the list's next token.
struct PlaceLists {
  using Workers = Team<1>;
  Inverter::Tally* tallies;
  InvertedLists inverted;
  int* placed_tokens;
  int unions, kv_tiles, longest;

  ANYMASK_HD void operator()(int64_t index) const {
    Inverter::Tally& tally = tallies[index];
    if (tally.tokens == 0) return;
    const int kv_tile = static_cast<int>(index % kv_tiles), place = atomic_add(placed_tokens, tally.tokens);
    const int count = ceil_div(tally.tokens, longest);
    InvertedList* lists = inverted.lists + atomic_add(inverted.count, count);
    for (int n = 0; n < count; ++n) {
      lists[n] = {unions - tally.unions_from_first, kv_tile * kMaskTilesPerTile,
                  Range{0, tally.tokens}.split(n, count) + place,
                  Range{kKvTile - tally.keys_from_first, tally.keys_end} + kv_tile * kKvTile};
    }
    tally.tokens = place;
  }
};

struct PlaceTokens {
  ListingToken* tokens;

  ANYMASK_HD void operator()(Inverter::Tally& tally, int /*index*/, const Union& own, const UnitedTile& low,
                             const UnitedTile& high, const TokenSet& seeing, int count) const {
    ListingToken* to = tokens + atomic_add(&tally.tokens, count);
    ANYMASK_UNROLL
    for (int word = 0; word < kMaxTokens / kWordBits; ++word) {
      for (uint32_t left = seeing.words[word]; left != 0; left &= left - 1) {
        const int token = word * kWordBits + lowest_bit(left);
        const auto listed = [&](const UnitedTile& tile) {
          return uint32_t{tile.listed.contains(token)} << tile.column % 2;
        };
        *to++ = {static_cast<uint32_t>(own.tokens.begin + token), listed(low) | listed(high),
                 low.is_cut || high.is_cut};
      }
    }
  }
};

}  // namespace

Inverter::Inverter(Executor& executor, const Grouping& grouping, const Unions& unions, int heads, int columns_per_token)
    : executor_(executor),
      unions_per_head_(grouping.per_head),
      unions_per_range_(max(kRangeRows / (unions.tokens * heads), 1)),
      kv_tiles_(ceil_div(grouping.requests.bands.kv_len, kKvTile)),
      longest_(max(kListRows / heads, 1)) {
  const int64_t tokens = int64_t{unions.count} * unions.tokens * columns_per_token;
  tally_count_ = int64_t{kv_tiles_} * (unions.count / unions_per_range_ + unions.count / unions_per_head_ + 2);
  tallies_ = executor.scratch<Tally>(tally_count_ + 1);  // the last holds the counters
  auto* counters = reinterpret_cast<int*>(tallies_ + tally_count_);
  inverted_ = {
      executor.scratch<InvertedList>(min(tally_count_, int64_t{unions.count} * unions.capacity) + tokens / longest_),
      executor.scratch<ListingToken>(tokens), counters, counters + 1};
}

InvertedLists Inverter::invert(const Unions& unions, int first) const {
  const auto for_each_kv_tile = [&]<class Visit>(Visit visit) {
    for_each(executor_, unions.count,
             ForEachKvTile<Visit>{unions, tallies_, first, unions_per_head_, unions_per_range_, kv_tiles_, visit});
  };
  executor_.zero(tallies_, (tally_count_ + 1) * sizeof(Tally));
  for_each_kv_tile(CountTokens{unions.count});
  for_each(executor_, tally_count_,
           PlaceLists{tallies_, inverted_, inverted_.count + 2, unions.count, kv_tiles_, longest_});
  for_each_kv_tile(PlaceTokens{inverted_.tokens});
  return inverted_;
}

}  // namespace anymask::gather
