#include "plan/layout.h"

#include <algorithm>

#include "core/check.h"
#include "plan/granularity.h"

namespace anymask::planning {
namespace {

// Ordinary masks have a few mixed cells in each row. The floor makes room for all cells of a short sequence.
constexpr int64_t kPoolCellsPerRow = 8;
constexpr int64_t kLeastPoolCells = 16384;
constexpr int64_t kCellBytes = kCellWords * sizeof(uint32_t);

/// Hands out consecutive arrays. Given null, it only counts.
class Divider {
 public:
  explicit Divider(void* storage) : storage_(static_cast<std::byte*>(storage)) {}

  template <class T>
  void take(T*& array, int64_t count) {
    array = storage_ == nullptr ? nullptr : reinterpret_cast<T*>(storage_ + used_);
    used_ += round_up(count * sizeof(T), 128);
  }

  size_t used() const { return used_; }

 private:
  std::byte* storage_;
  size_t used_ = 0;
};

Side side_of(int cells, int cells_across) {
  const int tiles = ceil_div(cells, kTileCells);
  return {tiles, tiles, ceil_div(cells_across, kWordBits), nullptr, nullptr, nullptr, nullptr};
}

void read_saved_lengths(Bands& bands, SavedLengths* saved, int batch) {
  const auto field = [&](int index) {
    return View(Tensor(reinterpret_cast<int*>(saved) + index, DType::kInt32, {}, {batch}, {3}));
  };
  bands.kv_lengths = field(0);
  bands.limits.keys_by_entry = field(1);
  bands.limits.queries_by_entry = field(2);
}

void divide_cells(PlanView& view, Divider& divider) {
  const int64_t planes = int64_t{view.batch} * view.heads;
  Formula& formula = view.formula;
  const int64_t term_rows = planes * formula.terms * view.rows, term_columns = planes * formula.terms * view.columns;
  divider.take(formula.term, formula.terms);
  divider.take(formula.query_tags, term_rows * kCell);
  divider.take(formula.key_tags, term_columns * kCell);
  divider.take(formula.query_summaries, term_rows);
  divider.take(formula.key_summaries, term_columns);
  divider.take(view.mixed_cells, 1);
  divider.take(view.extents, view.batch);
  divider.take(view.strips, planes * view.rows * view.strips_per_row);
  // Tiles of keys are cut at twice their mean length, which adds at most half as many pieces again.
  Side& keys = view.sides[static_cast<int>(Major::kKey)];
  keys.pieces += keys.tiles / 2;
  for (Side& side : view.sides) {
    divider.take(side.visits, planes * side.tiles * side.words);
    divider.take(side.lines, planes * side.tiles);
    divider.take(side.longest_first, planes * side.pieces);
    divider.take(side.in_order, planes * side.pieces);
  }
  divider.take(view.pool, int64_t{view.capacity} * kCellWords);
}

}  // namespace

Layout::Parts Layout::divide(void* storage, TokenOrder order) const {
  Parts parts{};
  PlanView& view = parts.view;
  if (patches && order == TokenOrder::kAny) {
    view.patches = patches;
    storage = static_cast<std::byte*>(storage) + bytes / 2;
  }
  view.is_fine = is_fine || view.patches;
  view.bands = bands;
  view.batch = batch;
  view.heads = heads;
  view.rows = ceil_div(bands.q_len, kCell);
  view.columns = ceil_div(bands.kv_len, kCell);
  view.sides[0] = side_of(view.rows, view.columns);
  view.sides[1] = side_of(view.columns, view.rows);
  view.formula.terms = terms;
  view.formula.rows = view.rows;
  view.formula.columns = view.columns;
  view.formula.storage = static_cast<std::byte*>(storage);
  view.strips_per_row = ceil_div(view.columns, Strip::kCells);
  view.capacity = capacity;

  Divider divider(storage);
  if (has_lengths) divider.take(parts.lengths, batch);
  if (parts.lengths != nullptr) read_saved_lengths(view.bands, parts.lengths, batch);
  if (terms > 0) divide_cells(view, divider);
  divider.take(parts.tables, table_bytes);
  parts.bytes = divider.used();
  return parts;
}

int64_t copied_table_bytes(const mask::Kind& kind) {
  if (const auto* blocks = std::get_if<mask::Blocks>(&kind)) {
    return int64_t{blocks->shape[0]} * blocks->shape[1] * blocks->shape[2] * blocks->shape[3];
  }
  if (const auto* tree = std::get_if<mask::Tree>(&kind)) return tree->batch * (tree->nodes + 1L) * (tree->nodes + 1L);
  const auto is_table = []<class Kind>(const Kind&) {
    return mask::TableKind<Kind> || std::is_same_v<Kind, mask::Function>;
  };
  return std::visit(is_table, kind) ? -1 : 0;
}

Layout make_layout(const Recipe& recipe) {
  const Bands& given = recipe.bands;
  Layout layout{};
  layout.bands = {given.q_len, given.kv_len, {}, given.window, {{}, given.limits.keys, {}, {}}};
  layout.has_lengths = recipe.has_lengths;
  layout.batch = recipe.batch;
  layout.heads = recipe.heads;
  layout.terms = static_cast<int>(recipe.ingredients.size());

  // A cell that finds the pool full is worked out again by the kernel, from the formula. That takes a copy of each
  // table, so where the tables are large, a pool with room for every cell is the smaller of the two.
  const int64_t planes = int64_t{recipe.batch} * recipe.heads;
  const int64_t rows = ceil_div(given.q_len, kCell), columns = ceil_div(given.kv_len, kCell);
  const int64_t all_cells = layout.terms > 0 ? planes * rows * columns : 0;
  int64_t capacity = std::max(kLeastPoolCells, kPoolCellsPerRow * planes * std::max(rows, columns));
  for (const Ingredient& ingredient : recipe.ingredients) {
    const int64_t bytes = copied_table_bytes(ingredient.kind);
    layout.table_bytes += bytes < 0 ? all_cells * kCellBytes : bytes;
  }
  if (capacity + layout.table_bytes / kCellBytes >= all_cells) {
    capacity = all_cells;
    layout.table_bytes = 0;
  }
  require(capacity < INT32_MAX - Strip::kCells, "the mask needs the bits of ", capacity,
          " cells of 64 x 64, which fit in no memory; state it with documents, intervals or blocks");
  layout.capacity = static_cast<int>(capacity);
  layout.is_fine = has_fine_blocks(recipe);
  layout.patches = choose_patches(recipe);
  layout.bytes = layout.divide(nullptr).bytes * (layout.patches ? 2 : 1);
  return layout;
}

}  // namespace anymask::planning
