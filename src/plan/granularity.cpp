#include "plan/granularity.h"

#include <algorithm>
#include <vector>

#include "plan/plan_view.h"

namespace anymask::planning {
namespace {

/// The axes of a mask that is nothing but one neighbourhood, the contiguous one first; or none.
std::vector<mask::GridAxis> grid_of(const LoweredMask& lowered) {
  const mask::Window& window = lowered.bands.window;
  const bool is_open = std::min(window.left, window.right) == mask::Window::kUnbounded && !lowered.has_lengths &&
                       lowered.bands.limits.keys >= lowered.bands.kv_len;
  if (!is_open || !lowered.spaces.empty()) return {};
  std::vector<mask::GridAxis> axes;
  int64_t stride = 1;
  for (const LoweredTerm& leaf : lowered.terms) {
    const auto* axis = std::get_if<mask::GridAxis>(&leaf.kind);
    const auto [negated, joins, ands] = leaf.instruction;
    if (axis == nullptr || axis->stride != stride || axis->edge != mask::GridWindow::Edge::kCut || negated ||
        ands != low_bits(joins))
      return {};
    axes.push_back(*axis);
    stride *= axis->size;
  }
  return axes;
}

/// How much of an axis a mask tile's queries reach, if mask tiles are `side` long on it.
int64_t reach(const mask::GridAxis& axis, int64_t side) {
  return std::min<int64_t>(axis.size, side + 2 * round_up(int64_t{axis.left}, side));
}

}  // namespace

bool has_fine_blocks(const LoweredMask& lowered, Major side) {
  const auto is_fine = [&](const auto& kind) {
    if constexpr (requires { kind.q_size; }) {
      const int size = side == Major::kQuery ? kind.q_size : kind.kv_size;
      return kMaskTile / 2 <= min(size, kind.q_size) && size < kMaskTilesPerTile * kMaskTile;
    }
    return false;
  };
  return std::ranges::any_of(lowered.terms, [&](const LoweredTerm& leaf) { return std::visit(is_fine, leaf.kind); });
}

int64_t partial_tiles_in_squares(const LoweredMask& lowered) {
  constexpr int kSide = mask::TokenPermutation::kSide;
  int64_t tiles = ceil_div(lowered.bands.q_len, kMaskTile), axis = 0;
  for (const mask::GridAxis& own : grid_of(lowered))
    tiles *= axis++ < 2 ? ceil_div(reach(own, kSide), kSide) : reach(own, 1);
  return tiles;
}

mask::TokenPermutation choose_permutation(const LoweredMask& lowered) {
  constexpr int kSide = mask::TokenPermutation::kSide;
  const std::vector<mask::GridAxis> axes = grid_of(lowered);
  if (axes.size() < 2) return {};
  const mask::GridAxis &across = axes[0], &down = axes[1];
  const bool divides = across.size % kSide == 0 && lowered.bands.q_len / across.size % kSide == 0;
  const int64_t in_rows = reach(across, kMaskTile) * reach(down, ceil_div(kMaskTile, across.size));
  const int64_t in_squares = reach(across, kSide) * reach(down, kSide);
  // Few squares are full, and a partial tile costs about a quarter more.
  return mask::TokenPermutation(divides && 5 * in_squares < 4 * in_rows ? across.size : 0);
}

LoweredMask permuted(LoweredMask lowered, mask::TokenPermutation permutation) {
  lowered.spaces = {{IndexSpace::kOutermost, mask::Permuted{permutation}}};
  for (LoweredTerm& leaf : lowered.terms) leaf.space = 0;
  return lowered;
}

}  // namespace anymask::planning
