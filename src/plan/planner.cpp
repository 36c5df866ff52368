#include "plan/planner.h"

#include "core/for_each.h"
#include "plan/granularity.h"

namespace anymask::planning {
namespace {

struct StartEntry {
  using Workers = Team<1>;
  Bands given;
  SavedLengths* lengths;
  GrowingExtent* extents;
  unsigned long long* mixed_cells;

  ANYMASK_HD void operator()(int64_t index) const {
    const auto batch = static_cast<int>(index);
    const Band band = given.of(batch);
    if (lengths != nullptr) lengths[batch] = {given.filled(batch), band.columns, band.rows};
    if (extents != nullptr) extents[batch] = {{-given.q_len, -given.kv_len}, {0, 0}};
    if (mixed_cells != nullptr && batch == 0) *mixed_cells = 0;
  }
};

struct ExpandCell {
  using Workers = Team<kCellWords>;
  PlanView plan;
  View visible;
  int heads;

  ANYMASK_HD void operator()(int64_t index) const {
    const Index4 at(index, heads, plan.rows, plan.columns);
    const auto batch = static_cast<int>(at.a), row = static_cast<int>(at.c), column = static_cast<int>(at.d);
    const int plane = plan.plane(batch, static_cast<int>(at.b), heads);
    const Band band = plan.bands.of(batch);
    const int slot = plan.slot(band, plane, row, column);
    for (int thread = Workers::rank(); thread < kCellWords; thread += Workers::size()) {
      const uint32_t word = plan.word(band, plane, row, column, slot, thread);
      for (int n = 0; n < kWordBits; ++n) {
        const int i = row * kCell + cell_row(thread, n), j = column * kCell + cell_column(thread, n);
        if (i >= plan.bands.q_len || j >= plan.bands.kv_len) continue;
        visible.as<uint8_t>()[visible.offset(batch, at.b, i, j)] = word >> n & 1;
      }
    }
  }
};

PlanView build_in(TokenOrder order, Executor& executor, const Recipe& recipe, const Layout& layout, void* storage) {
  const Layout::Parts parts = layout.divide(storage, order);
  const PlanView& plan = parts.view;
  for_each(executor, layout.batch, StartEntry{recipe.bands, parts.lengths, plan.extents, plan.mixed_cells});
  if (!plan.has_cells()) return plan;
  plan.patches ? tag_tokens(executor, reordered(recipe, plan.patches), layout, parts)
               : tag_tokens(executor, recipe, layout, parts);
  fill_cells(executor, plan);
  order_work(executor, plan);
  return plan;
}

}  // namespace

void build(Executor& executor, const Recipe& recipe, const Layout& layout, void* storage) {
  if (layout.bytes > 0) build_in(TokenOrder::kGiven, executor, recipe, layout, storage);
  if (layout.patches) build_in(TokenOrder::kAny, executor, recipe, layout, storage);
}

PlanView plan_for_call(Executor& executor, const Recipe& recipe, TokenOrder order) {
  const Layout layout = make_layout(recipe);
  if (layout.terms == 0) {
    PlanView plan = layout.divide(nullptr).view;
    plan.bands = recipe.bands;
    return plan;
  }
  return build_in(order, executor, recipe, layout, executor.scratch<std::byte>(static_cast<int64_t>(layout.bytes)));
}

void expand(const Executor& executor, const PlanView& plan, const Tensor& visible) {
  for_each(executor, visible.shape[0] * visible.shape[1] * plan.rows * plan.columns,
           ExpandCell{plan, View(visible), static_cast<int>(visible.shape[1])});
}

}  // namespace anymask::planning
