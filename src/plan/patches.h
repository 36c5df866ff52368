// How attention follows a window on a grid. In the tokens' own order, the window is many thin diagonals, and nearly all
// pairs of the tiles that they cross are hidden. But a compact patch of queries sees a compact box of keys. So a Q tile
// is a patch, and its union (plan/unions.h) is that box, which starts at the window's corner and has no padding:
//
//   . . . . . . . . . .
//   . k k k k k k . . .
//   . k q q q q k . . .      a patch of 2 x 4, and its keys at radius 1
//   . k q q q q k . . .
//   . k k k k k k . . .
//
// The backward pass may follow the transposed grid instead: a patch of keys, and the box of queries that see it.
#pragma once

#include "mask/grid.h"

namespace anymask::planning {

/// Some places along each axis of a grid, in one line of each.
struct Box {
  Range places[mask::Grid::kAxes];
  int lines[mask::Grid::kAxes];

  ANYMASK_HD int size() const { return places[0].size() * places[1].size() * places[2].size(); }

  /// Its nth token, counting row-major.
  ANYMASK_HD Box at(int n) const {
    Box own = *this;
    ANYMASK_UNROLL
    for (int axis = mask::Grid::kAxes - 1; axis >= 0; n /= places[axis--].size())
      own.places[axis] = Range{0, 1} + (places[axis].begin + n % places[axis].size());
    return own;
  }

  /// The index of the token at these places.
  ANYMASK_HD int token(const mask::Grid& grid, int first, int second, int third) const {
    const auto along = [&](int axis, int place) {
      return (place * grid.axes[axis].dilation + lines[axis]) * grid.axes[axis].stride;
    };
    return grid.before + along(0, first) + along(1, second) + along(2, third);
  }

  ANYMASK_HD int first_token(const mask::Grid& grid) const {
    return token(grid, places[0].begin, places[1].begin, places[2].begin);
  }

  /// The keys that any of its tokens sees.
  ANYMASK_HD Box keys(const mask::Grid& grid) const {
    Box seen = *this;
    ANYMASK_UNROLL
    for (int axis = 0; axis < mask::Grid::kAxes; ++axis)
      seen.places[axis] = grid.axes[axis].around(places[axis], grid.axes[axis].line_length(lines[axis]));
    return seen;
  }
};

/// A grid, cut into patches. Those at its far edges may be smaller.
struct Patches {
  mask::Grid grid;
  int sides[mask::Grid::kAxes];
  /// How far apart the numbers of neighbouring patches are along each axis.
  int strides[mask::Grid::kAxes];

  ANYMASK_HD int count_along(int axis) const {
    return grid.axes[axis].dilation * ceil_div(grid.axes[axis].line_length(0), sides[axis]);
  }

  ANYMASK_HD Box at(int n) const {
    Box patch;
    ANYMASK_UNROLL
    for (int axis = 0; axis < mask::Grid::kAxes; ++axis) {
      const mask::GridWindow& own = grid.axes[axis];
      const int along = n / strides[axis] % count_along(axis), line = patch.lines[axis] = along % own.dilation;
      patch.places[axis] =
          (Range{0, sides[axis]} + along / own.dilation * sides[axis]) & Range{0, own.line_length(line)};
    }
    return patch;
  }

  int64_t count() const { return int64_t{count_along(0)} * count_along(1) * count_along(2); }

  /// The most keys that a patch sees, the global ones included.
  int64_t most_keys() const;
};

/// The patches of at most so many tokens under which kernels take the fewest steps.
Patches choose_patches(const mask::Grid& grid, int tokens);

/// Whether that is clearly faster than a plan in tiles.
bool gains_from_patches(const mask::Grid& grid);

}  // namespace anymask::planning
