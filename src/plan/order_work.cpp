// Makes the two sides of a plan from its strips: which cells each tile visits, and the order in which to run them.
#include "core/for_each.h"
#include "plan/planner.h"

namespace anymask::planning {
namespace {

/// A tile of keys shorter than this is never cut: joining its parts would cost more than it saves.
constexpr int kShortestPart = 16;

/// A pass over the tiles of both sides of every plane.
struct TileIndex {
  int plane, tile;
  Major major;

  ANYMASK_HD TileIndex(const PlanView& plan, int64_t index) {
    const int query_tiles = plan.sides[0].tiles, both = query_tiles + plan.sides[1].tiles;
    plane = static_cast<int>(index / both), tile = static_cast<int>(index % both);
    major = tile < query_tiles ? Major::kQuery : Major::kKey;
    if (major == Major::kKey) tile -= query_tiles;
  }

  ANYMASK_HD const Side& side(const PlanView& plan) const { return plan.sides[static_cast<int>(major)]; }
};

struct MeasureTile {
  using Workers = Team<kWarp>;
  PlanView plan;

  ANYMASK_HD void operator()(int64_t index) const {
    const TileIndex at(plan, index);
    const Side& side = at.side(plan);
    const int64_t line = int64_t{at.plane} * side.tiles + at.tile;
    int begin = INT32_MAX, end = 0, length = 0;
    for (int word = Workers::rank(); word < side.words; word += Workers::size()) {
      const uint32_t visits = at.major == Major::kQuery ? along_rows(at, word) : along_columns(at, word);
      side.visits[line * side.words + word] = visits;
      if (visits == 0) continue;
      begin = lesser(begin, word * kWordBits + lowest_bit(visits));
      end = word * kWordBits + highest_bit(visits) + 1;
      length += count_bits(visits);
    }
    end = Workers::most(end);
    const Line measured{{lesser(Workers::least(begin), end), end}, Workers::sum(length)};
    if (Workers::leads()) side.lines[line] = measured;
  }

  ANYMASK_HD uint32_t along_rows(const TileIndex& at, int word) const {
    uint32_t visits = 0;
    for (int row = at.tile * kTileCells; row < lesser((at.tile + 1) * kTileCells, plan.rows); ++row) {
      visits |= plan.strip(at.plane, row, word).visited;
    }
    return visits;
  }

  ANYMASK_HD uint32_t along_columns(const TileIndex& at, int word) const {
    const int column = at.tile * kTileCells, rows = lesser(plan.rows - word * kWordBits, kWordBits);
    const uint32_t own = low_bits(kTileCells) << column % Strip::kCells;
    uint32_t visits = 0;
    for (int n = 0; n < rows; ++n) {
      visits |= uint32_t{(plan.strip(at.plane, word * kWordBits + n, column / Strip::kCells).visited & own) != 0} << n;
    }
    return visits;
  }
};

/// Sorts by counting the pieces that come before a tile's own. A tile of keys that is over twice the mean length,
/// such as one that holds a sink, is cut so that no block is left running alone.
struct PlaceTile {
  using Workers = Team<kWarp>;
  PlanView plan;

  ANYMASK_HD void operator()(int64_t index) const {
    const TileIndex at(plan, index);
    const Side& side = at.side(plan);
    const Line* lines = side.lines + int64_t{at.plane} * side.tiles;
    const int limit = at.major == Major::kKey ? longest_part(lines, side.tiles) : INT32_MAX;
    const auto parts_of = [&](int length) { return length <= limit ? 1 : lesser(ceil_div(length, limit), kMaxParts); };

    const Line own = lines[at.tile];
    const int parts = parts_of(own.length), own_length = own.length / parts;
    int earlier = 0, longer = 0, all = 0;
    for (int tile = Workers::rank(); tile < side.tiles; tile += Workers::size()) {
      const int count = parts_of(lines[tile].length), length = lines[tile].length / count;
      all += count;
      if (tile < at.tile) earlier += count;
      if (length > own_length || (length == own_length && tile < at.tile)) longer += count;
    }
    earlier = Workers::sum(earlier), longer = Workers::sum(longer), all = Workers::sum(all);

    const int64_t list = int64_t{at.plane} * side.pieces;
    for (int part = Workers::rank(); part < parts; part += Workers::size()) {
      const Piece piece{at.tile, own.cells.part(part, parts), static_cast<int16_t>(part), static_cast<int16_t>(parts)};
      side.longest_first[list + longer + part] = side.in_order[list + earlier + part] = piece;
    }
    const int spare = all + at.tile;
    if (Workers::leads() && spare < side.pieces) side.longest_first[list + spare] = side.in_order[list + spare] = {};
  }

  ANYMASK_HD static int longest_part(const Line* lines, int tiles) {
    int64_t total = 0;
    for (int tile = Workers::rank(); tile < tiles; tile += Workers::size()) total += lines[tile].length;
    return greater(static_cast<int>(ceil_div(2 * Workers::sum(total), tiles)), kShortestPart);
  }
};

}  // namespace

void order_work(const Executor& executor, const PlanView& plan) {
  const int64_t tiles = int64_t{plan.batch} * plan.heads * (plan.sides[0].tiles + plan.sides[1].tiles);
  for_each(executor, tiles, MeasureTile{plan});
  for_each(executor, tiles, PlaceTile{plan});
}

}  // namespace anymask::planning
