#include "plan/patches.h"

#include <algorithm>
#include <array>
#include <vector>

#include "plan/mask_tile.h"

namespace anymask::planning {
namespace {

constexpr int kQTile = kMaskTilesPerTile * kMaskTile;

/// What a patch costs beside its keys: its prologue and epilogue, and the rest of its last iteration.
constexpr double kKeysPerPatch = 200;

/// An axis, cut into patches of one side.
struct Cut {
  int side;
  /// The patches, and the mean of the places that one sees.
  double count, seen = 0;

  Cut(const mask::GridWindow& axis, int side) : side(side) {
    constexpr int kSamples = 16;
    const int length = axis.line_length(0), patches = ceil_div(length, side), samples = min(patches, kSamples);
    count = static_cast<double>(axis.dilation) * patches;
    for (int n = 0; n < samples; ++n) {
      // Samples are evenly spaced, but also meet the groups of a strided window at every phase.
      const int first = Range{0, patches}.split(n, samples).begin,
                patch = min(first + n % (patches / samples), patches - 1);
      seen +=
          static_cast<double>(axis.around((Range{0, side} + patch * side) & Range{0, length}, length).size()) / samples;
    }
  }
};

/// The keys that all patches visit.
double cost_of(const mask::Grid& grid, const Cut& first, const Cut& second, const Cut& third) {
  return first.count * second.count * third.count *
         (first.seen * second.seen * third.seen + grid.before + grid.after + kKeysPerPatch);
}

double cost_of(const Patches& patches) {
  const mask::GridWindow* axes = patches.grid.axes;
  return cost_of(patches.grid, {axes[0], patches.sides[0]}, {axes[1], patches.sides[1]}, {axes[2], patches.sides[2]});
}

/// The same, roughly, for Q tiles of neighbouring tokens, which visit whole mask tiles.
double cost_in_tiles(const mask::Grid& grid) {
  double keys = 1;
  for (int axis = mask::Grid::kAxes - 1; axis >= 0; --axis) {
    const mask::GridWindow& own = grid.axes[axis];
    const int run = min(ceil_div(kQTile, own.stride), own.size), lines = min(run, own.dilation);
    const double places = Cut(own, min(ceil_div(run, own.dilation), own.line_length(0))).seen;
    // Where a mask tile spans several tokens of an axis, it has all lines, and overhangs the window.
    const int overhang = kMaskTile / own.stride;
    keys *= min<double>(places * (overhang >= own.dilation ? own.dilation : lines) + overhang, own.size);
  }
  return static_cast<double>(grid.cells()) / kQTile * (keys + grid.before + grid.after + kKeysPerPatch);
}

/// Patches with neighbouring numbers run at the same time, and share their boxes through L2. Those of a transposed grid
/// also keep dO and the sums of dQ there, so they count first along the axis on which boxes overlap most.
Patches numbered(Patches patches) {
  std::array order{2, 1, 0};
  const auto overlap = [&](int axis) {
    return Cut(patches.grid.axes[axis], patches.sides[axis]).seen / patches.sides[axis];
  };
  if (patches.grid.is_transposed()) std::ranges::stable_sort(order, std::greater(), overlap);
  int stride = 1;
  for (const int axis : order) patches.strides[axis] = stride, stride *= patches.count_along(axis);
  return patches;
}

}  // namespace

int64_t Patches::most_keys() const {
  int64_t keys = 1;
  for (int axis = 0; axis < mask::Grid::kAxes; ++axis) keys *= grid.axes[axis].most_around(sides[axis]);
  return keys + grid.before + grid.after;
}

Patches choose_patches(const mask::Grid& grid, int tokens) {
  constexpr int kEverySide = 16;  // longer ones double
  std::vector<Cut> cuts[mask::Grid::kAxes];
  for (int axis = 0; axis < mask::Grid::kAxes; ++axis) {
    const int longest = min(tokens, grid.axes[axis].line_length(0));
    for (int side = 1; side < longest; side += side < kEverySide ? 1 : side)
      cuts[axis].emplace_back(grid.axes[axis], side);
    cuts[axis].emplace_back(grid.axes[axis], longest);
  }
  Patches best{grid, {1, 1, 1}};
  double least = cost_of(best);
  for (const Cut& first : cuts[0]) {
    for (const Cut& second : cuts[1]) {
      for (const Cut& third : cuts[2]) {
        if (first.side * second.side * third.side > tokens) break;
        if (const double cost = cost_of(grid, first, second, third); cost < least)
          least = cost, best = {grid, {first.side, second.side, third.side}};
      }
    }
  }
  return numbered(best);
}

bool gains_from_patches(const mask::Grid& grid) {
  // A gathered key costs more, and so do the passes around the kernels.
  constexpr double kMargin = 1.3;
  constexpr int kFewestCells = 1024;
  return grid.cells() >= kFewestCells && kMargin * cost_of(choose_patches(grid, kQTile)) < cost_in_tiles(grid);
}

}  // namespace anymask::planning
