// Decides whether each mask tile is empty, full or partial, stores the partial ones' bits, and finds the valid ranges.
#include "core/for_each.h"
#include "plan/planner.h"

namespace anymask::planning {
namespace {

using Warp = Team<kWarp>;

/// The least and greatest visible query and key that one thread has met.
struct Bounds {
  AtomicValidRanges own{{INT32_MIN, INT32_MIN}, {0, 0}};

  ANYMASK_HD void add(Major side, Range tokens) {
    const auto n = static_cast<int>(side);
    own.negated_begin[n] = max(own.negated_begin[n], -tokens.begin);
    own.end[n] = max(own.end[n], tokens.end);
  }

  ANYMASK_HD void add_rows(uint32_t word, int row, int thread) {
    if (word == 0) return;
    const int top = fragment_row(thread, (word & kFirstRowBits) != 0 ? 0 : 2);
    const int bottom = fragment_row(thread, (word & ~kFirstRowBits) != 0 ? 2 : 0);
    add(Major::kQuery, Range{top, bottom + 1} + row * kMaskTile);
  }

  ANYMASK_HD void add_columns(uint32_t word, int column, int thread) {
    if (word == 0) return;
    const uint32_t either_row = (word | word >> 2) & kFirstRowBits;
    const int left = fragment_column(thread, lowest_bit(either_row)),
              right = fragment_column(thread, highest_bit(either_row));
    add(Major::kKey, Range{left, right + 1} + column * kMaskTile);
  }

  ANYMASK_HD void grow(AtomicValidRanges& ranges) const {
    ANYMASK_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int negated_begin = Warp::max(own.negated_begin[side]), end = Warp::max(own.end[side]);
      if (!Warp::leads() || end == 0) continue;
      atomic_max(&ranges.negated_begin[side], negated_begin);
      atomic_max(&ranges.end[side], end);
    }
  }
};

/// A team takes several of one row's bitmaps, since finding the row and its band costs more than judging 32 tiles.
struct ClassifyTiles {
  using Workers = Team<kMaskTileWords>;
  static constexpr int kBitmapsAtOnce = kMaskTileWords / kWarp;
  PlanView plan;
  /// A small plan has a team for each bitmap, and a large one has each warp judge another.
  int teams_per_row, at_once;

  struct Verdict {
    uint32_t full, undecided, cut_by_band;
  };

  ANYMASK_HD void operator()(int64_t index) const {
    const int64_t line = index / teams_per_row;
    const auto mask_head = static_cast<int>(line / plan.rows), row = static_cast<int>(line % plan.rows);
    const int batch = mask_head / plan.heads;
    const Band band = plan.bands.of(batch);
    const int warps = max(Workers::size() / kWarp, 1), own = Workers::rank() / kWarp;
    Bounds bounds;
    ANYMASK_TEAM_SHARED Verdict verdicts[kBitmapsAtOnce];
    ANYMASK_NO_UNROLL
    for (int base = static_cast<int>(index - line * teams_per_row) * at_once; base < plan.bitmaps_per_row;
         base += teams_per_row * at_once) {
      const int count = min(at_once, plan.bitmaps_per_row - base);
      Workers::sync();
      for (int n = own; n < count; n += warps) {
        const Verdict verdict = judge(band, mask_head, row, (base + n) * TileBitmap::kMaskTiles);
        if (Warp::leads()) verdicts[n] = verdict;
      }
      Workers::sync();
      ANYMASK_NO_UNROLL
      for (int n = 0; n < count; ++n) {
        const auto [full, undecided, cut_by_band] = verdicts[n];
        const int first = (base + n) * TileBitmap::kMaskTiles;
        TileBitmap bitmap{full, 0, 0};
        if (full != 0) {
          bounds.add(Major::kQuery, tokens_of(row));
          bounds.add(Major::kKey, tokens_of(first + lowest_bit(full), highest_bit(full) + 1 - lowest_bit(full)));
        }
        if (undecided != 0) decide(bitmap, bounds, undecided, cut_by_band, band, mask_head, row, first);
        if (Workers::leads()) plan.bitmap(mask_head, row, base + n) = bitmap;
      }
    }
    bounds.grow(plan.valid_by_entry[batch]);
  }

  /// What the summaries say of 32 tiles. A warp calls it.
  ANYMASK_HD Verdict judge(const Band& band, int mask_head, int row, int first) const {
    uint32_t full = 0, undecided = 0, cut_by_band = 0;
    for (int n = Warp::rank(); n < TileBitmap::kMaskTiles; n += Warp::size()) {
      TileState state = band.within(row, first + n).state();
      cut_by_band |= uint32_t{state == kPartial} << n;
      if (state != kEmpty) state = state & plan.program.state(mask_head, row, first + n);
      full |= uint32_t{state == kFull} << n;
      undecided |= uint32_t{state == kPartial} << n;
    }
    return {Warp::bit_or(full), Warp::bit_or(undecided), Warp::bit_or(cut_by_band)};
  }

  /// Looks at every pair of the undecided tiles. Only those that prove to be partial take room in the bit pool.
  ANYMASK_HD void decide(TileBitmap& bitmap, Bounds& bounds, uint32_t undecided, uint32_t cut_by_band, const Band& band,
                         int mask_head, int row, int first) const {
    ANYMASK_TEAM_SHARED uint32_t words[TileBitmap::kMaskTiles][kMaskTileWords];
    uint32_t some_visible = 0, some_hidden = 0, in_any_tile[kMaskTileWords / Workers::size()] = {};
    for (uint32_t left = undecided; left != 0; left &= left - 1) {
      const int n = lowest_bit(left);
      for (int thread = Workers::rank(); thread < kMaskTileWords; thread += Workers::size()) {
        uint32_t word = plan.program.word<Major::kQuery, Tables::kAny>(mask_head, row, first + n, thread);
        if ((cut_by_band >> n & 1) != 0) word &= band.within(row, first + n).word(thread);
        words[n][thread] = word;
        some_visible |= uint32_t{word != 0} << n;
        some_hidden |= uint32_t{word != kAllVisible} << n;
        in_any_tile[thread / Workers::size()] |= word;
      }
    }
    some_visible = Workers::bit_or(some_visible);
    if (some_visible == 0) return;
    for (int thread = Workers::rank(); thread < kMaskTileWords; thread += Workers::size()) {
      bounds.add_rows(in_any_tile[thread / Workers::size()], row, thread);
      for (const int n : {lowest_bit(some_visible), highest_bit(some_visible)})
        bounds.add_columns(words[n][thread], first + n, thread);
    }
    bitmap.visited |= some_visible;
    bitmap.partial = some_visible & Workers::bit_or(some_hidden);
    if (bitmap.partial == 0) return;

    using Count = unsigned long long;
    const Count claimed = Workers::leads() ? atomic_add<Count>(plan.partial_tiles, count_bits(bitmap.partial)) : 0;
    int ref = bitmap.first_ref = Workers::max(static_cast<int>(min<Count>(claimed, plan.capacity)));
    for (uint32_t left = bitmap.partial; left != 0 && ref < plan.capacity; left &= left - 1, ++ref) {
      for (int thread = Workers::rank(); thread < kMaskTileWords; thread += Workers::size()) {
        plan.stored(ref)[thread] = words[lowest_bit(left)][thread];
      }
    }
  }
};

}  // namespace

void classify_tiles(const Executor& executor, const PlanView& plan) {
  constexpr int64_t kEnoughTeams = 1 << 14;
  const int64_t ranges = int64_t{plan.batch} * plan.heads * plan.rows;
  const auto teams =
      static_cast<int>(min<int64_t>(ceil_div(kEnoughTeams, max<int64_t>(ranges, 1)), plan.bitmaps_per_row));
  for_each(
      executor, ranges * teams,
      ClassifyTiles{plan, teams, min(ceil_div(plan.bitmaps_per_row, max(teams, 1)), ClassifyTiles::kBitmapsAtOnce)});
}

}  // namespace anymask::planning
