// Makes a plan's Q-major and KV-major indexes from its bitmaps: what each tile visits, and the order to run them in.
#include "core/for_each.h"
#include "plan/planner.h"

namespace anymask::planning {
namespace {

/// A KV tile shorter than this is never split: combining the splits would cost more than it saves.
constexpr int kShortestSplit = 16;

/// One of the Q tiles and KV tiles of every mask head.
struct TileId {
  int mask_head, tile;
  Major major;

  ANYMASK_HD TileId(const PlanView& plan, int64_t index) {
    const int query_tiles = plan.tile_indexes[0].tiles, both = query_tiles + plan.tile_indexes[1].tiles;
    mask_head = static_cast<int>(index / both), tile = static_cast<int>(index % both);
    major = tile < query_tiles ? Major::kQuery : Major::kKey;
    if (major == Major::kKey) tile -= query_tiles;
  }

  ANYMASK_HD const TileIndex& tile_index(const PlanView& plan) const {
    return plan.tile_indexes[static_cast<int>(major)];
  }
};

struct MeasureTile {
  using Workers = Team<kWarp>;
  PlanView plan;

  ANYMASK_HD void operator()(int64_t index) const {
    const TileId at(plan, index);
    const TileIndex& tile_index = at.tile_index(plan);
    const int64_t place = int64_t{at.mask_head} * tile_index.tiles + at.tile;
    int begin = INT32_MAX, end = 0, length = 0;
    for (int word = Workers::rank(); word < tile_index.words; word += Workers::size()) {
      const uint32_t visits = at.major == Major::kQuery ? along_rows(at, word) : along_columns(at, word);
      tile_index.visits[place * tile_index.words + word] = visits;
      if (visits == 0) continue;
      begin = min(begin, word * kWordBits + lowest_bit(visits));
      end = word * kWordBits + highest_bit(visits) + 1;
      length += count_bits(visits);
    }
    end = Workers::max(end);
    const VisitedRange measured{{min(Workers::min(begin), end), end}, Workers::sum(length)};
    if (Workers::leads()) tile_index.ranges[place] = measured;
  }

  ANYMASK_HD uint32_t along_rows(const TileId& at, int word) const {
    uint32_t visits = 0;
    for (int row = at.tile * kMaskTilesPerTile; row < min((at.tile + 1) * kMaskTilesPerTile, plan.rows); ++row) {
      visits |= plan.bitmap(at.mask_head, row, word).visited;
    }
    return visits;
  }

  ANYMASK_HD uint32_t along_columns(const TileId& at, int word) const {
    const int column = at.tile * kMaskTilesPerTile, rows = min(plan.rows - word * kWordBits, kWordBits);
    const uint32_t own = low_bits(kMaskTilesPerTile) << column % TileBitmap::kMaskTiles;
    uint32_t visits = 0;
    for (int n = 0; n < rows; ++n) {
      visits |= uint32_t{(plan.bitmap(at.mask_head, word * kWordBits + n, column / TileBitmap::kMaskTiles).visited &
                          own) != 0}
                << n;
    }
    return visits;
  }
};

/// Sorts by counting the work tiles that come before a tile's own. A KV tile that is over twice the mean length, such
/// as one that holds a sink, is split so that no CTA is left running alone.
struct PlaceTile {
  using Workers = Team<kWarp>;
  PlanView plan;

  ANYMASK_HD void operator()(int64_t index) const {
    const TileId at(plan, index);
    const TileIndex& tile_index = at.tile_index(plan);
    const VisitedRange* ranges = tile_index.ranges + int64_t{at.mask_head} * tile_index.tiles;
    const int limit = at.major == Major::kKey ? longest_split(ranges, tile_index.tiles) : INT32_MAX;
    const auto splits_of = [&](int length) { return length <= limit ? 1 : min(ceil_div(length, limit), kMaxSplits); };

    const VisitedRange own = ranges[at.tile];
    const int splits = splits_of(own.length), own_length = own.length / splits;
    int earlier = 0, longer = 0, all = 0;
    for (int tile = Workers::rank(); tile < tile_index.tiles; tile += Workers::size()) {
      const int count = splits_of(ranges[tile].length), length = ranges[tile].length / count;
      all += count;
      if (tile < at.tile) earlier += count;
      if (length > own_length || (length == own_length && tile < at.tile)) longer += count;
    }
    earlier = Workers::sum(earlier), longer = Workers::sum(longer), all = Workers::sum(all);

    const int64_t list = int64_t{at.mask_head} * tile_index.work_tiles;
    for (int split = Workers::rank(); split < splits; split += Workers::size()) {
      const WorkTile work{at.tile, own.mask_tiles.split(split, splits), static_cast<int16_t>(split),
                          static_cast<int16_t>(splits)};
      tile_index.longest_first[list + longer + split] = tile_index.in_order[list + earlier + split] = work;
    }
    const int spare = all + at.tile;
    if (Workers::leads() && spare < tile_index.work_tiles)
      tile_index.longest_first[list + spare] = tile_index.in_order[list + spare] = {};
  }

  ANYMASK_HD static int longest_split(const VisitedRange* ranges, int tiles) {
    int64_t total = 0;
    for (int tile = Workers::rank(); tile < tiles; tile += Workers::size()) total += ranges[tile].length;
    return max(static_cast<int>(ceil_div(2 * Workers::sum(total), tiles)), kShortestSplit);
  }
};

}  // namespace

void order_work(const Executor& executor, const PlanView& plan) {
  const int64_t tiles = int64_t{plan.batch} * plan.heads * (plan.tile_indexes[0].tiles + plan.tile_indexes[1].tiles);
  for_each(executor, tiles, MeasureTile{plan});
  for_each(executor, tiles, PlaceTile{plan});
}

}  // namespace anymask::planning
