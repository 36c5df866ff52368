// The pass that makes the union of a patch of a grid (plan/patches.h). Its keys are the global tokens before the grid,
// the patch's box row by row, and the global tokens after.
//
// Planes and rows come in a rotated order, in which the nth is at a place equal to n modulo their number. CTAs whose
// boxes overlap then reach the same keys at the same time, and share them through L2 however large the window is.
#pragma once

#include "attention/list_sources.h"

namespace anymask::gather {

template <class Part>
struct UniteGrid {
  using Workers = Team<4 * kPassThreads>;
  static constexpr int kStepsAtOnce = 512;
  Unions unions;
  Grouping grouping;
  int first_union;
  Part within;

  struct Token {
    int query;
    /// The places that it sees, counted from the corner of the patch's keys; and the bounds that `within` sets.
    Range window[mask::Grid::kAxes], reach;
  };

  struct Shared {
    Token tokens[kMaxTokens];
    /// For each step, the keys that any token sees, in halves; and whether any does not see all.
    uint32_t seen[kStepsAtOnce][2];
    bool is_partial[kStepsAtOnce];
    TokenSet seeing;
  };

  ANYMASK_HD void operator()(int64_t own_index) const {
    ANYMASK_TEAM_SHARED alignas(16) std::byte memory[sizeof(Shared)];
    auto& shared = reinterpret_cast<Shared&>(memory);
    const auto index = static_cast<int>(own_index);
    const mask::Grid& grid = grouping.patches.grid;
    const planning::Box patch = grouping.patches.at((first_union + index) % grouping.per_head), box = patch.keys(grid);
    Place at = grouping.at(first_union + index);
    at.tokens = {0, patch.size()};
    const int tokens = patch.size(), size = tokens == 0 ? 0 : grid.before + box.size() + grid.after;
    const int steps = ceil_div(size, kMaskTile);

    Workers::sync();
    for (int n = Workers::rank(); n < tokens; n += Workers::size()) {
      const planning::Box cell = patch.at(n), window = cell.keys(grid);
      Token& own = shared.tokens[n];
      own.query = unions.queries_of(index)[n] = cell.first_token(grid), own.reach = within.reach(at, own.query);
      ANYMASK_UNROLL
      for (int axis = 0; axis < mask::Grid::kAxes; ++axis)
        own.window[axis] = window.places[axis] - box.places[axis].begin;
    }
    if (Workers::leads()) shared.seeing = {};
    for (int first = 0; first < steps; first += kStepsAtOnce)
      write_steps(shared, at, box, index, {first, min(first + kStepsAtOnce, steps)});
    Workers::sync();
    if (Workers::leads()) unions.unions[index] = Sources<Part>::described(at, size, steps, shared.seeing);
  }

  ANYMASK_HD void write_steps(Shared& shared, const Place& at, const planning::Box& box, int index, Range steps) const {
    Workers::sync();
    for (int n = Workers::rank(); n < steps.size(); n += Workers::size())
      shared.seen[n][0] = shared.seen[n][1] = 0, shared.is_partial[n] = false;
    Workers::sync();
    for (int n = Workers::rank(); n < at.tokens.size() * steps.size(); n += Workers::size()) {
      const int token = n / steps.size(), step = n % steps.size();
      const KeyBits bits = unions.words_of(index, token)[steps.begin + step] =
          bits_at(at, box, shared.tokens[token], steps.begin + step);
      team_or(shared.seen[step], static_cast<uint32_t>(bits)), team_or(shared.seen[step] + 1, bits >> kWordBits);
      if (~bits != 0) shared.is_partial[step] = true;
      if (bits != 0 && !shared.seeing.contains(token)) planning::set_bits(shared.seeing.words, {token, token + 1});
    }
    Workers::sync();
    // A key that no token sees may be padding, and hold NaN.
    for (int n = Workers::rank(); n < steps.size() * kMaskTile; n += Workers::size()) {
      const int step = n / kMaskTile, place = steps.begin * kMaskTile + n;
      const bool is_seen = (shared.seen[step][n % kMaskTile / kWordBits] >> n % kWordBits & 1) != 0;
      unions.keys_of(index)[place] = is_seen ? key_at(box, place) : kNoKey;
      if (n % kMaskTile == 0) unions.states_of(index)[steps.begin + step] = shared.is_partial[step] ? kPartial : kFull;
    }
  }

  ANYMASK_HD int key_at(const planning::Box& box, int place) const {
    const mask::Grid& grid = grouping.patches.grid;
    const int in_box = place - grid.before, width = box.places[2].size(), height = box.places[1].size();
    if (in_box < 0 || in_box >= box.size()) return in_box < 0 ? place : place - box.size() + grid.cells();
    return box.token(grid, box.places[0].begin + rotated(box.places[0], in_box / width / height),
                     box.places[1].begin + rotated(box.places[1], in_box / width % height),
                     box.places[2].begin + in_box % width);
  }

  /// How far the nth of some places is from their first.
  ANYMASK_HD static int rotated(Range places, int n) {
    return (n + places.size() - places.begin % places.size()) % places.size();
  }

  ANYMASK_HD KeyBits bits_at(const Place& at, const planning::Box& box, const Token& token, int step) const {
    const mask::Grid& grid = grouping.patches.grid;
    const Range places = tokens_of(step);
    KeyBits bits = 0;
    // Some of the union's places hold keys that are evenly spaced from `key` on.
    const auto add_run = [&](Range run, int key, int spacing) {
      const auto count_below = [&](int limit) {
        return spacing == 1 ? limit - key : ceil_div(max(limit - key, 0), spacing);
      };
      const Range reached = Range{count_below(token.reach.begin), count_below(token.reach.end)} & Range{0, run.size()};
      const Range own = (reached + run.begin) & places;
      bits |= bits_of(own, step);
      if constexpr (!std::is_same_v<Part, BandPart>) {
        for (int place = own.begin; place < own.end; ++place) {
          if (!within.shows(at, token.query, key + (place - run.begin) * spacing))
            bits &= ~(KeyBits{1} << place % kMaskTile);
        }
      }
    };
    if (places.begin < grid.before) add_run({0, grid.before}, 0, 1);
    const int end = grid.before + box.size(), width = box.places[2].size(), height = box.places[1].size();
    if (places.end > end) add_run({end, end + grid.after}, grid.before + grid.cells(), 1);

    const int first_row = max(places.begin - grid.before, 0) / width;
    int plane = rotated(box.places[0], first_row / height), row = rotated(box.places[1], first_row % height);
    int rows_left = height - first_row % height;
    for (int start = grid.before + first_row * width; start < min(places.end, end); start += width) {
      if (token.window[0].contains(plane) && token.window[1].contains(row)) {
        const int key = box.token(grid, box.places[0].begin + plane, box.places[1].begin + row,
                                  box.places[2].begin + token.window[2].begin);
        add_run(token.window[2] + start, key, grid.axes[2].dilation);
      }
      if (++row == height) row = 0;
      if (--rows_left == 0) rows_left = height, plane = plane + 1 == box.places[0].size() ? 0 : plane + 1;
    }
    return bits;
  }
};

}  // namespace anymask::gather
