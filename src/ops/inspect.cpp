#include "anymask/inspect.h"

#include "core/check.h"
#include "core/for_each.h"
#include "ops/inspect.h"
#include "plan/lists.h"

namespace anymask {
namespace {

using planning::PlanView;
using Count = unsigned long long;

/// The mask tiles of one mask head.
struct HeadTiles {
  const PlanView& plan;
  planning::HeadMask head;

  ANYMASK_HD HeadTiles(const PlanView& plan, int mask_head)
      : plan(plan), head(plan.head_mask(mask_head / plan.heads, mask_head % plan.heads, plan.heads)) {}

  /// The visible pairs of a mask tile that lie among these queries and keys.
  ANYMASK_HD int visible(int row, int column, int ref, Range queries, Range keys) const {
    queries = queries & tokens_of(row), keys = keys & tokens_of(column);
    if (ref == kEmptyRef) return 0;
    if (ref == kFullRef) return queries.size() * keys.size();
    const auto corner = [&](int rows, int columns, int thread) {
      return planning::Band{{-rows, columns}, rows, columns}.within(row, column).word(thread);
    };
    int count = 0;
    for (int thread = 0; thread < kMaskTileWords; ++thread) {
      const uint32_t outside = corner(queries.begin, keys.end, thread) | corner(queries.end, keys.begin, thread);
      count += count_bits(plan.word(head, row, column, ref, thread) & corner(queries.end, keys.end, thread) & ~outside);
    }
    return count;
  }
};

struct CountRow {
  using Workers = Team<kWarp>;
  PlanView plan;
  int skips_together;
  TileCounts* totals;

  ANYMASK_HD void operator()(int64_t index) const {
    const HeadTiles tiles{plan, static_cast<int>(index / plan.rows)};
    const auto row = static_cast<int>(index % plan.rows);
    const Range columns = tiles.head.band.tiles_across(row);
    TileCounts own{};
    for (int column = columns.begin + Workers::rank(); column < columns.end; column += Workers::size()) {
      const MaskRef ref = plan.mask_ref(tiles.head, row, column);
      if (ref == kEmptyRef) continue;
      ++(ref == kFullRef ? own.full : own.partial);
      own.in_band += is_band_ref(ref), own.overflowed += ref == kUnstoredRef;
      own.visible_pairs += tiles.visible(row, column, ref, tokens_of(row), tokens_of(column));
      const bool is_counted = row % skips_together != 0 && plan.mask_ref(tiles.head, row - 1, column) != kEmptyRef;
      if (!is_counted) own.computed += skips_together;
    }
    using T = TileCounts;
    for (const auto field : {&T::partial, &T::full, &T::visible_pairs, &T::in_band, &T::overflowed, &T::computed}) {
      const Count sum = Workers::sum(own.*field);
      if (Workers::leads()) atomic_add(&(totals->*field), sum);
    }
  }
};

struct ShadePixel {
  using Workers = Team<kWarp>;
  PlanView plan;
  int mask_head, rows, columns;
  View image;

  ANYMASK_HD static Range share(int64_t pixel, int pixels, int length) {
    return {static_cast<int>(pixel * length / pixels), static_cast<int>((pixel + 1) * length / pixels)};
  }

  ANYMASK_HD void operator()(int64_t pixel) const {
    const HeadTiles tiles{plan, mask_head};
    const Range queries = share(pixel / columns, rows, plan.bands.q_len);
    const Range keys = share(pixel % columns, columns, plan.bands.kv_len);
    Count count = 0;
    for (int row = mask_tiles_of(queries).begin; row < mask_tiles_of(queries).end; ++row) {
      const Range across = mask_tiles_of(keys) & tiles.head.band.tiles_across(row);
      for (int column = across.begin + Workers::rank(); column < across.end; column += Workers::size()) {
        count += tiles.visible(row, column, plan.mask_ref(tiles.head, row, column), queries, keys);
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
      const HeadTiles tiles{plan, static_cast<int>(at.a) * plan.heads + head};
      for (int row = first_row; row < first_row + side; ++row) {
        const Range across = Range{first_column, first_column + side} & tiles.head.band.tiles_across(row);
        for (int column = across.begin; column < across.end; ++column) {
          if (plan.mask_ref(tiles.head, row, column) != kEmptyRef) ++count;
        }
      }
    }
    counts.as<int32_t>()[counts.offset(at.a, at.b, at.c)] = count;
  }
};

}  // namespace

void count_tiles(const Plan& plan, int64_t block, const Tensor& counts, const Context& context) {
  Executor executor(plan.device(), context);
  const PlanView view = planning::tiles_of(executor, plan.layout(), plan.storage());
  require(0 < block && block <= kMaxLength && block % kMaskTile == 0, "block is ", block,
          ", but must be a multiple of 64");
  const auto side = static_cast<int>(block / kMaskTile);
  const int rows = ceil_div(view.rows, side), columns = ceil_div(view.columns, side);
  Argument{"counts", counts}
      .has_type(DType::kInt32)
      .has_shape({view.batch, rows, columns})
      .is_on(plan.device())
      .is_writable();

  for_each(executor, counts.elements(), CountSquare{view, side, rows, columns, View(counts)});
}

TileCounts count_pairs(Executor& executor, const PlanView& plan, int skips_together) {
  TileCounts counts{}, *on_device = executor.zeroed_scratch<TileCounts>(1);
  for_each(executor, int64_t{plan.batch} * plan.heads * plan.rows, CountRow{plan, skips_together, on_device});
  executor.download(&counts, on_device, sizeof(counts));
  return counts;
}

PlanStats stats(const Plan& plan, const Context& context) {
  Executor executor(plan.device(), context);
  const PlanView view = planning::tiles_of(executor, plan.layout(), plan.storage());
  const TileCounts counts = count_pairs(executor, view);
  const auto partial = static_cast<int64_t>(counts.partial), full = static_cast<int64_t>(counts.full);
  return {int64_t{view.batch} * view.heads * view.rows * view.columns - partial - full,
          partial,
          full,
          static_cast<int64_t>(counts.in_band + counts.overflowed),
          static_cast<int64_t>(counts.visible_pairs),
          plan.bytes()};
}

void density(const Plan& plan, int batch, int head, const Tensor& image, const Context& context) {
  Executor executor(plan.device(), context);
  const PlanView view = planning::tiles_of(executor, plan.layout(), plan.storage());
  Argument{"image", image}.has_type(DType::kFloat32).has_rank(2, "[rows, columns]").is_on(plan.device()).is_writable();
  require(image.shape[0] <= view.bands.q_len && image.shape[1] <= view.bands.kv_len, "image has shape ", image.sizes(),
          ", which is finer than the mask's ", view.bands.q_len, " x ", view.bands.kv_len);
  require(batch >= 0 && (view.batch == 1 || batch < view.batch), "batch is ", batch, ", but the mask has ", view.batch);
  require(head >= 0 && (view.heads == 1 || head < view.heads), "head is ", head, ", but the mask has ", view.heads);

  for_each(executor, image.elements(),
           ShadePixel{view, view.mask_head(batch, head, view.heads), static_cast<int>(image.shape[0]),
                      static_cast<int>(image.shape[1]), View(image)});
}

}  // namespace anymask
