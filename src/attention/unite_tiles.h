// The pass that makes a union of mask tiles (plan/unions.h).
#pragma once

#include "attention/list_sources.h"

namespace anymask::gather {

struct UniteTiles : Sources<BandPart> {
  using Workers = Team<kWarp>;
  using Set = planning::RankedSet<Workers, 256>;
  /// Rows of the Q tile for each token.
  Divisor heads;

  struct Shared {
    Set set;
    int64_t lists[kMaxTokens];
    /// Of each list.
    Range tokens[kMaxTokens], reach[kMaxTokens];
  };

  ANYMASK_HD void operator()(int64_t own_index) const {
    ANYMASK_TEAM_SHARED alignas(16) std::byte memory[kPassThreads / kWarp][sizeof(Shared)];
    auto& shared = reinterpret_cast<Shared&>(memory[Workers::number()]);
    const auto index = static_cast<int>(own_index);
    const Place at = grouping.at(first_union + index);
    const auto from_first_token = [&](const planning::Band& band) {
      return planning::Band{band.diagonals + at.tokens.begin, band.rows - at.tokens.begin, band.columns};
    };
    Union own = described(at, 0, 0, {});
    own.within = from_first_token(within.band(at));
    if (has_beside) own.beside = from_first_token(beside.band(at));

    const Range tokens{0, at.tokens.size()};
    const int first_list = own.tokens.begin / q_size,
              count = tokens.empty() ? 0 : (own.tokens.end - 1) / q_size + 1 - first_list;
    Workers::sync();
    for (int n = Workers::rank(); n < count; n += Workers::size()) {
      const int first = (first_list + n) * q_size - own.tokens.begin;
      shared.tokens[n] = {max(first, 0), static_cast<int>(min<int64_t>(int64_t{first} + q_size, tokens.end))};
      shared.lists[n] = list_of(at, at.tokens.begin + shared.tokens[n].begin);
      shared.reach[n] = own.within.seen_by(shared.tokens[n]);
    }
    const int columns = tokens.empty() ? 0 : ceil_div(at.request.kv_len, kMaskTile);
    for (int first = 0; first < columns; first += Set::kWindow) {
      const Range window{first, min(first + Set::kWindow, columns)};
      const auto for_each_run = [&](auto visit) {
        for_each_entry<Workers>({0, count}, shared.lists, at.request.kv_len, [&](int list, Range keys) {
          const Range run = mask_tiles_of(keys & shared.reach[list]) & window;
          if (!run.empty()) visit(list, run);
        });
      };
      shared.set.clear(window);
      for_each_run([&](int /*list*/, Range run) { shared.set.insert(window, run); });
      const Range unlisted = mask_tiles_of(own.beside.seen_by(tokens)) & window;
      if (Workers::leads() && !unlisted.empty()) shared.set.insert(window, unlisted);
      own.size += shared.set.rank_members(window, own.size,
                                          [&](int step, int column) { unions.tile(index, step) = {{}, column}; });
      Workers::sync();
      for_each_run([&](int list, Range run) {
        const Range steps = shared.set.ranks(window, run);
        for (int step = steps.begin; step < steps.end; ++step)
          planning::set_bits(unions.tile(index, step).listed.words, shared.tokens[list]);
      });
    }
    Workers::sync();

    Hull valid;
    TokenSet seeing{};
    // The few tiles that a band cuts are looked at token by token, so the whole team takes each of those.
    for (int first = 0; first < own.size; first += Workers::size()) {
      const int step = first + Workers::rank();
      const bool is_cut = step < own.size && cuts(own, unions.tile(index, step));
      if (step < own.size && !is_cut) judge<false>(own, unions.tile(index, step), valid, seeing);
      for (uint32_t left = Workers::bit_or(uint32_t{is_cut} << Workers::rank()); left != 0; left &= left - 1)
        judge<true>(own, unions.tile(index, first + lowest_bit(left)), valid, seeing);
    }
    ANYMASK_UNROLL
    for (int word = 0; word < kMaxTokens / kWordBits; ++word)
      own.seeing.words[word] = Workers::bit_or(seeing.words[word]);
    own.valid = valid.of_team<Workers>(), own.steps = own.size;
    if (Workers::leads()) unions.unions[index] = own;
  }

  /// Whether a band passes through a tile. One that lies wholly inside `beside` counts as listed by every token.
  ANYMASK_HD static bool cuts(const Union& own, UnitedTile& tile) {
    const int tokens = own.tokens.size();
    const Range keys = tokens_of(tile.column);
    const auto shows_all = [&](const planning::Band& band) {
      return (band.seen_by({0, 1}) & band.seen_by({tokens - 1, tokens}) & keys).size() == kMaskTile;
    };
    if (!shows_all(own.beside)) return !shows_all(own.within) || !(own.beside.seen_by({0, tokens}) & keys).empty();
    ANYMASK_UNROLL
    for (int word = 0; word < kMaxTokens / kWordBits; ++word)
      tile.listed.words[word] = low_bits(clamp(tokens - word * kWordBits, 0, kWordBits));
    return false;
  }

  /// Finds a tile's states, and adds what it shows to `valid` and `seeing`.
  template <bool kIsCut>
  ANYMASK_HD void judge(const Union& own, UnitedTile& tile, Hull& valid, TokenSet& seeing) const {
    const int tokens = own.tokens.size();
    const Range keys = tokens_of(tile.column);
    KeyBits some[kMaxTokens / kMaskTile] = {}, all[kMaxTokens / kMaskTile] = {};  // a bit for each token
    ANYMASK_UNROLL
    for (int half = 0; half < kMaxTokens / kMaskTile; ++half) {
      const KeyBits listed = KeyBits{tile.listed.words[2 * half + 1]} << kWordBits | tile.listed.words[2 * half];
      if (!kIsCut) some[half] = all[half] = listed;
      for (int n = Workers::rank(); kIsCut && n < min(kMaskTile, tokens - half * kMaskTile); n += Workers::size()) {
        const int token = half * kMaskTile + n;
        const Range of_list = (listed >> n & 1) != 0 ? own.within.seen_by({token, token + 1}) & keys : Range{};
        const Range other = own.beside.seen_by({token, token + 1}) & keys;
        valid.add(of_list), valid.add(other);
        some[half] |= KeyBits{!of_list.empty() || !other.empty()} << n;
        all[half] |= KeyBits{max(of_list.size(), other.size()) == kMaskTile} << n;
      }
      if (kIsCut && half * kMaskTile < tokens)
        some[half] = Workers::bit_or(some[half]), all[half] = Workers::bit_or(all[half]);
      seeing.words[2 * half] |= static_cast<uint32_t>(some[half]);
      seeing.words[2 * half + 1] |= static_cast<uint32_t>(some[half] >> kWordBits);
    }
    if (!kIsCut) valid.add(keys);
    if (kIsCut && !Workers::leads()) return;
    tile.is_cut = kIsCut;
    ANYMASK_UNROLL
    for (int rows = 0; rows < kMaskTilesPerTile; ++rows) {
      // Rows past the last token stand for it.
      const Range which{min(rows * kMaskTile / heads, tokens - 1),
                        min(((rows + 1) * kMaskTile - 1) / heads + 1, tokens)};
      const KeyBits low = bits_of(which, 0), high = bits_of(which, 1);
      const bool is_empty = ((some[0] & low) | (some[1] & high)) == 0 || rows * kMaskTile >= tokens * heads;
      tile.states[rows] = is_empty ? kEmpty : ((~all[0] & low) | (~all[1] & high)) == 0 ? kFull : kPartial;
    }
  }
};

}  // namespace anymask::gather
