// Windows on a row-major grid of tokens, such as an image or a video.
#pragma once

#include "core/portability.h"

namespace anymask::mask {

/// The window along one axis. Tokens with the same remainder by `dilation` form a line, and have a place in it. Each
/// `group` places share the window of their leader. A later place never has an earlier window.
struct GridWindow {
  /// At the end of a line, a window is cut, or shifted to lie inside. A causal one is cut, and ends at its own token.
  enum class Edge { kCut, kShifted, kCausal };

  /// The tokens between neighbours, and the axis's length.
  int stride = 1, size = 1;
  /// How many places it reaches from the leader.
  int left = 0, right = 0;
  Edge edge = Edge::kCut;
  int group = 1, dilation = 1;
  /// Only a backward pass makes such a window, for its patches of keys.
  bool is_transposed = false;

  ANYMASK_HD int line_length(int line) const { return ceil_div(size - line, dilation); }

  /// The places that one sees, in a line of this length.
  ANYMASK_HD Range around(int place, int length) const {
    const int leader = min(place / group * group + (edge == Edge::kCausal ? group - 1 : group / 2), length - 1);
    const int first = max(edge == Edge::kShifted ? min(leader - left, length - 1 - right - left) : leader - left, 0);
    return {first, 1 + (edge == Edge::kShifted  ? first + left + right
                        : edge == Edge::kCausal ? place
                                                : min(leader + right, length - 1))};
  }

  /// The places that any of some sees; or, if it is transposed, that see any of them.
  ANYMASK_HD Range around(Range places, int length) const {
    if (places.empty()) return {};
    if (!is_transposed) return {around(places.begin, length).begin, around(places.end - 1, length).end};
    return {first_above(length, places.begin, [&](int place) { return around(place, length).end; }),
            first_above(length, places.end - 1, [&](int place) { return around(place, length).begin; })};
  }

  /// The most of those for `side` neighbours, the first of which is at a multiple of that.
  int most_around(int side) const {
    const int64_t window = int64_t{left} + right + 1, length = line_length(0);
    if (!is_transposed)
      return static_cast<int>(min(window + (group % side == 0 ? 0 : round_up(side - 1, group)), length));
    // The shifted windows at one end of a line, or at both, may all reach the same place.
    const int64_t within = window + side + 2 * int64_t{group - 1};
    const int64_t shifted = edge != Edge::kShifted ? 0 : length < window + within ? length : max(left, right);
    return static_cast<int>(min(within + shifted, length));
  }
};

/// A grid's windows, and the global tokens before and after it, which see and are seen by all.
struct Grid {
  static constexpr int kAxes = 3;
  /// The contiguous one is last. A grid of fewer starts with axes of size 1.
  GridWindow axes[kAxes];
  int before = 0, after = 0;

  ANYMASK_HD int cells() const { return axes[0].stride * axes[0].size; }
  ANYMASK_HD bool is_transposed() const { return axes[0].is_transposed; }

  Grid transposed() const {
    Grid other = *this;
    for (GridWindow& axis : other.axes) axis.is_transposed = true;
    return other;
  }
};

}  // namespace anymask::mask
