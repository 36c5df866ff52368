// The passes that make a union of keys (plan/unions.h).
#pragma once

#include "attention/list_sources.h"

namespace anymask::gather {

template <class Part, int kThreads>
struct UniteKeys : Sources<Part> {
  using Workers = Team<kThreads>;
  using Set = planning::RankedSet<Workers, 2048>;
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
      this->unions.word(index, 0, step) = bits_of({0, size}, step);
    for (int token = Workers::rank(); tokens > 1 && token < tokens && ceil_div(size, kWordBits) % 2 == 1;
         token += Workers::size())
      reinterpret_cast<uint32_t*>(&this->unions.word(index, token, 0))[2 * steps - 1] = 0;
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
        uint32_t& to = reinterpret_cast<uint32_t*>(&this->unions.word(index, token, 0))[first_word + word];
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

/// The same for one token and no lists, as in a decode step. Its union is just the keys that it sees, in order.
template <class Part, int kThreads>
struct CompactKeys : Sources<Part> {
  using Workers = Team<kThreads>;
  /// The keys that a thread takes at a time, in one word.
  static constexpr int kRun = kWordBits * kPassThreads / kThreads;

  ANYMASK_HD void operator()(int64_t own_index) const {
    const auto index = static_cast<int>(own_index);
    const Place at = this->grouping.at(this->first_union + index);
    const Range reach = at.tokens.empty() ? Range{} : this->beside.reach(at, at.tokens.begin);
    int size = 0, *keys = this->unions.keys_of(index);
    for (int base = reach.begin / kRun * kRun; base < reach.end; base += Workers::size() * kRun) {
      const int first = base + Workers::rank() * kRun;
      const Range own = Range{first, first + kRun} & reach;
      const KeyBits bits = own.empty() ? 0 : this->beside.bits(at, at.tokens.begin, first / kMaskTile, own);
      auto left = static_cast<uint32_t>(bits >> first % kMaskTile);
      int rank = size + Workers::sum_before(count_bits(left));
      size += Workers::sum(count_bits(left));
      for (; left != 0; left &= left - 1) keys[rank++] = first + lowest_bit(left);
    }
    const int steps = ceil_div(size, kMaskTile);
    for (int n = size + Workers::rank(); n < steps * kMaskTile; n += Workers::size()) keys[n] = kNoKey;
    for (int step = Workers::rank(); step < steps; step += Workers::size())
      this->unions.word(index, 0, step) = bits_of({0, size}, step);
    if (Workers::leads()) this->unions.unions[index] = this->described(at, size, steps, {size > 0 ? 1U : 0U});
  }
};

}  // namespace anymask::gather
