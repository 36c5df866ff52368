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

#include "backends/serving/problem.h"

namespace anymask::serving {

/// The cells that a reach touches.
struct Cells {
  Range hull, gap;

  ANYMASK_HD static Cells of(const Reach& reach) {
    const Range hull = planning::cells_of(reach.hull);
    if (reach.gap.empty()) return {hull, {}};
    return {hull, Range{ceil_div(reach.gap.begin, kCell), reach.gap.end / kCell} & hull};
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

/// A request that begins no later than a block's stretch, where it begins, and the length of all strands.
struct Start {
  int request;
  int64_t position, total;
};

struct Schedule {
  /// What it costs to start and end a strand, in cells.
  static constexpr int kOverhead = 2;
  /// A batch-invariant call cuts only tiles of so few rows, into so many parts of at least so many cells.
  static constexpr int kFixedRows = 16, kFixedParts = 8, kFixedCells = 16;

  int tile_rows;
  int gangs, gang_size;
  /// 0 unless the call is batch invariant.
  int most_fixed_parts;
  Cut* cuts;

  /// `blocks` is the most that run at once.
  static Schedule make(const Problem& problem, int tile_rows, int blocks);

  ANYMASK_HD int blocks() const { return gangs * gang_size; }
  int cut_count(const Scene& scene) const {
    return most_fixed_parts == 0 ? blocks() : most_fixed_parts == 1 ? 0 : scene.requests.batch * scene.setting.shape.kv_heads;
  }
  int parts_per_cut() const { return most_fixed_parts == 0 ? 2 : most_fixed_parts; }

  ANYMASK_HD int64_t length(const Scene& scene, int request) const {
    const Strands strands = strands_of(scene, scene.requests.at(request));
    return int64_t{strands.count} * strands.length;
  }

  ANYMASK_HD int64_t stretch(int64_t total) const { return greater<int64_t>(ceil_div(total, gangs), 2 * kOverhead); }
  ANYMASK_HD int64_t stretch_begin(int block, int64_t total) const { return block / gang_size * stretch(total); }

  /// Calls `visit` with each of a block's items. One of its threads `leads`, and writes down the cuts.
  template <class Visit>
  ANYMASK_HD void for_each_item(const Scene& scene, int block, const Start& start, bool leads, Visit visit) const {
    const int64_t own = stretch(start.total), begin = block / gang_size * own, end = lesser(begin + own, start.total);
    if (leads && most_fixed_parts == 0) cuts[block].parts = {};
    int64_t position = start.position;
    for (int n = start.request; position < end; ++n) {
      const Request request = scene.requests.at(n);
      const Strands strands = strands_of(scene, request);
      int strand = position < begin ? static_cast<int>(lesser<int64_t>((begin - position) / strands.length, strands.count)) : 0;
      for (position += int64_t{strand} * strands.length; strand < strands.count && position < end;
           ++strand, position += strands.length) {
        Item item{tile_of(scene, request, strands, strand, block % gang_size)};
        item.reach = scene.reach(item.tile);
        item.cells = Cells::of(item.reach);
        const Range share{static_cast<int>(greater<int64_t>(begin - position, 0)),
                          static_cast<int>(lesser<int64_t>(end - position, strands.length))};
        const Pieces pieces = most_fixed_parts == 0 ? even_pieces(block, own, share, position, strands.length)
                                                    : fixed_pieces(scene, item, share, strands);
        if (leads && pieces.cut >= 0) cuts[pieces.cut] = {item.tile, pieces.parts};
        for (int at = pieces.own.begin, part = pieces.part; at < pieces.own.end; at += pieces.each, ++part) {
          const auto step = [&](int64_t place) { return static_cast<int>(place * item.cells.count() / pieces.of); };
          item.steps = {step(at), step(at + pieces.each)};
          item.part = pieces.parts.size() > 1 ? part : Item::kWhole;
          visit(item);
        }
      }
    }
  }

 private:
  /// A request's strands, which all count as being as long as its middle tile.
  struct Strands {
    int tiles, count, length;
  };

  /// A block has the shares `own` of a tile that is `of` long, and takes them `each` at a time.
  struct Pieces {
    Range own;
    int each, of;
    /// All of the tile's parts, and this block's first.
    Range parts;
    int part;
    /// Where this block writes down the cut, or -1.
    int cut;
  };

  ANYMASK_HD Range rows_of(const Scene& scene, const Request& request, int tile) const {
    return Range{tile * tile_rows, (tile + 1) * tile_rows} & Range{0, request.q_len * scene.setting.group()};
  }

  ANYMASK_HD Strands strands_of(const Scene& scene, const Request& request) const {
    const int tiles = ceil_div(request.q_len * scene.setting.group(), tile_rows);
    if (tiles == 0) return {0, 0, kOverhead};
    const Reach middle = scene.reach({request, 0, rows_of(scene, request, tiles / 2)});
    return {tiles, tiles * scene.setting.shape.kv_heads / gang_size, Cells::of(middle).count() + kOverhead};
  }

  /// Strands are taken from both ends in turn, so that under a causal mask each pair is as long as two middle ones.
  ANYMASK_HD Tile tile_of(const Scene& scene, const Request& request, const Strands& strands, int strand, int member) const {
    const int index = (strand % 2 == 0 ? strand / 2 : strands.count - 1 - strand / 2) * gang_size + member;
    return {request, index / strands.tiles, rows_of(scene, request, index % strands.tiles)};
  }

  /// A tile that starts in gang a has the part a + b in gang b, which no other tile has.
  ANYMASK_HD Pieces even_pieces(int block, int64_t stretch, Range share, int64_t position, int length) const {
    if (share.size() == length) return {share, length, length, {}, 0, -1};
    const int gang = block / gang_size, first = static_cast<int>(position / stretch);
    const int last = static_cast<int>((position + length - 1) / stretch), base = block % gang_size * 2 * gangs + first;
    return {share, share.size(), length, {base + first, base + last + 1}, base + gang, gang == first ? block : -1};
  }

  ANYMASK_HD Pieces fixed_pieces(const Scene& scene, const Item& item, Range share, const Strands& strands) const {
    const bool few_rows = strands.tiles == 1 && item.tile.rows.size() <= kFixedRows;
    const int parts = few_rows ? clamped(item.cells.count() / kFixedCells, 1, most_fixed_parts) : 1;
    const Range own{ceil_div(share.begin * parts, strands.length), ceil_div(share.end * parts, strands.length)};
    if (parts == 1) return {own, 1, 1, {}, 0, -1};
    const int cut = item.tile.request.batch * scene.setting.shape.kv_heads + item.tile.kv_head, base = cut * most_fixed_parts;
    return {own, 1, parts, {base, base + parts}, base + own.begin, share.begin == 0 ? cut : -1};
  }
};

/// Each block's start, worked out on the host.
std::vector<Start> find_starts(const Scene& scene, const Schedule& schedule);

}  // namespace anymask::serving
