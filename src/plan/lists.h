// Masks in which the model lists each query's keys. Nearly every mask tile of such a mask is partial, so it is not
// planned in tiles. It is taken apart as
//
//   (lists & within) | beside
//
// where the other two are ordinary masks, and most often bands. A plan keeps theirs, and a copy of the lists. What
// kernels follow is made from those in each call (plan/unions.h), since it depends on how the heads share their keys.
//
// A window on a grid (plan/patches.h) is followed in the same way, as `grid & within`.
#pragma once

#include <optional>

#include "core/executor.h"
#include "plan/layout.h"

namespace anymask::planning {

/// `Part` is a lowered mask, its layout, its plan, or a direct mask.
template <class Part>
struct AroundLists {
  mask::Lists lists;
  Part within;
  std::optional<Part> beside;
  /// At most so many keys are visible in `beside` to the queries of one Q tile.
  int beside_keys;
  /// Whether `within` shows all that `beside` does, and so has the valid ranges of the whole mask.
  bool is_bounded;
  /// Whether the other parts have no lists of their own. Those are planned as tables.
  bool is_alone = true;
  /// If there is one, it takes the place of the lists.
  std::optional<mask::Grid> grid = {};
  /// The whole mask, where there is a grid and `within` is more than a band. It serves what needs a plan in tiles.
  std::optional<Part> whole = {};

  template <class Change>
  auto map(Change change) const {
    AroundLists<decltype(change(within))> changed{lists, change(within), {}, beside_keys, is_bounded, is_alone, grid};
    if (whole) changed.whole = change(*whole);
    if (beside) changed.beside = change(*beside);
    return changed;
  }
};

struct LoweredLists : AroundLists<LoweredMask> {};
using PlannedLists = AroundLists<PlanView>;

/// The storage holds the plan of `within`, that of `beside` or `whole`, and the lists as contiguous int32.
struct ListsLayout : AroundLists<Layout> {
  explicit ListsLayout(const LoweredLists& lowered);

  size_t bytes() const;
  void build(Executor& executor, const LoweredLists& lowered, void* storage) const;
  PlannedLists view(void* storage) const;

 private:
  size_t other_bytes() const { return (beside ? beside->bytes : 0) + (whole ? whole->bytes : 0); }
  Tensor copy_in(void* storage) const;
};

/// As `lower_mask`, but for attention and its plans. It takes the mask apart if only & and | lie above its lists, or
/// only & above a grid that gains from it.
LoweredMask lower_around_lists(const Mask& mask, const Shape& shape, const EntryLengths& lengths);

inline const mask::Lists kNoLists{{}, 1, 1, 0, 0, 1, kMaskTile};

/// A mask that has no lists, in the same form. That is how it reaches the kernels that take the widest heads.
template <class Part>
AroundLists<Part> without_lists(const Part& part, int kv_len) {
  return {kNoLists, part, part, kv_len, true};
}

/// The mask's plan in tiles after all, in scratch memory. It takes a flag for each block that a list might name; and
/// one for each pair, if another part of the mask is more than a band.
PlanView plan_in_tiles(Executor& executor, const PlannedLists& planned);

/// That of any plan.
PlanView tiles_of(Executor& executor, const Layout& layout, void* storage);

}  // namespace anymask::planning
