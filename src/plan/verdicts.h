// What the passes that classify supertiles and mask tiles have in common.
#pragma once

#include "core/for_each.h"
#include "plan/plan_view.h"

namespace anymask::planning {

using Warp = Team<kWarp>;

/// What the summaries say of 32 neighbours in a row.
struct Verdict {
  uint32_t full, undecided, cut_by_band;

  /// A warp calls it. `in_band(n)` and `by_program(n)` give the nth neighbour's state.
  template <class InBand, class ByProgram>
  ANYMASK_HD static Verdict of(InBand in_band, ByProgram by_program) {
    uint32_t full = 0, undecided = 0, cut_by_band = 0;
    for (int n = Warp::rank(); n < kWordBits; n += Warp::size()) {
      TileState state = in_band(n);
      cut_by_band |= uint32_t{state == kPartial} << n;
      if (state != kEmpty) state = state & by_program(n);
      full |= uint32_t{state == kFull} << n;
      undecided |= uint32_t{state == kPartial} << n;
    }
    return {Warp::bit_or(full), Warp::bit_or(undecided), Warp::bit_or(cut_by_band)};
  }
};

/// One row of the mask tiles in a supertile.
struct SupertileRow {
  const TaggedMask& program;
  const Band& band;
  int mask_head, row, first_column;

  ANYMASK_HD Verdict judge() const {
    return Verdict::of([&](int n) { return band.within(row, first_column + n).state(); },
                       [&](int n) { return program.state<Tables::kAny>(mask_head, row, first_column + n); });
  }

  /// A thread's word of the nth mask tile.
  ANYMASK_HD uint32_t word(const Verdict& verdict, int n, int thread) const {
    const uint32_t bits = program.word<Major::kQuery, Tables::kAny>(mask_head, row, first_column + n, thread);
    return (verdict.cut_by_band >> n & 1) != 0 ? bits & band.within(row, first_column + n).word(thread) : bits;
  }
};

/// The least and greatest visible query and key that one thread has met.
struct VisibleBounds {
  AtomicValidRanges own{{INT32_MIN, INT32_MIN}, {0, 0}};

  /// Of the full ones among 32 neighbours, each of which is `side` mask tiles each way.
  ANYMASK_HD void add_full(uint32_t full, int row, int first_column, int side = 1) {
    if (full == 0) return;
    add(Major::kQuery, tokens_of(row * side, side));
    const int count = highest_bit(full) + 1 - lowest_bit(full);
    add(Major::kKey, tokens_of((first_column + lowest_bit(full)) * side, count * side));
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

  /// A warp calls it.
  ANYMASK_HD void grow(AtomicValidRanges& ranges) const {
    ANYMASK_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int negated_begin = Warp::max(own.negated_begin[side]), end = Warp::max(own.end[side]);
      if (!Warp::leads() || end == 0) continue;
      atomic_max(&ranges.negated_begin[side], negated_begin);
      atomic_max(&ranges.end[side], end);
    }
  }

 private:
  ANYMASK_HD void add(Major side, Range tokens) {
    const auto n = static_cast<int>(side);
    own.negated_begin[n] = max(own.negated_begin[n], -tokens.begin);
    own.end[n] = max(own.end[n], tokens.end);
  }
};

}  // namespace anymask::planning
