#include "plan/granularity.h"

#include <algorithm>
#include <vector>

#include "plan/plan_view.h"

namespace anymask::planning {
namespace {

/// The axes of a mask that is nothing but one neighbourhood, the contiguous one first; or none.
std::vector<mask::GridAxis> grid_of(const Recipe& recipe) {
  const mask::Window& window = recipe.bands.window;
  const bool is_open = std::min(window.left, window.right) == mask::Window::kUnbounded && !recipe.has_lengths &&
                       recipe.bands.limits.keys >= recipe.bands.kv_len;
  if (!is_open || !recipe.frames.empty()) return {};
  std::vector<mask::GridAxis> axes;
  int64_t stride = 1;
  for (const Ingredient& ingredient : recipe.ingredients) {
    const auto* axis = std::get_if<mask::GridAxis>(&ingredient.kind);
    const Term& term = ingredient.term;
    if (axis == nullptr || axis->stride != stride || term.negated || term.ands != low_bits(term.joins)) return {};
    axes.push_back(*axis);
    stride *= axis->size;
  }
  return axes;
}

/// How much of an axis a cell's queries reach, if cells are `side` long on it.
int64_t reach(const mask::GridAxis& axis, int64_t side) {
  return std::min<int64_t>(axis.size, side + 2 * round_up(int64_t{axis.radius}, side));
}

}  // namespace

bool has_fine_blocks(const Recipe& recipe) {
  return std::any_of(recipe.ingredients.begin(), recipe.ingredients.end(), [](const Ingredient& ingredient) {
    const auto* blocks = std::get_if<mask::Blocks>(&ingredient.kind);
    return blocks != nullptr && kCell / 2 <= blocks->q_size && blocks->q_size < kTileCells * kCell;
  });
}

mask::Patches choose_patches(const Recipe& recipe) {
  constexpr int kSide = mask::Patches::kSide;
  const std::vector<mask::GridAxis> axes = grid_of(recipe);
  if (axes.size() < 2) return {};
  const mask::GridAxis &across = axes[0], &down = axes[1];
  const bool divides = across.size % kSide == 0 && recipe.bands.q_len / across.size % kSide == 0;
  const int64_t in_rows = reach(across, kCell) * reach(down, ceil_div(kCell, across.size));
  const int64_t in_patches = reach(across, kSide) * reach(down, kSide);
  // Few patches are full, and a partial cell costs about a quarter more.
  return mask::Patches(divides && 5 * in_patches < 4 * in_rows ? across.size : 0);
}

Recipe reordered(Recipe recipe, mask::Patches patches) {
  recipe.frames = {{Frame::kOutermost, mask::InPatches{patches}}};
  for (Ingredient& ingredient : recipe.ingredients) ingredient.frame = 0;
  return recipe;
}

}  // namespace anymask::planning
