// Decides whether each cell is empty, full or mixed, stores the bits of the mixed ones, and finds the live extents.
#include "core/for_each.h"
#include "plan/planner.h"

namespace anymask::planning {
namespace {

using Warp = Team<kWarp>;

/// The least and greatest visible query and key that one thread has met.
struct Bounds {
  GrowingExtent own{{INT32_MIN, INT32_MIN}, {0, 0}};

  ANYMASK_HD void add(Major side, Range tokens) {
    const auto n = static_cast<int>(side);
    own.negated_begin[n] = greater(own.negated_begin[n], -tokens.begin);
    own.end[n] = greater(own.end[n], tokens.end);
  }

  ANYMASK_HD void add_rows(uint32_t word, int row, int thread) {
    if (word == 0) return;
    const int top = cell_row(thread, (word & kFirstRowBits) != 0 ? 0 : 2);
    const int bottom = cell_row(thread, (word & ~kFirstRowBits) != 0 ? 2 : 0);
    add(Major::kQuery, Range{top, bottom + 1} + row * kCell);
  }

  ANYMASK_HD void add_columns(uint32_t word, int column, int thread) {
    if (word == 0) return;
    const uint32_t either_row = (word | word >> 2) & kFirstRowBits;
    const int left = cell_column(thread, lowest_bit(either_row)), right = cell_column(thread, highest_bit(either_row));
    add(Major::kKey, Range{left, right + 1} + column * kCell);
  }

  ANYMASK_HD void grow(GrowingExtent& extent) const {
    ANYMASK_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int negated_begin = Warp::most(own.negated_begin[side]), end = Warp::most(own.end[side]);
      if (!Warp::leads()) continue;
      atomic_max(&extent.negated_begin[side], negated_begin);
      atomic_max(&extent.end[side], end);
    }
  }
};

/// A team takes several of one row's strips, since finding the row and its band costs more than judging a strip.
struct FillStrips {
  using Workers = Team<kCellWords>;
  PlanView plan;
  int teams_per_row;

  ANYMASK_HD void operator()(int64_t index) const {
    const int64_t line = index / teams_per_row;
    const auto plane = static_cast<int>(line / plan.rows), row = static_cast<int>(line % plan.rows);
    const int batch = plane / plan.heads;
    const Band band = plan.bands.of(batch);
    ANYMASK_NO_UNROLL
    for (auto n = static_cast<int>(index - line * teams_per_row); n < plan.strips_per_row; n += teams_per_row) {
      const Strip strip = fill(band, batch, plane, row, n * Strip::kCells);
      if (Workers::leads()) plan.strips[line * plan.strips_per_row + n] = strip;
    }
  }

  ANYMASK_HD Strip fill(const Band& band, int batch, int plane, int row, int first) const {
    // Each warp judges the whole strip, which saves them from waiting for one another.
    uint32_t full = 0, doubtful = 0, cut_by_band = 0;
    for (int n = Warp::rank(); n < Strip::kCells; n += Warp::size()) {
      uint32_t cover = band.cover(row, first + n);
      cut_by_band |= uint32_t{cover == kSome} << n;
      if (cover != kNone) cover &= plan.formula.cover(plane, row, first + n);
      full |= uint32_t{cover == kAll} << n;
      doubtful |= uint32_t{cover == kSome} << n;
    }
    full = Warp::bit_or(full), doubtful = Warp::bit_or(doubtful);

    Strip strip{full, 0, 0};
    Bounds bounds;
    if (full != 0) {
      const int left = lowest_bit(full);
      bounds.add(Major::kQuery, tokens_of(row));
      bounds.add(Major::kKey, tokens_of(first + left, highest_bit(full) + 1 - left));
    }
    if (doubtful != 0) settle(strip, bounds, doubtful, Warp::bit_or(cut_by_band), band, plane, row, first);
    if (strip.visited != 0) bounds.grow(plan.extents[batch]);
    return strip;
  }

  /// Looks at every pair of the doubtful cells. Only those that prove to be mixed take room in the pool.
  ANYMASK_HD void settle(Strip& strip, Bounds& bounds, uint32_t doubtful, uint32_t cut_by_band, const Band& band,
                         int plane, int row, int first) const {
    ANYMASK_TEAM_SHARED uint32_t words[Strip::kCells][kCellWords];
    uint32_t some_visible = 0, some_hidden = 0, in_any_cell[kCellWords / Workers::size()] = {};
    for (uint32_t left = doubtful; left != 0; left &= left - 1) {
      const int n = lowest_bit(left);
      for (int thread = Workers::rank(); thread < kCellWords; thread += Workers::size()) {
        uint32_t word = plan.formula.word<Major::kQuery, Tables::kAny>(plane, row, first + n, thread);
        if ((cut_by_band >> n & 1) != 0) word &= band.within(row, first + n).word(thread);
        words[n][thread] = word;
        some_visible |= uint32_t{word != 0} << n;
        some_hidden |= uint32_t{word != kAllVisible} << n;
        in_any_cell[thread / Workers::size()] |= word;
      }
    }
    some_visible = Workers::bit_or(some_visible);
    if (some_visible == 0) return;
    for (int thread = Workers::rank(); thread < kCellWords; thread += Workers::size()) {
      bounds.add_rows(in_any_cell[thread / Workers::size()], row, thread);
      for (const int n : {lowest_bit(some_visible), highest_bit(some_visible)})
        bounds.add_columns(words[n][thread], first + n, thread);
    }
    strip.visited |= some_visible;
    strip.mixed = some_visible & Workers::bit_or(some_hidden);
    if (strip.mixed == 0) return;

    using Count = unsigned long long;
    const Count claimed = Workers::leads() ? atomic_add<Count>(plan.mixed_cells, count_bits(strip.mixed)) : 0;
    int slot = strip.first_slot = Workers::most(static_cast<int>(lesser<Count>(claimed, plan.capacity)));
    for (uint32_t left = strip.mixed; left != 0 && slot < plan.capacity; left &= left - 1, ++slot) {
      for (int thread = Workers::rank(); thread < kCellWords; thread += Workers::size()) {
        plan.stored(slot)[thread] = words[lowest_bit(left)][thread];
      }
    }
  }
};

}  // namespace

void fill_cells(const Executor& executor, const PlanView& plan) {
  constexpr int64_t kEnoughTeams = 1 << 14;
  const int64_t lines = int64_t{plan.batch} * plan.heads * plan.rows;
  const auto teams =
      static_cast<int>(lesser<int64_t>(ceil_div(kEnoughTeams, greater<int64_t>(lines, 1)), plan.strips_per_row));
  for_each(executor, lines * teams, FillStrips{plan, teams});
}

}  // namespace anymask::planning
