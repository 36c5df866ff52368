#include "anymask/inspect.h"

#include "core/check.h"
#include "core/for_each.h"
#include "plan/layout.h"

namespace anymask {
namespace {

using planning::PlanView;
using Count = unsigned long long;

/// The cells of one plane.
struct Cells {
  const PlanView& plan;
  int plane;
  planning::Band band = plan.bands.of(plane / plan.heads);

  ANYMASK_HD Range columns_near(int row) const { return planning::cells_of(band.seen_by(planning::tokens_of(row))); }

  /// The visible pairs of a cell that lie among these queries and keys.
  ANYMASK_HD int visible(int row, int column, int slot, Range queries, Range keys) const {
    queries = queries & planning::tokens_of(row), keys = keys & planning::tokens_of(column);
    if (slot == planning::kEmptySlot) return 0;
    if (slot == planning::kFullSlot) return queries.size() * keys.size();
    const auto corner = [&](int rows, int columns, int thread) {
      return planning::Band{{-rows, columns}, rows, columns}.within(row, column).word(thread);
    };
    int count = 0;
    for (int thread = 0; thread < planning::kCellWords; ++thread) {
      const uint32_t outside = corner(queries.begin, keys.end, thread) | corner(queries.end, keys.begin, thread);
      count += count_bits(plan.word(band, plane, row, column, slot, thread) & corner(queries.end, keys.end, thread) &
                          ~outside);
    }
    return count;
  }
};

struct Totals {
  Count mixed, full, unstored, visible_pairs;
};

struct CountRow {
  using Workers = Team<kWarp>;
  PlanView plan;
  Totals* totals;

  ANYMASK_HD void operator()(int64_t index) const {
    const Cells cells{plan, static_cast<int>(index / plan.rows)};
    const auto row = static_cast<int>(index % plan.rows);
    const Range columns = cells.columns_near(row);
    Totals own{};
    for (int column = columns.begin + Workers::rank(); column < columns.end; column += Workers::size()) {
      const int slot = plan.slot(cells.band, cells.plane, row, column);
      if (slot == planning::kEmptySlot) continue;
      ++(slot == planning::kFullSlot ? own.full : own.mixed);
      if (slot == planning::kUnstoredSlot || planning::is_band_slot(slot)) ++own.unstored;
      own.visible_pairs += cells.visible(row, column, slot, planning::tokens_of(row), planning::tokens_of(column));
    }
    for (const auto field : {&Totals::mixed, &Totals::full, &Totals::unstored, &Totals::visible_pairs}) {
      const Count sum = Workers::sum(own.*field);
      if (Workers::leads()) atomic_add(&(totals->*field), sum);
    }
  }
};

struct ShadePixel {
  using Workers = Team<kWarp>;
  PlanView plan;
  int plane, rows, columns;
  View image;

  ANYMASK_HD static Range share(int64_t pixel, int pixels, int length) {
    return {static_cast<int>(pixel * length / pixels), static_cast<int>((pixel + 1) * length / pixels)};
  }

  ANYMASK_HD void operator()(int64_t pixel) const {
    const Cells cells{plan, plane};
    const Range queries = share(pixel / columns, rows, plan.bands.q_len);
    const Range keys = share(pixel % columns, columns, plan.bands.kv_len);
    Count count = 0;
    for (int row = planning::cells_of(queries).begin; row < planning::cells_of(queries).end; ++row) {
      const Range across = planning::cells_of(keys) & cells.columns_near(row);
      for (int column = across.begin + Workers::rank(); column < across.end; column += Workers::size()) {
        count += cells.visible(row, column, plan.slot(cells.band, plane, row, column), queries, keys);
      }
    }
    const double density = static_cast<double>(Workers::sum(count)) / queries.size() / keys.size();
    if (Workers::leads()) image.store(image.offset(pixel / columns, pixel % columns), static_cast<float>(density));
  }
};

struct CountSquare {
  using Workers = Team<1>;
  PlanView plan;
  int side, rows, columns;
  View counts;

  ANYMASK_HD void operator()(int64_t index) const {
    const Index4 at(index, rows, columns);
    const auto first_row = static_cast<int>(at.b * side), first_column = static_cast<int>(at.c * side);
    int count = 0;
    for (int head = 0; head < plan.heads; ++head) {
      const Cells cells{plan, static_cast<int>(at.a) * plan.heads + head};
      for (int row = first_row; row < first_row + side; ++row) {
        const Range across = Range{first_column, first_column + side} & cells.columns_near(row);
        for (int column = across.begin; column < across.end; ++column) {
          if (plan.slot(cells.band, cells.plane, row, column) != planning::kEmptySlot) ++count;
        }
      }
    }
    counts.as<int32_t>()[counts.offset(at.a, at.b, at.c)] = count;
  }
};

}  // namespace

void count_tiles(const Plan& plan, int64_t block, const Tensor& counts, const Context& context) {
  const PlanView view = plan.layout().divide(plan.storage()).view;
  require(0 < block && block <= kMaxLength && block % planning::kCell == 0, "block is ", block,
          ", but must be a multiple of 64");
  const auto side = static_cast<int>(block / planning::kCell);
  const int rows = ceil_div(view.rows, side), columns = ceil_div(view.columns, side);
  Argument{"counts", counts}
      .has_type(DType::kInt32)
      .has_shape({view.batch, rows, columns})
      .is_on(plan.device())
      .is_writable();
  const Executor executor(plan.device(), context);
  for_each(executor, counts.elements(), CountSquare{view, side, rows, columns, View(counts)});
}

PlanStats stats(const Plan& plan, const Context& context) {
  const PlanView view = plan.layout().divide(plan.storage()).view;
  const int64_t rows = int64_t{view.batch} * view.heads * view.rows;
  Executor executor(plan.device(), context);
  auto* on_device = executor.zeroed_scratch<Totals>(1);
  for_each(executor, rows, CountRow{view, on_device});
  Totals totals{};
  executor.download(&totals, on_device, sizeof(totals));
  const auto mixed = static_cast<int64_t>(totals.mixed), full = static_cast<int64_t>(totals.full);
  return {rows * view.columns - mixed - full,         mixed,       full, static_cast<int64_t>(totals.unstored),
          static_cast<int64_t>(totals.visible_pairs), plan.bytes()};
}

void density(const Plan& plan, int batch, int head, const Tensor& image, const Context& context) {
  const PlanView view = plan.layout().divide(plan.storage()).view;
  Argument{"image", image}.has_type(DType::kFloat32).has_rank(2, "[rows, columns]").is_on(plan.device()).is_writable();
  require(image.shape[0] <= view.bands.q_len && image.shape[1] <= view.bands.kv_len, "image has shape ", image.sizes(),
          ", which is finer than the mask's ", view.bands.q_len, " x ", view.bands.kv_len);
  require(batch >= 0 && (view.batch == 1 || batch < view.batch), "batch is ", batch, ", but the mask has ", view.batch);
  require(head >= 0 && (view.heads == 1 || head < view.heads), "head is ", head, ", but the mask has ", view.heads);
  const Executor executor(plan.device(), context);
  for_each(executor, image.elements(),
           ShadePixel{view, view.plane(batch, head, view.heads), static_cast<int>(image.shape[0]),
                      static_cast<int>(image.shape[1]), View(image)});
}

}  // namespace anymask
