// A team makes a union in two readings of its lists. The first marks their entries in a bitmap, whose members are the
// union. The second looks up each entry's rank there, and sets that bit for the entry's token.
#include "attention/unite_lists.h"

#include "plan/ranked_set.h"

namespace anymask::gather {
namespace {

using decode::bits_of;
using Place = Grouping::Place;

// The other parts of the mask. `reach` bounds the keys that a token sees, and `bits` picks them from some within that
// reach, all in one mask tile.

struct BandPart {
  planning::Bands bands;

  ANYMASK_HD planning::Band band(const Place& at) const {
    return bands.of(at.request.batch, at.request.q_len, at.request.kv_len);
  }

  ANYMASK_HD Range reach(const Place& at, int token) const { return band(at).seen_by({token, token + 1}); }
};

struct PlannedPart {
  planning::PlanView plan;
  int mask_heads;

  ANYMASK_HD int head(const Place& at) const { return plan.mask_head(at.request.batch, at.mask_head, mask_heads); }

  ANYMASK_HD Range reach(const Place& at, int token) const {
    const Range in_band = plan.bands.of(at.request.batch).seen_by({token, token + 1});
    if (!plan.is_planned()) return in_band;
    const planning::TileIndex& index = plan.tile_index<Major::kQuery>();
    const Range visited = index.ranges[int64_t{head(at)} * index.tiles + token / kMaxTokens].mask_tiles;
    return in_band & tokens_of(visited.begin, visited.size());
  }

  ANYMASK_HD KeyBits bits(const Place& at, int token, int column, Range keys) const {
    const MaskRef ref = plan.is_planned() ? plan.planned_ref(head(at), token / kMaskTile, column) : kFullRef;
    if (ref != kUnstoredRef) return plan.row_bits(ref, token % kMaskTile) & bits_of(keys, column);
    KeyBits visible = 0;
    for (int key = keys.begin; key < keys.end; ++key)
      visible |= KeyBits{plan.program.shows(head(at), token, key)} << key % kMaskTile;
    return visible;
  }
};

struct PagedPart : DirectPart {
  ANYMASK_HD static mask::Token query(const Place& at, int token) {
    return {at.request.batch, 0, 1, token, at.request.q_len, at.request.kv_len};
  }

  ANYMASK_HD Range reach(const Place& at, int token) const {
    const Range in_band = BandPart{bands}.reach(at, token);
    return mask.empty() ? in_band : in_band & mask.bounds(query(at, token), query(at, token)).outer;
  }

  ANYMASK_HD KeyBits bits(const Place& at, int token, int column, Range keys) const {
    return (mask.empty() ? ~KeyBits{0} : mask.bits(query(at, token), column)) & bits_of(keys, column);
  }
};

/// The least range that holds those of all the team's threads.
struct Hull {
  Range own{INT32_MAX, 0};

  ANYMASK_HD void add(Range more) {
    if (!more.empty()) own = {min(own.begin, more.begin), max(own.end, more.end)};
  }

  template <class Workers>
  ANYMASK_HD Range of_team() const {
    const int end = Workers::max(own.end);
    return {min(Workers::min(own.begin), end), end};
  }
};

/// What both kinds of union are made from.
template <class Part>
struct Sources {
  Unions unions;
  Grouping grouping;
  int first_union;
  mask::Lists lists;
  Divisor entries, q_size;
  bool has_beside;
  Part within, beside;

  /// The offset in `chosen` of a token's list.
  ANYMASK_HD int64_t list_of(const Place& at, int token) const {
    const int head = at.mask_head / (grouping.mask_heads / lists.heads);
    return lists.chosen.offset(at.request.batch, head, (at.request.origin + token) / q_size);
  }

  /// Calls `visit(list, keys)` for the entries of some lists, which start at `offsets`.
  template <class Workers, class Visit>
  ANYMASK_HD void for_each_entry(Range some, const int64_t* offsets, int kv_len, Visit visit) const {
    constexpr int kInFlight = std::is_same_v<Part, BandPart> ? 4 : 1;
    const int end = some.end * lists.entries;
    ANYMASK_NO_UNROLL
    for (int first = some.begin * lists.entries + Workers::rank(); first < end; first += kInFlight * Workers::size()) {
      int list[kInFlight];
      Range keys[kInFlight];
      ANYMASK_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        const int flat = min(first + n * Workers::size(), end - 1);  // the last entry again does no harm
        list[n] = flat / entries;
        keys[n] = lists.keys(offsets[list[n]] + flat % entries * lists.chosen.strides[3], kv_len);
      }
      ANYMASK_UNROLL
      for (int n = 0; n < kInFlight; ++n) visit(list[n], keys[n]);
    }
  }

  ANYMASK_HD static Union described(const Place& at, int size, int steps, const TokenSet& seeing) {
    const decode::Request& own = at.request;
    return {own.batch, own.entry, at.mask_head, own.kv_len - own.q_len - own.origin, at.tokens + own.origin,
            size,      steps,     seeing};
  }
};

template <class Part, int kThreads>
struct UniteKeys : Sources<Part> {
  using Workers = Team<kThreads>;
  using Set = planning::RankedSet<Workers>;
  static constexpr int kRowWords = Set::kWords + 1;

  struct Shared {
    Set set;
    union {
      /// The bits of as many tokens as fit.
      uint32_t rows[kRowWords];
      /// A window's first keys, counted from its start. From here they are written coalesced.
      uint16_t staged[2 * kRowWords];
    };
    int64_t lists[kMaxTokens];
    Range within[kMaxTokens], beside[kMaxTokens];
    TokenSet seeing;
  };

  ANYMASK_HD void operator()(int64_t own_index) const {
    ANYMASK_TEAM_SHARED alignas(16) std::byte memory[sizeof(Shared)];
    auto& shared = reinterpret_cast<Shared&>(memory);
    const auto index = static_cast<int>(own_index);
    const Place at = this->grouping.at(this->first_union + index);
    const int tokens = at.tokens.size();
    Workers::sync();
    Hull hull;
    for (int n = Workers::rank(); n < tokens; n += Workers::size()) {
      const int token = at.tokens.begin + n;
      shared.lists[n] = this->list_of(at, token);
      hull.add(shared.within[n] = this->lists.entries > 0 ? this->within.reach(at, token) : Range{});
      hull.add(shared.beside[n] = this->has_beside ? this->beside.reach(at, token) : Range{});
    }
    if (Workers::leads()) shared.seeing = {};
    const Range all = hull.of_team<Workers>();

    int size = 0, *keys = this->unions.keys_of(index);
    for (int first = all.begin; first < all.end; first += Set::kWindow) {
      const Range window = Range{first, first + Set::kWindow} & all;
      shared.set.clear(window);
      for_each_run(shared, at, {0, tokens}, window, [&](int /*token*/, Range run) { shared.set.insert(window, run); });
      const int added = shared.set.rank_members(window, size, [&](int rank, int key) {
        rank - size < 2 * kRowWords ? shared.staged[rank - size] = key - first : keys[rank] = key;
      });
      Workers::sync();
      for (int n = Workers::rank(); n < min(added, 2 * kRowWords); n += Workers::size())
        keys[size + n] = first + shared.staged[n];
      Workers::sync();
      if (tokens > 1 && added > 0) write_bits(shared, at, index, window, {size, size + added});
      size += added;
    }
    const int steps = ceil_div(size, kMaskTile);
    for (int n = size + Workers::rank(); n < steps * kMaskTile; n += Workers::size()) keys[n] = kNoKey;
    for (int step = Workers::rank(); tokens == 1 && step < steps; step += Workers::size())
      this->unions.words_of(index, 0)[step] = bits_of({0, size}, step);
    for (int token = Workers::rank(); tokens > 1 && token < tokens && ceil_div(size, kWordBits) % 2 == 1;
         token += Workers::size())
      reinterpret_cast<uint32_t*>(this->unions.words_of(index, token))[2 * steps - 1] = 0;
    Workers::sync();
    if (!Workers::leads()) return;
    if (tokens == 1 && size > 0) shared.seeing.words[0] = 1;
    this->unions.unions[index] = this->described(at, size, steps, shared.seeing);
  }

  /// Writes each token's bits for the keys of a window, which have these `ranks`.
  ANYMASK_HD void write_bits(Shared& shared, const Place& at, int index, Range window, Range ranks) const {
    const int first_word = ranks.begin / kWordBits, words = ceil_div(ranks.end, kWordBits) - first_word;
    for (int first = 0; first < at.tokens.size(); first += kRowWords / words) {
      const Range some{first, min(first + kRowWords / words, at.tokens.size())};
      for (int word = Workers::rank(); word < some.size() * words; word += Workers::size()) shared.rows[word] = 0;
      Workers::sync();
      for_each_run(shared, at, some, window, [&](int token, Range run) {
        planning::set_bits(shared.rows + (token - first) * words,
                           shared.set.ranks(window, run) - first_word * kWordBits);
      });
      Workers::sync();
      for (int n = Workers::rank(); n < some.size() * words; n += Workers::size()) {
        const int token = first + n / words, word = n % words;
        uint32_t& to = reinterpret_cast<uint32_t*>(this->unions.words_of(index, token))[first_word + word];
        const bool is_begun = word == 0 && ranks.begin % kWordBits != 0;  // by the window before
        to = is_begun ? to | shared.rows[n] : shared.rows[n];
        if (shared.rows[n] != 0 && !shared.seeing.contains(token))
          planning::set_bits(shared.seeing.words, {token, token + 1});
      }
      Workers::sync();
    }
  }

  /// Calls `visit(token, keys)` with runs of keys that together are all that some tokens see in a window.
  template <class Visit>
  ANYMASK_HD void for_each_run(const Shared& shared, const Place& at, Range some, Range window, Visit visit) const {
    this->template for_each_entry<Workers>(some, shared.lists, window.end, [&](int token, Range keys) {
      visit_visible(this->within, at, token, keys & shared.within[token] & window, visit);
    });
    if (!this->has_beside) return;
    // Each token's reach is dealt out to a few threads, a mask tile at a time.
    const int shares = max(Workers::size() / some.size(), 1);
    for (int n = Workers::rank(); n < some.size() * shares; n += Workers::size()) {
      const int token = some.begin + n / shares;
      const Range reach = shared.beside[token] & window, columns = mask_tiles_of(reach);
      for (int column = columns.begin + n % shares; column < columns.end; column += shares)
        visit_visible(this->beside, at, token, reach & tokens_of(column), visit);
    }
  }

  template <class Visit>
  ANYMASK_HD static void visit_visible(const Part& part, const Place& at, int token, Range keys, Visit visit) {
    if (keys.empty()) return;
    if constexpr (std::is_same_v<Part, BandPart>) {
      visit(token, keys);
    } else {
      for (int column = keys.begin / kMaskTile; column * kMaskTile < keys.end; ++column) {
        const KeyBits visible = part.bits(at, at.tokens.begin + token, column, keys & tokens_of(column));
        for (int half = 0; half < kMaskTile; half += kWordBits) {
          for (auto left = static_cast<uint32_t>(visible >> half); left != 0;) {
            const uint32_t carried = left + (left & (0 - left));  // clears the lowest run, and sets the bit above it
            visit(token, Range{lowest_bit(left), lowest_bit(carried)} + (column * kMaskTile + half));
            left &= carried;
          }
        }
      }
    }
  }
};

struct UniteTiles : Sources<BandPart> {
  using Workers = Team<kPassThreads>;
  using Set = planning::RankedSet<Workers>;
  /// Rows of the Q tile for each token.
  int heads;

  struct Shared {
    Set set;
    int64_t lists[kMaxTokens];
    /// Of each list.
    Range tokens[kMaxTokens], reach[kMaxTokens];
    TokenSet seeing;
  };

  ANYMASK_HD void operator()(int64_t own_index) const {
    ANYMASK_TEAM_SHARED alignas(16) std::byte memory[sizeof(Shared)];
    auto& shared = reinterpret_cast<Shared&>(memory);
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
    if (Workers::leads()) shared.seeing = {};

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
    for (int step = Workers::rank(); step < own.size; step += Workers::size())
      judge(own, unions.tile(index, step), valid, seeing);
    ANYMASK_UNROLL
    for (int word = 0; word < kMaxTokens / kWordBits; ++word) {
      const uint32_t of_warp = Team<kWarp>::bit_or(seeing.words[word]);
      if (Team<kWarp>::leads()) team_or(shared.seeing.words + word, of_warp);
    }
    own.valid = valid.of_team<Workers>();
    own.steps = own.size, own.seeing = shared.seeing;
    if (Workers::leads()) unions.unions[index] = own;
  }

  /// Finds a tile's states, and adds what it shows to `valid` and `seeing`.
  ANYMASK_HD void judge(const Union& own, UnitedTile& tile, Hull& valid, TokenSet& seeing) const {
    const int tokens = own.tokens.size();
    const Range keys = tokens_of(tile.column);
    const Range common = own.within.seen_by({0, 1}) & own.within.seen_by({tokens - 1, tokens}) & keys;
    const bool is_cut = common.size() < kMaskTile || !(own.beside.seen_by({0, tokens}) & keys).empty();
    KeyBits some[kMaxTokens / kMaskTile] = {}, all[kMaxTokens / kMaskTile] = {};  // a bit for each token
    ANYMASK_UNROLL
    for (int half = 0; half < kMaxTokens / kMaskTile; ++half) {
      const KeyBits listed = KeyBits{tile.listed.words[2 * half + 1]} << kWordBits | tile.listed.words[2 * half];
      if (!is_cut) some[half] = all[half] = listed;
      for (int n = 0, token = half * kMaskTile; is_cut && n < kMaskTile && token < tokens; ++n, ++token) {
        const Range of_list = (listed >> n & 1) != 0 ? own.within.seen_by({token, token + 1}) & keys : Range{};
        const Range other = own.beside.seen_by({token, token + 1}) & keys;
        valid.add(of_list), valid.add(other);
        some[half] |= KeyBits{!of_list.empty() || !other.empty()} << n;
        all[half] |= KeyBits{max(of_list.size(), other.size()) == kMaskTile} << n;
      }
      seeing.words[2 * half] |= static_cast<uint32_t>(some[half]);
      seeing.words[2 * half + 1] |= static_cast<uint32_t>(some[half] >> kWordBits);
    }
    if (!is_cut) valid.add(keys);
    tile.is_cut = is_cut;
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

bool is_band(const planning::PlanView& plan) { return !plan.is_planned(); }
bool is_band(const DirectPart& part) { return part.mask.empty(); }

template <class Part>
bool has_only_bands(const planning::AroundLists<Part>& mask) {
  return is_band(mask.within) && (!mask.beside || is_band(*mask.beside));
}

PlannedPart as_part(const planning::PlanView& plan, int mask_heads) { return {plan, mask_heads}; }
PagedPart as_part(const DirectPart& part, int /*mask_heads*/) { return {part}; }

}  // namespace

UnionBounds::UnionBounds(const ListedMask& mask, int tokens, int kv_len) {
  const auto measure = [&](const auto& own) {
    const int64_t listed = min<int64_t>(int64_t{own.lists.entries} * own.lists.kv_size, kv_len);
    lists_tiles = own.lists.kv_size % kMaskTile == 0 && has_only_bands(own);
    lists = tokens % own.lists.q_size == 0 && mask.index() == 0 ? tokens / own.lists.q_size
                                                                : min((tokens - 1) / own.lists.q_size + 2, tokens);
    visible_keys = min<int64_t>(listed + own.beside_keys, kv_len);
    const int64_t most = lists * ceil_div(listed, lists_tiles ? kMaskTile : 1) * (lists_tiles ? kMaskTile : 1) +
                         own.beside_keys + kMaskTile;
    steps = static_cast<int>(ceil_div(min<int64_t>(most, kv_len), kMaskTile));
  };
  std::visit(measure, mask);
}

int64_t union_bytes(const UnionBounds& bounds, int tokens) {
  const size_t of_keys = kMaskTile * sizeof(int) + tokens * sizeof(KeyBits);
  return static_cast<int64_t>(sizeof(Union) + bounds.steps * (bounds.lists_tiles ? sizeof(UnitedTile) : of_keys));
}

Unions allocate_unions(Executor& executor, const UnionBounds& bounds, int tokens, int count) {
  Unions unions{count, tokens, bounds.steps};
  unions.unions = reinterpret_cast<Union*>(executor.scratch<std::byte>(count * union_bytes(bounds, tokens)));
  if (bounds.lists_tiles) {
    unions.tiles = reinterpret_cast<UnitedTile*>(unions.unions + count);
  } else {
    unions.keys = reinterpret_cast<int*>(unions.unions + count);
    unions.words = reinterpret_cast<KeyBits*>(unions.keys_of(count));
  }
  return unions;
}

void unite_lists(const Executor& executor, const ListedMask& mask, const Grouping& grouping, int heads, int first,
                 const Unions& unions) {
  // A few long lists would leave most of a GPU idle under small teams.
  constexpr int kLargeTeam = 1024, kFewUnions = 512;
  const auto unite = [&](const auto& own) {
    const auto sources = [&](auto part_of) {
      const auto within = part_of(own.within);
      return Sources<std::remove_const_t<decltype(within)>>{unions,
                                                            grouping,
                                                            first,
                                                            own.lists,
                                                            max(own.lists.entries, 1),
                                                            own.lists.q_size,
                                                            own.beside.has_value(),
                                                            within,
                                                            own.beside ? part_of(*own.beside) : within};
    };
    if (!has_only_bands(own)) {
      const auto general = sources([&](const auto& part) { return as_part(part, grouping.mask_heads); });
      return for_each(executor, unions.count, UniteKeys<decltype(general.within), kPassThreads>{general});
    }
    const Sources<BandPart> bands = sources([](const auto& part) { return BandPart{part.bands}; });
    if (unions.tiles != nullptr) return for_each(executor, unions.count, UniteTiles{bands, heads});
    unions.count <= kFewUnions&& int64_t{unions.tokens} * own.lists.entries >= kLargeTeam
        ? for_each(executor, unions.count, UniteKeys<BandPart, kLargeTeam>{bands})
        : for_each(executor, unions.count, UniteKeys<BandPart, kPassThreads>{bands});
  };
  std::visit(unite, mask);
}

}  // namespace anymask::gather
