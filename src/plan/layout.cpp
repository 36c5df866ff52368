#include "plan/layout.h"

#include <algorithm>

#include "core/check.h"
#include "plan/granularity.h"
#include "plan/lists.h"

namespace anymask::planning {
namespace {

// The floor of the bit pool makes room for all tiles of a short sequence.
constexpr int64_t kMinPoolTiles = 6144;
// Ordinary masks have a few partial supertiles in each row. The floor makes room for all of them up to 180k tokens.
constexpr int64_t kSupertilesPerRow = 16;
constexpr int64_t kMinSupertiles = 8192;
constexpr int64_t kMaskTileBytes = kMaskTileWords * sizeof(uint32_t);

/// For one mask head. Ordinary masks have a few partial tiles in each row; and the longer they are, the more of those
/// are equal, and share their bits.
int64_t pool_tiles_for(int64_t rows) {
  constexpr int64_t kPerEarlyRow = 8, kEarlyRows = 2048;
  return std::max(kPerEarlyRow * std::min(rows, kEarlyRows), rows);
}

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

TileIndex tile_index_of(int mask_tiles) {
  const int tiles = ceil_div(mask_tiles, kMaskTilesPerTile);
  return {tiles, tiles, nullptr, nullptr, nullptr};
}

TileMap tile_map_of(int tile_rows, int tile_columns, int capacity) {
  const int rows = ceil_div(tile_rows, kSupertile), columns = ceil_div(tile_columns, kSupertile);
  return {rows, columns, ceil_div(columns, kWordBits), capacity, capacity == int64_t{rows} * columns, nullptr, nullptr};
}

/// A table says something of every block of pairs, so its plan may too.
int supertiles_to_hold(const LoweredMask& lowered, int64_t tile_rows, int64_t tile_columns) {
  const int64_t rows = ceil_div(tile_rows, kSupertile), columns = ceil_div(tile_columns, kSupertile);
  const auto has_table = [](const LoweredTerm& term) { return copied_table_bytes(term) != 0; };
  int64_t count = rows * columns;
  if (std::ranges::none_of(lowered.terms, has_table))
    count = std::min(count, std::max(kMinSupertiles, kSupertilesPerRow * std::max(rows, columns)));
  require(count <= INT32_MAX / kSupertile, "the mask is given block by block for ", lowered.bands.q_len, " x ",
          lowered.bands.kv_len, " pairs, whose plan fits in no memory; state it with documents, intervals or indices");
  return static_cast<int>(count);
}

bool has_no_gaps(const LoweredMask& lowered) {
  const auto is_by_depth = [](const IndexSpace& space) { return std::holds_alternative<mask::ByDepth>(space.how); };
  const auto narrows = [](const LoweredTerm& term) {
    const Instruction& own = term.instruction;
    return (std::holds_alternative<mask::Tree>(term.kind) || std::holds_alternative<mask::Window>(term.kind)) &&
           !own.negated && own.ands == low_bits(own.joins);
  };
  return std::ranges::all_of(lowered.spaces, is_by_depth) && std::ranges::all_of(lowered.terms, narrows);
}

void read_saved_lengths(Bands& bands, SavedLengths* saved, int batch) {
  const auto field = [&](int index) {
    return View(Tensor(reinterpret_cast<int*>(saved) + index, DType::kInt32, {}, {batch}, {3}));
  };
  bands.kv_lengths = field(0);
  bands.limits.keys_by_entry = field(1);
  bands.limits.queries_by_entry = field(2);
}

void divide_planned(PlanView& view, Divider& divider) {
  const int64_t mask_heads = int64_t{view.batch} * view.heads;
  TaggedMask& program = view.program;
  const int64_t terms = mask_heads * program.terms, tagged_terms = mask_heads * program.tagged_terms;
  divider.take(program.term, program.terms);
  divider.take(program.bands, terms);
  divider.take(program.query_tags, tagged_terms * view.rows * kMaskTile);
  divider.take(program.key_tags, tagged_terms * view.columns);
  divider.take(program.query_summaries, terms * view.rows);
  divider.take(program.key_summaries, terms * view.columns);
  divider.take(view.partial_tiles, 1);
  divider.take(view.valid_by_entry, view.batch);
  divider.take(view.map.upper, mask_heads * view.map.rows * view.map.bitmaps_per_row);
  divider.take(view.map.pool, mask_heads * view.map.capacity * kSupertile);
  // KV tiles are split at twice their mean length, which adds at most half as many work tiles again.
  TileIndex& keys = view.tile_indexes[static_cast<int>(Major::kKey)];
  keys.work_tiles += keys.tiles / 2;
  for (TileIndex& index : view.tile_indexes) {
    divider.take(index.ranges, mask_heads * index.tiles);
    divider.take(index.longest_first, mask_heads * index.work_tiles);
    divider.take(index.in_order, mask_heads * index.work_tiles);
  }
  divider.take(view.pool, int64_t{view.capacity} * kMaskTileWords);
}

}  // namespace

Layout::Parts Layout::divide(void* storage, TokenOrder order) const {
  Parts parts{};
  PlanView& view = parts.view;
  if (permutation && order == TokenOrder::kAny) {
    view.permutation = permutation;
    storage = static_cast<std::byte*>(storage) + bytes / 2;
  }
  view.has_fine_rows = has_fine_rows || view.permutation;
  view.has_fine_columns = has_fine_columns;
  view.bands = bands;
  view.batch = batch;
  view.heads = heads;
  view.rows = ceil_div(bands.q_len, kMaskTile);
  view.columns = ceil_div(bands.kv_len, kMaskTile);
  view.tile_indexes[0] = tile_index_of(view.rows);
  view.tile_indexes[1] = tile_index_of(view.columns);
  view.program.terms = terms;
  view.program.tagged_terms = tagged_terms;
  view.program.rows = view.rows;
  view.program.columns = view.columns;
  view.program.storage = static_cast<std::byte*>(storage);
  if (terms > 0) view.map = tile_map_of(view.rows, view.columns, supertiles);
  view.capacity = capacity;

  Divider divider(storage);
  if (has_lengths) divider.take(parts.lengths, batch);
  if (parts.lengths != nullptr) read_saved_lengths(view.bands, parts.lengths, batch);
  if (terms > 0) divide_planned(view, divider);
  divider.take(parts.tables, table_bytes);
  parts.bytes = divider.used();
  return parts;
}

int64_t copied_table_bytes(const LoweredTerm& term) {
  const mask::Kind& kind = term.kind;
  if (const auto* lists = std::get_if<mask::Lists>(&kind))
    return int64_t{lists->batch} * lists->heads * lists->rows * ceil_div(term.lengths.keys, lists->kv_size);
  if (const auto* blocks = std::get_if<mask::Blocks>(&kind)) {
    return int64_t{blocks->shape[0]} * blocks->shape[1] * blocks->shape[2] * blocks->shape[3];
  }
  const auto is_table = []<class Kind>(const Kind&) {
    return mask::TableKind<Kind> || std::is_same_v<Kind, mask::Function>;
  };
  return std::visit(is_table, kind) ? -1 : 0;
}

Layout make_layout(const LoweredMask& lowered) {
  const Bands& given = lowered.bands;
  Layout layout{};
  layout.bands = {given.q_len, given.kv_len, {}, given.window, {{}, given.limits.keys, {}, {}}};
  layout.has_lengths = lowered.has_lengths;
  layout.has_kv_lengths = lowered.has_kv_lengths, layout.has_q_offsets = lowered.has_q_offsets;
  layout.batch = lowered.batch;
  layout.heads = lowered.heads;
  for (const LoweredTerm& leaf : lowered.terms) layout.terms += std::holds_alternative<mask::Tree>(leaf.kind) ? 2 : 1;
  layout.tagged_terms = layout.terms - static_cast<int>(std::ranges::count_if(lowered.terms, is_band));

  // For a tile that finds the bit pool full, the kernel runs the mask program. That takes a copy of each table, so
  // where the tables are large, a pool with room for every tile is the smaller of the two.
  const int64_t mask_heads = int64_t{lowered.batch} * lowered.heads;
  const int64_t rows = ceil_div(given.q_len, kMaskTile), columns = ceil_div(given.kv_len, kMaskTile);
  // Requests that share the rows of q each round theirs up.
  const int64_t all_rows = lowered.has_q_offsets ? lowered.heads * (rows + lowered.batch) : mask_heads * rows;
  const int64_t all_tiles = layout.terms > 0 ? all_rows * columns : 0;
  int64_t capacity = std::max(kMinPoolTiles, mask_heads * pool_tiles_for(std::max(rows, columns)));
  if (rows == 1) capacity = all_tiles;  // which the decode kernels rely on
  for (const LoweredTerm& leaf : lowered.terms) {
    const int64_t bytes = copied_table_bytes(leaf);
    layout.table_bytes += bytes < 0 ? all_tiles * kMaskTileBytes : bytes;
  }
  if (capacity + layout.table_bytes / kMaskTileBytes >= all_tiles) {
    capacity = all_tiles;
    layout.table_bytes = 0;
  }
  require(capacity < INT32_MAX - kWordBits, "the mask needs the bits of ", capacity,
          " tiles of 64 x 64, which fit in no memory; state it with documents, intervals or blocks");
  layout.capacity = static_cast<int>(capacity);
  layout.has_no_gaps = !lowered.lists && has_no_gaps(lowered);
  layout.may_overflow = capacity < all_tiles;
  layout.supertiles = supertiles_to_hold(lowered, rows, columns);
  layout.has_fine_rows = has_fine_blocks(lowered, Major::kQuery);
  layout.has_fine_columns = has_fine_blocks(lowered, Major::kKey);
  layout.permutation = choose_permutation(lowered);
  layout.bytes = layout.divide(nullptr).bytes * (layout.permutation ? 2 : 1);
  if (lowered.lists) {
    layout.lists = std::make_shared<const ListsLayout>(*lowered.lists);
    layout.bytes = layout.lists->bytes();
  }
  return layout;
}

}  // namespace anymask::planning
