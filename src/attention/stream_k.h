// How a serving call is shared among blocks, from lengths that only the device can read.
//
// A gang of blocks takes as many tiles of one request at once, one each, and reads their keys in step, so that they
// share L2 and the pages of DRAM. Such a set of tiles is a strand. All strands are laid end to end, each as long as its
// cells of keys, and every gang takes an equal stretch:
//
//   strands   |    request 0    |r 1|           request 2           |
//   gangs     |     0     |     1     |     2     |     3     |  4  |
//
// A tile that is cut gives several parts, which parts.h joins. A gang has at most two, so their memory follows from
// the number of blocks. If the call is batch invariant, a tile is cut by its own length alone, and each part goes to
// the gang in whose stretch it starts.
#pragma once

#include <cstdint>
#include <vector>

#include "attention/decode_problem.h"

namespace anymask::serving {

ANYMASK_HD Range cells_within(Range keys) {
  return keys.empty() ? Range{} : Range{ceil_div(keys.begin, kCell), keys.end / kCell};
}

/// The cells that a reach touches.
struct Cells {
  Range hull, gap;

  ANYMASK_HD static Cells of(const Reach& reach) {
    const Range hull = planning::cells_of(reach.hull);
    return {hull, cells_within(reach.gap) & hull};
  }

  ANYMASK_HD int count() const { return hull.size() - gap.size(); }
  ANYMASK_HD int at(int n) const { return hull.begin + n < gap.begin ? hull.begin + n : hull.begin + n + gap.size(); }
};

/// A block's work on one tile.
struct Item {
  static constexpr int kWhole = -1;
  Tile tile;
  Reach reach;
  Cells cells;
  /// The cells that every row is known to see all of.
  Range full;
  /// Which of the cells are this item's.
  Range steps;
  /// Where its result goes, if that is only a part of the tile's.
  int part;
};

/// A tile that was cut, and where its parts are.
struct Cut {
  Tile tile;
  Range parts;
};

/// A request's strands, which all count as being as long as its middle tile.
struct Strands {
  Request request;
  int tiles, count, length;
  /// Of the middle tile.
  Reach reach;
};

/// A request that begins no later than a block's stretch, where it begins, and the length of all strands.
struct Start {
  int index, position, total;
  Strands strands;
};

struct Schedule {
  /// What it costs to start and end a strand, in cells.
  static constexpr int kOverhead = 1, kShortestStretch = 4, kLongest = (1 << 30) - 1;
  /// A batch-invariant call cuts only tiles of so few rows, into so many parts of at least so many cells.
  static constexpr int kFixedRows = 16, kFixedParts = 8, kFixedCells = 16;

  Divisor tile_rows, gangs, gang_size;
  /// Lengths count cells, shifted down by this if their sum could otherwise overflow.
  int coarseness;
  /// 0 unless the call is batch invariant.
  int most_fixed_parts;
  /// How many parts a block makes of its piece of a cut tile. They follow `Item::part`.
  int hands;
  Cut* cuts;

  /// `blocks` is the most that run at once.
  static Schedule make(const Problem& problem, int tile_rows, int blocks, int hands = 1);

  ANYMASK_HD int blocks() const { return gangs * gang_size; }
  int cut_count(const Scene& scene) const {
    return most_fixed_parts == 0   ? blocks()
           : most_fixed_parts == 1 ? 0
                                   : scene.requests.batch * scene.setting.shape.kv_heads;
  }
  int parts_per_cut() const { return most_fixed_parts == 0 ? 2 * hands : most_fixed_parts; }

  template <Call kCall = Call::kAny>
  ANYMASK_HD Strands strands_of(const Scene& scene, int index) const {
    const Request request = scene.requests.at(index);
    const int tiles = ceil_div(request.q_len * scene.group, tile_rows);
    if (tiles == 0) return {request, 0, 0, kOverhead, {}};
    const Reach reach = scene.reach<kCall>({request, 0, rows_of(scene, request, tiles / 2)});
    return {request, tiles, tiles * scene.setting.shape.kv_heads / gang_size,
            (Cells::of(reach).count() >> coarseness) + kOverhead, reach};
  }

  ANYMASK_HD static int length(const Strands& strands) {
    return static_cast<int>(lesser<int64_t>(int64_t{strands.count} * strands.length, kLongest));
  }

  /// Only offsets that fall, and so give rows to several requests, can reach the limit. What is past it is left out.
  ANYMASK_HD static int sum(int a, int b) { return lesser(a + b, kLongest); }

  ANYMASK_HD Range stretch(int block, int total) const {
    const int size = greater(ceil_div(total, gangs), kShortestStretch);
    return Range{0, size} + block / gang_size * size;
  }

  /// Calls `visit` with each of a block's items. One of its threads `leads`, and writes down the cuts.
  template <Call kCall = Call::kAny, class Visit>
  ANYMASK_HD void for_each_item(const Scene& scene, int block, const Start& start, bool leads, Visit visit) const {
    const Range own = stretch(block, start.total);
    const int end = lesser(own.end, start.total);
    const bool fixed = kCall == Call::kAny && most_fixed_parts != 0;
    if (leads && !fixed) cuts[block].parts = {};
    Strands strands = start.strands;
    for (int n = start.index, position = start.position; position < end; ++n) {
      if (n != start.index) strands = strands_of<kCall>(scene, n);
      int strand = position < own.begin ? lesser((own.begin - position) / strands.length, strands.count) : 0;
      for (position += strand * strands.length; strand < strands.count && position < end;
           ++strand, position += strands.length) {
        Item item = item_of<kCall>(scene, strands, strand, block % gang_size);
        const Range share = own - position;
        const Pieces pieces =
            ANYMASK_RARELY(fixed) ? fixed_pieces(scene, item, share, strands) : even_piece(block, item, share, strands);
        if (leads && pieces.cut >= 0)
          cuts[pieces.cut] = {item.tile, {pieces.all.begin * hands, pieces.all.end * hands}};
        for (int part = pieces.own.begin; part < pieces.own.end; ++part) {
          const int count = item.cells.count();
          item.steps = fixed ? Range{0, count}.part(part - pieces.all.begin, pieces.all.size()) : pieces.steps;
          item.part = pieces.all.size() > 1 ? part * hands : Item::kWhole;
          visit(item);
        }
      }
    }
  }

 private:
  /// A tile's parts, and which of them are this block's.
  struct Pieces {
    Range all, own;
    /// Where this block writes down the cut, or -1.
    int cut;
    Range steps = {};
  };

  ANYMASK_HD Range rows_of(const Scene& scene, const Request& request, int tile) const {
    return Range{tile * tile_rows, lesser((tile + 1) * tile_rows, request.q_len * scene.group)};
  }

  /// Strands are taken from both ends in turn, so that under a causal mask each pair is as long as two middle ones.
  template <Call kCall>
  ANYMASK_HD Item item_of(const Scene& scene, const Strands& strands, int strand, int member) const {
    const int index = (strand % 2 == 0 ? strand / 2 : strands.count - 1 - strand / 2) * gang_size + member;
    Tile tile{strands.request, index, rows_of(scene, strands.request, 0)};
    Reach reach = strands.reach;
    if (strands.tiles > 1) {
      tile = {strands.request, index / strands.tiles, rows_of(scene, strands.request, index % strands.tiles)};
      reach = scene.reach<kCall>(tile);
    }
    return {tile, reach, Cells::of(reach), cells_within(reach.common), {}, Item::kWhole};
  }

  /// `share` is the block's stretch, counted from the start of the strand. A tile that starts in gang a has the part
  /// a + b in gang b, which no other tile has.
  ANYMASK_HD Pieces even_piece(int block, const Item& item, Range share, const Strands& strands) const {
    const int count = item.cells.count(), gang = block / gang_size;
    if (share.begin <= 0 && share.end >= strands.length) return {{0, 1}, {0, 1}, -1, {0, count}};
    const auto step = [&](int place) {
      return place >= strands.length ? count : lesser(greater(place - kOverhead, 0) << coarseness, count);
    };
    const int first = gang - ceil_div(greater(share.begin, 0), share.size());
    const int last = lesser(gang + ceil_div(greater(strands.length - share.end, 0), share.size()), gangs - 1);
    const int base = block % gang_size * 2 * gangs + first;
    return {Range{first, last + 1} + base,
            Range{gang, gang + 1} + base,
            gang == first ? block : -1,
            {step(share.begin), step(share.end)}};
  }

  ANYMASK_HD Pieces fixed_pieces(const Scene& scene, const Item& item, Range share, const Strands& strands) const {
    const bool few_rows = strands.tiles == 1 && item.tile.rows.size() <= kFixedRows;
    const int parts = few_rows ? clamped(item.cells.count() / kFixedCells, 1, most_fixed_parts) : 1;
    const auto first_from = [&](int place) {
      return ceil_div(clamped(place, 0, strands.length) * parts, strands.length);
    };
    const int cut = item.tile.request.batch * scene.setting.shape.kv_heads + item.tile.kv_head,
              base = cut * most_fixed_parts;
    return {Range{0, parts} + base, Range{first_from(share.begin), first_from(share.end)} + base,
            parts > 1 && share.begin <= 0 ? cut : -1};
  }
};

/// Each block's start, worked out on the host.
std::vector<Start> find_starts(const Scene& scene, const Schedule& schedule);

}  // namespace anymask::serving
