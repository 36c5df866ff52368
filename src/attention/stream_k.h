// Stream-K: how a decode call is shared among CTAs, from lengths that only the device can read.
//
// A group of CTAs takes a set of as many Q tiles of one request, one each, and reads their keys in step, so that they
// share L2 and the pages of DRAM. All sets are laid end to end, each as long as its mainloop, and every group takes an
// equal range of iterations:
//
//   sets of Q tiles   |    request 0    |r 1|           request 2           |
//   CTA groups        |     0     |     1     |     2     |     3     |  4  |
//
// A Q tile that is split gives partial results (split_kv.h). A group has at most two such tiles, so their memory
// follows from the number of CTAs. If the call is batch invariant, a tile is split by its own length alone, and each
// split goes to the group in whose range it starts.
#pragma once

#include <cstdint>
#include <vector>

#include "attention/decode_problem.h"

namespace anymask::decode {

/// Decode's tile iterator: the mask tiles of keys within some bounds. Splits start anywhere and each lane prepares
/// another iteration, so unlike plan/tile_iterator.h it has random access.
struct KvTiles {
  Range outer, hidden;

  ANYMASK_HD static KvTiles of(const KeyBounds& bounds) {
    const Range outer = mask_tiles_of(bounds.outer);
    return {outer, mask_tiles_within(bounds.hidden) & outer};
  }

  ANYMASK_HD int count() const { return outer.size() - hidden.size(); }
  ANYMASK_HD int at(int n) const {
    return outer.begin + n < hidden.begin ? outer.begin + n : outer.begin + n + hidden.size();
  }
};

/// A CTA's work on one Q tile.
struct WorkTile {
  static constexpr int kUnsplit = -1;
  QTile tile;
  KeyBounds bounds;
  KvTiles kv_tiles;
  /// The KV tiles that every row is known to see all of.
  Range full;
  /// Which of `kv_tiles` are this CTA's.
  Range iterations;
  /// Where its partial result goes, or kUnsplit.
  int split;
};

/// A Q tile that was split, and where its partial results are.
struct SplitTile {
  QTile tile;
  Range splits;
};

/// A request's sets of Q tiles, which all count as being as long as its middle tile.
struct TileSets {
  Request request;
  int tiles, count, length;
  /// Of the middle tile.
  KeyBounds bounds;
};

/// A request that begins no later than a CTA's range, where it begins, and the length of all requests.
struct Start {
  int index, position, total;
  TileSets sets;
};

struct StreamK {
  /// What a work tile's prologue and epilogue cost, in iterations.
  static constexpr int kOverhead = 1, kShortestRange = 4, kLongest = (1 << 30) - 1;
  /// A batch-invariant call splits only Q tiles of so few rows, into so many splits of at least so many KV tiles.
  static constexpr int kFixedRows = 16, kFixedSplits = 8, kFixedTiles = 16;

  Divisor tile_rows, cta_groups, ctas_per_group;
  /// Lengths count iterations, shifted down by this if their sum could otherwise overflow.
  int coarseness;
  /// 0 unless the call is batch invariant.
  int max_fixed_splits;
  /// How many partial results a CTA makes of its share of a split tile. They follow `WorkTile::split`.
  int splits_per_cta;
  SplitTile* split_tiles;

  /// `ctas` is the most that run at once.
  static StreamK make(const Problem& problem, int tile_rows, int ctas, int splits_per_cta = 1);

  ANYMASK_HD int ctas() const { return cta_groups * ctas_per_group; }
  int split_tile_count(const DecodeParams& call) const {
    return max_fixed_splits == 0 ? ctas() : max_fixed_splits == 1 ? 0 : call.requests.batch * call.attn.shape.kv_heads;
  }
  int partials_per_tile() const { return max_fixed_splits == 0 ? 2 * splits_per_cta : max_fixed_splits; }

  template <Path kPath = Path::kGeneral>
  ANYMASK_HD TileSets tile_sets_of(const DecodeParams& call, int index) const {
    const Request request = call.requests.at(index);
    const int tiles = ceil_div(request.q_len * call.group, tile_rows);
    const bool is_prefill = request.q_len >= call.prefill_from && index < call.requests.batch;
    if (tiles == 0 || is_prefill) return {request, 0, 0, kOverhead, {}};
    const KeyBounds bounds = call.bounds<kPath>({request, 0, rows_of(call, request, tiles / 2)});
    return {request, tiles, tiles * call.attn.shape.kv_heads / ctas_per_group,
            (KvTiles::of(bounds).count() >> coarseness) + kOverhead, bounds};
  }

  ANYMASK_HD static int length(const TileSets& sets) {
    return static_cast<int>(min<int64_t>(int64_t{sets.count} * sets.length, kLongest));
  }

  /// Only offsets that fall, and so give rows to several requests, can reach the limit. What is past it is left out.
  ANYMASK_HD static int sum(int a, int b) { return min(a + b, kLongest); }

  ANYMASK_HD Range iteration_range(int cta, int total) const {
    const int size = max(ceil_div(total, cta_groups), kShortestRange);
    return Range{0, size} + cta / ctas_per_group * size;
  }

  /// Calls `visit` with each of a CTA's work tiles. One of its threads `leads`, and lists the split tiles.
  template <Path kPath = Path::kGeneral, class Visit>
  ANYMASK_HD void for_each_work_tile(const DecodeParams& call, int cta, const Start& start, bool leads,
                                     Visit visit) const {
    const int end = min(iteration_range(cta, start.total).end, start.total);
    const bool fixed = kPath == Path::kGeneral && max_fixed_splits != 0;
    if (leads && !fixed) split_tiles[cta].splits = {};
    TileSets sets = start.sets;
    for (int n = start.index, position = start.position; position < end; ++n) {
      if (n != start.index) sets = tile_sets_of<kPath>(call, n);
      const int before = iteration_range(cta, start.total).begin - position;
      int set = before > 0 ? min(before / sets.length, sets.count) : 0;
      for (position += set * sets.length; set < sets.count && position < end; ++set, position += sets.length) {
        WorkTile work = work_tile_of<kPath>(call, sets, set, cta % ctas_per_group);
        const Range share = iteration_range(cta, start.total) - position;
        const Splits splits =
            ANYMASK_RARELY(fixed) ? fixed_splits(call, work, share, sets) : even_split(cta, work, share, sets);
        if (leads && splits.split_tile >= 0)
          split_tiles[splits.split_tile] = {work.tile,
                                            {splits.all.begin * splits_per_cta, splits.all.end * splits_per_cta}};
        for (int split = splits.own.begin; split < splits.own.end; ++split) {
          const int count = work.kv_tiles.count();
          work.iterations =
              fixed ? Range{0, count}.split(split - splits.all.begin, splits.all.size()) : splits.iterations;
          work.split = splits.all.size() > 1 ? split * splits_per_cta : WorkTile::kUnsplit;
          visit(work);
        }
      }
    }
  }

 private:
  /// A Q tile's splits, and which of them are this CTA's.
  struct Splits {
    Range all, own;
    /// Where this CTA lists the tile as split, or -1.
    int split_tile;
    Range iterations = {};
  };

  ANYMASK_HD Range rows_of(const DecodeParams& call, const Request& request, int tile) const {
    return Range{tile * tile_rows, min((tile + 1) * tile_rows, request.q_len * call.group)};
  }

  /// Sets are taken from both ends alternately, so that under a causal mask each two are as long as two middle ones.
  template <Path kPath>
  ANYMASK_HD WorkTile work_tile_of(const DecodeParams& call, const TileSets& sets, int set, int member) const {
    const int index = (set % 2 == 0 ? set / 2 : sets.count - 1 - set / 2) * ctas_per_group + member;
    QTile tile{sets.request, index, rows_of(call, sets.request, 0)};
    KeyBounds bounds = sets.bounds;
    if (sets.tiles > 1) {
      tile = {sets.request, index / sets.tiles, rows_of(call, sets.request, index % sets.tiles)};
      bounds = call.bounds<kPath>(tile);
    }
    return {tile, bounds, KvTiles::of(bounds), mask_tiles_within(bounds.fully_visible), {}, WorkTile::kUnsplit};
  }

  /// `share` is the CTA's range, counted from the start of the set. A tile that starts in group a has the partial
  /// result a + b in group b, which no other tile has.
  ANYMASK_HD Splits even_split(int cta, const WorkTile& work, Range share, const TileSets& sets) const {
    const int count = work.kv_tiles.count(), cta_group = cta / ctas_per_group;
    if (share.begin <= 0 && share.end >= sets.length) return {{0, 1}, {0, 1}, -1, {0, count}};
    const auto step = [&](int place) {
      return place >= sets.length ? count : min(max(place - kOverhead, 0) << coarseness, count);
    };
    const int first = cta_group - ceil_div(max(share.begin, 0), share.size());
    const int last = min(cta_group + ceil_div(max(sets.length - share.end, 0), share.size()), cta_groups - 1);
    const int base = cta % ctas_per_group * 2 * cta_groups + first;
    return {Range{first, last + 1} + base,
            Range{cta_group, cta_group + 1} + base,
            cta_group == first ? cta : -1,
            {step(share.begin), step(share.end)}};
  }

  ANYMASK_HD Splits fixed_splits(const DecodeParams& call, const WorkTile& work, Range share,
                                 const TileSets& sets) const {
    const bool few_rows = sets.tiles == 1 && work.tile.rows.size() <= kFixedRows;
    const int splits = few_rows ? clamp(work.kv_tiles.count() / kFixedTiles, 1, max_fixed_splits) : 1;
    const auto first_from = [&](int place) { return ceil_div(clamp(place, 0, sets.length) * splits, sets.length); };
    const int split_tile = work.tile.request.batch * call.attn.shape.kv_heads + work.tile.kv_head,
              base = split_tile * max_fixed_splits;
    return {Range{0, splits} + base, Range{first_from(share.begin), first_from(share.end)} + base,
            splits > 1 && share.begin <= 0 ? split_tile : -1};
  }
};

/// Each CTA's start, computed on the host.
std::vector<Start> find_starts(const DecodeParams& call, const StreamK& schedule);

}  // namespace anymask::decode
