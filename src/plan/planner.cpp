#include "plan/planner.h"

#include "core/for_each.h"
#include "plan/granularity.h"
#include "plan/lists.h"
#include "plan/shared_runs.h"

namespace anymask::planning {
namespace {

/// An index stands for a batch entry, a bitmap of supertiles and an entry of the hash table, as far as there are any.
struct StartPlan {
  using Workers = Team<1>;
  Bands given;
  int entries;
  SavedLengths* lengths;
  AtomicValidRanges* valid_by_entry;
  unsigned long long* partial_tiles;
  TileBitmap* supertiles;
  int64_t bitmaps;
  SharedRuns shared_runs;

  ANYMASK_HD void operator()(int64_t index) const {
    if (index < bitmaps) supertiles[index] = {};
    if (index < shared_runs.size) shared_runs.entries[index] = 0;
    if (index >= entries) return;
    const auto batch = static_cast<int>(index);
    const Band band = given.of_request(batch);
    if (lengths != nullptr) lengths[batch] = {given.seqlen_k(batch), band.columns, band.rows};
    if (valid_by_entry != nullptr) valid_by_entry[batch] = {{-given.q_len, -given.kv_len}, {0, 0}};
    if (partial_tiles != nullptr && batch == 0) *partial_tiles = 0;
  }
};

struct ExpandTile {
  using Workers = Team<kMaskTileWords>;
  PlanView plan;
  View visible;
  int heads;

  ANYMASK_HD void operator()(int64_t index) const {
    const Index4 at(index, heads, plan.rows, plan.columns);
    const auto batch = static_cast<int>(at.a), row = static_cast<int>(at.c), column = static_cast<int>(at.d);
    const HeadMask head = plan.head_mask(batch, static_cast<int>(at.b), heads);
    const MaskRef ref = plan.mask_ref(head, row, column);
    for (int thread = Workers::rank(); thread < kMaskTileWords; thread += Workers::size()) {
      const uint32_t word = plan.word(head, row, column, ref, thread);
      for (int n = 0; n < kWordBits; ++n) {
        const int i = row * kMaskTile + fragment_row(thread, n), j = column * kMaskTile + fragment_column(thread, n);
        if (i >= plan.bands.q_len || j >= plan.bands.kv_len) continue;
        visible.as<uint8_t>()[visible.offset(batch, at.b, i, j)] = word >> n & 1;
      }
    }
  }
};

/// The teams share out the rows of mask tiles in each supertile. They are few, since they may have nothing to do.
struct StoreOverflow {
  using Workers = Team<kMaskTileWords>;
  static constexpr int kTeams = 1024;
  PlanView plan;

  ANYMASK_HD void operator()(int64_t team) const {
    if (*plan.partial_tiles <= static_cast<uint64_t>(plan.extended_from)) return;
    for (int64_t index = team; index < int64_t{plan.batch} * plan.heads * plan.rows * plan.map.columns;
         index += kTeams) {
      const Index4 at(index, plan.heads, plan.map.columns, plan.rows);
      store(plan.head_mask(static_cast<int>(at.a), static_cast<int>(at.b), plan.heads), static_cast<int>(at.d),
            static_cast<int>(at.c));
    }
  }

  ANYMASK_HD void store(const HeadMask& head, int row, int supertile) const {
    const MaskRef place = plan.map.place(head.mask_head, row / kSupertile, supertile);
    if (place < 0) return;
    const TileBitmap bitmap = plan.map.mask_tiles(head.mask_head, place, row);
    for (uint32_t left = bitmap.partial; left != 0; left &= left - 1) {
      const int column = supertile * kSupertile + lowest_bit(left);
      const MaskRef ref = bitmap.ref(lowest_bit(left), plan.capacity);
      for (int thread = Workers::rank(); ref >= plan.extended_from && thread < kMaskTileWords;
           thread += Workers::size())
        plan.stored(ref)[thread] = plan.evaluate<Major::kQuery>(head, row, column, kUnstoredRef, thread);
    }
  }
};

/// Only the GPU knows whether a plan has overflowed, and a launch to find out would slow every small call by 3%. So the
/// planner tells the host, which waits for nothing, and calls extend their pools once any plan has needed that.
int* any_overflowed() {
  static int* const flag = gpu::allocate_mapped_word();
  return flag;
}

PlanView build_in(TokenOrder order, Executor& executor, const LoweredMask& lowered, const Layout& layout,
                  void* storage) {
  Layout::Parts parts = layout.divide(storage, order);
  parts.view.bands.q_offsets = lowered.bands.q_offsets;
  const PlanView& plan = parts.view;
  const int64_t bitmaps = int64_t{plan.batch} * plan.heads * plan.map.rows * plan.map.bitmaps_per_row;
  SharedRuns runs;
  if (layout.may_overflow)
    runs.entries = executor.scratch<SharedRuns::Entry>(runs.size = SharedRuns::size_for(plan.capacity));
  for_each(executor, std::max<int64_t>({plan.batch, bitmaps, runs.size}),
           StartPlan{lowered.bands, plan.batch, parts.lengths, plan.valid_by_entry, plan.partial_tiles, plan.map.upper,
                     bitmaps, runs});
  if (!plan.is_planned()) return plan;
  const bool on_gpu = !executor.device().is_cpu();
  plan.permutation ? tag_tokens(executor, permuted(lowered, plan.permutation), layout, parts)
                   : tag_tokens(executor, lowered, layout, parts);
  if (!plan.map.holds_all) classify_supertiles(executor, plan);
  classify_tiles(executor, plan, runs, layout.may_overflow && on_gpu ? any_overflowed() : nullptr);
  order_work(executor, plan);
  return plan;
}

}  // namespace

void build(Executor& executor, const LoweredMask& lowered, const Layout& layout, void* storage) {
  if (layout.lists) return layout.lists->build(executor, *lowered.lists, storage);
  if (layout.bytes > 0) build_in(TokenOrder::kGiven, executor, lowered, layout, storage);
  if (layout.permutation) build_in(TokenOrder::kAny, executor, lowered, layout, storage);
}

PlanView plan_for_call(Executor& executor, const LoweredMask& lowered, TokenOrder order) {
  const Layout layout = make_layout(lowered);
  if (layout.terms == 0) {
    PlanView plan = layout.divide(nullptr).view;
    plan.bands = lowered.bands;
    return plan;
  }
  return build_in(order, executor, lowered, layout, executor.scratch<std::byte>(static_cast<int64_t>(layout.bytes)));
}

void extend_pool(Executor& executor, PlanView& plan, int64_t bytes) {
  const int64_t all_tiles = int64_t{plan.batch} * plan.heads * plan.rows * plan.columns;
  const int64_t fitting = bytes / (kMaskTileWords * int{sizeof(uint32_t)});
  const int64_t tiles = min(min<int64_t>(all_tiles, INT32_MAX - kSupertile) - plan.capacity, fitting);
  if (!plan.is_planned() || tiles <= 0) return;
  const bool is_needed = executor.device().is_cpu() ? *plan.partial_tiles > static_cast<uint64_t>(plan.capacity)
                                                    : atomic_load(any_overflowed()) != 0;
  if (!is_needed) return;
  plan.extension = executor.scratch<uint32_t>(tiles * kMaskTileWords) - int64_t{plan.capacity} * kMaskTileWords;
  plan.extended_from = plan.capacity, plan.capacity += static_cast<int>(tiles);
  for_each(executor, StoreOverflow::kTeams, StoreOverflow{plan});
}

void expand(const Executor& executor, const PlanView& plan, const Tensor& visible) {
  for_each(executor, visible.shape[0] * visible.shape[1] * plan.rows * plan.columns,
           ExpandTile{plan, View(visible), static_cast<int>(visible.shape[1])});
}

}  // namespace anymask::planning
