// What unions are made from: the lists, and the other parts of the mask.
//
// A team makes a union in two readings of its lists. The first marks their entries in a bitmap, whose members are the
// union. The second looks up each entry's rank there, and sets that bit for the entry's token.
#pragma once

#include "attention/unite_lists.h"
#include "plan/ranked_set.h"

namespace anymask::gather {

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
  /// The same from a key's side.
  ANYMASK_HD Range reached_by(const Place& at, int key) const {
    return band(at).seen_from<Major::kKey>().seen_by({key, key + 1});
  }
};

struct PlannedPart {
  planning::PlanView plan;
  int mask_heads;

  ANYMASK_HD int head(const Place& at) const { return plan.mask_head(at.request.batch, at.mask_head, mask_heads); }

  ANYMASK_HD Range reach(const Place& at, int token) const {
    const Range in_band = BandPart{plan.bands}.reach(at, token);
    if (!plan.is_planned()) return in_band;
    const planning::TileIndex& index = plan.tile_index<Major::kQuery>();
    const Range visited = index.ranges[int64_t{head(at)} * index.tiles + token / kMaxTokens].mask_tiles;
    return in_band & tokens_of(visited.begin, visited.size());
  }

  ANYMASK_HD Range reached_by(const Place& at, int key) const { return BandPart{plan.bands}.reached_by(at, key); }
  ANYMASK_HD bool shows(const Place& at, int token, int key) const { return plan.shows(head(at), token, key); }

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
    if (flags.flags) return flagged(at, token, column, keys);
    return (mask.empty() ? ~KeyBits{0} : mask.bits(query(at, token), column)) & bits_of(keys, column);
  }

  ANYMASK_HD KeyBits flagged(const Place& at, int token, int column, Range keys) const {
    const int size = flags.kv_size, row = (at.request.origin + token) / flags.q_size, last = (keys.end - 1) / size;
    KeyBits visible = 0;
    // The loads of several blocks overlap.
    for (int first = keys.begin / size; first <= last; first += 8) {
      ANYMASK_UNROLL
      for (int n = 0; n < 8; ++n) {
        const int block = min(first + n, last), begin = block * size;
        const KeyBits own = bits_of({begin, begin + min(size, keys.end - begin)}, column);
        visible |= flags.flags.flag(at.request.batch, at.mask_head, row, block) ? own : 0;
      }
    }
    return visible & bits_of(keys, column);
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
        const int flat = min(first + n * Workers::size(), end - 1);
        list[n] = flat / entries;
        keys[n] = lists.keys(offsets[list[n]] + flat % entries * lists.chosen.strides[3], kv_len);
      }
      ANYMASK_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        if (first + n * Workers::size() < end) visit(list[n], keys[n]);
      }
    }
  }

  ANYMASK_HD static Union described(const Place& at, int size, int steps, const TokenSet& seeing) {
    const decode::Request& own = at.request;
    return {own.batch, own.entry, at.mask_head, own.kv_len - own.q_len - own.origin, at.tokens + own.origin,
            size,      steps,     seeing};
  }
};

}  // namespace anymask::gather
