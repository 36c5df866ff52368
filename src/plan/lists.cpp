#include "plan/lists.h"

#include <algorithm>

#include "core/check.h"
#include "plan/granularity.h"
#include "plan/patches.h"
#include "plan/planner.h"
#include "plan/prepare_kinds.h"

namespace anymask::planning {
namespace {

struct TakenApart {
  Mask call, within;
  std::optional<Mask> beside;
  bool is_bounded = true;
};

/// Goes down the joins to the first call that `leads_to_call`, and then gathers their other operands on the way back
/// up.
TakenApart take_apart(const Mask& root, bool (*leads_to_call)(const Mask&)) {
  std::vector<std::pair<const mask::Join*, const Mask*>> path;
  const Mask* own = &root;
  while (const auto* join = mask::root_as<mask::Join>(*own)) {
    own = &*std::ranges::find_if(join->operands, leads_to_call);
    path.emplace_back(join, own);
  }
  TakenApart parts{*own};
  for (auto step = path.rbegin(); step != path.rend(); ++step) {
    const auto [join, taken] = *step;
    for (const Mask& other : join->operands) {
      if (&other == taken) continue;
      if (join->is_and) {
        parts.within = parts.within & other;
        if (parts.beside) parts.beside = *parts.beside & other;
      } else {
        parts.beside = parts.beside ? *parts.beside | other : other;
        parts.is_bounded &= parts.within.node() == nullptr;
      }
    }
  }
  return parts;
}

template <class Kind>
bool has(const Mask& mask) {
  return mask::any_of<mask::Kind>(mask, [](const mask::Kind& kind) { return std::holds_alternative<Kind>(kind); });
}

/// The most keys that the queries of a Q tile see, as an algebra for the mask program.
struct MostKeys {
  int64_t count = kMaxLength;

  static MostKeys of(const mask::Kind& kind) {
    constexpr int kQueries = kMaskTilesPerTile * kMaskTile;
    if (const auto* window = std::get_if<mask::Window>(&kind)) return {window->left + window->right + kQueries};
    if (const auto* chunks = std::get_if<mask::Chunks>(&kind)) return {2 * chunks->size + kQueries};
    const auto* limits = std::get_if<mask::Limits>(&kind);
    return limits != nullptr && limits->keys > 0 ? MostKeys{limits->keys} : MostKeys{};  // it is 0 beside a tensor
  }

  MostKeys operator~() const { return {}; }
  MostKeys operator&(MostKeys other) const { return {min(count, other.count)}; }
  MostKeys operator|(MostKeys other) const { return {count + other.count}; }
};

int most_keys(const LoweredMask& lowered) {
  const Bands& bands = lowered.bands;
  MostKeys most = MostKeys{bands.kv_len} & MostKeys::of(bands.window) & MostKeys::of(bands.limits);
  const auto of_term = [](const LoweredTerm& term, int /*n*/) {
    return term.space == IndexSpace::kOutermost ? MostKeys::of(term.kind) : MostKeys{};
  };
  if (!lowered.terms.empty())
    most = most & run_program(lowered.terms.data(), static_cast<int>(lowered.terms.size()), of_term);
  return static_cast<int>(most.count);
}

/// A plan as a mask again.
Mask as_mask(Executor& executor, const PlanView& plan) {
  const auto of_kind = [](mask::Kind kind) { return mask::make_mask(std::move(kind)); };
  if (!plan.is_planned()) return of_kind(plan.bands.window) & of_kind(plan.bands.limits);
  const int q_len = plan.bands.q_len, kv_len = plan.bands.kv_len;
  const Tensor visible = executor.scratch_tensor(DType::kBool, {plan.batch, plan.heads, q_len, kv_len});
  expand(executor, plan, visible);
  return of_kind(mask::Blocks{View(visible), {plan.batch, plan.heads, q_len, kv_len}, 1, 1});
}

LoweredMask lower_around_grid(const Mask& mask, const Shape& shape, const EntryLengths& lengths) {
  LoweredMask whole = lower_mask(mask, shape, lengths);
  const TakenApart parts = take_apart(mask, mask::joins_grid);
  const mask::Grid grid = mask::root_as<mask::Call>(parts.call)->grid.value();
  // TMA reads squares in place, which is faster still, unless there are so many that their waste outweighs it.
  constexpr int64_t kMostSquares = 16384;
  const bool has_squares = choose_permutation(whole) && partial_tiles_in_squares(whole) <= kMostSquares;
  const bool moves_its_end = lengths.kv_lengths && grid.after > 0;
  if (has_squares || moves_its_end || lengths.q_offsets || !gains_from_patches(grid)) return whole;

  const auto around = std::make_shared<LoweredLists>(
      LoweredLists{{kNoLists, lower_mask(parts.within, shape, lengths), {}, 0, true, false, grid}});
  if (!around->within.terms.empty()) around->whole = whole;
  return {.bands = {shape.q_len, shape.kv_len},
          .has_kv_lengths = whole.has_kv_lengths,
          .batch = whole.batch,
          .heads = whole.heads,
          .operands = whole.operands,
          .lists = around};
}

}  // namespace

LoweredMask lower_around_lists(const Mask& mask, const Shape& shape, const EntryLengths& lengths) {
  if (!mask::joins_lists(mask)) return (mask::joins_grid(mask) ? lower_around_grid : lower_mask)(mask, shape, lengths);
  const TakenApart parts = take_apart(mask, mask::joins_lists);
  // A tree changes what every window of its mask means, so both parts must have it.
  if (parts.beside && has<mask::Tree>(parts.within) != has<mask::Tree>(*parts.beside))
    return lower_mask(mask, shape, lengths);

  const LoweredMask call = lower_mask(parts.call, shape, {});
  const auto lists = std::make_shared<LoweredLists>(LoweredLists{
      {std::get<mask::Lists>(call.terms[0].kind), lower_mask(parts.within, shape, lengths), {}, 0, parts.is_bounded}});
  if (parts.beside) lists->beside_keys = most_keys(lists->beside.emplace(lower_mask(*parts.beside, shape, lengths)));

  lists->is_alone = !has<mask::Lists>(parts.within) && !(parts.beside && has<mask::Lists>(*parts.beside));

  LoweredMask whole{.bands = call.bands,
                    .has_kv_lengths = lengths.kv_lengths.has_value(),
                    .has_q_offsets = lengths.q_offsets.has_value(),
                    .lists = lists};
  const auto add = [&](const LoweredMask& part) {
    if (part.batch != 1) whole.batch = part.batch;
    whole.heads = max(whole.heads, part.heads);
    whole.operands.insert(whole.operands.end(), part.operands.begin(), part.operands.end());
  };
  add(call), add(lists->within);
  if (lists->beside) add(*lists->beside);
  return whole;
}

ListsLayout::ListsLayout(const LoweredLists& lowered) : AroundLists(lowered.map(make_layout)) { lists.chosen = {}; }

Tensor ListsLayout::copy_in(void* storage) const {
  const size_t before = within.bytes + other_bytes();
  return {static_cast<std::byte*>(storage) + before,
          DType::kInt32,
          {},
          {lists.batch, lists.heads, lists.rows, lists.entries}};
}

size_t ListsLayout::bytes() const {
  const size_t entries = static_cast<size_t>(lists.batch) * lists.heads * lists.rows * lists.entries;
  return within.bytes + other_bytes() + entries * sizeof(int32_t);
}

void ListsLayout::build(Executor& executor, const LoweredLists& lowered, void* storage) const {
  planning::build(executor, lowered.within, within, storage);
  std::byte* other = static_cast<std::byte*>(storage) + within.bytes;
  if (beside && lowered.beside) planning::build(executor, *lowered.beside, *beside, other);
  if (whole && lowered.whole) planning::build(executor, *lowered.whole, *whole, other);
  copy_lists(executor, lowered.lists, static_cast<int32_t*>(copy_in(storage).data));
}

PlannedLists ListsLayout::view(void* storage) const {
  auto* next = static_cast<std::byte*>(storage);
  PlannedLists planned =
      map([&](const Layout& part) { return part.divide(&part == &within ? next : next + within.bytes).view; });
  planned.lists.chosen = View(copy_in(storage));
  return planned;
}

PlanView plan_in_tiles(Executor& executor, const PlannedLists& planned) {
  if (planned.whole) return *planned.whole;
  const PlanView &within = planned.within, &beside = planned.beside ? *planned.beside : within;
  Mask mask =
      (planned.grid ? mask::of_grid(*planned.grid) : mask::make_mask(planned.lists)) & as_mask(executor, within);
  if (planned.beside) mask = mask | as_mask(executor, beside);
  LoweredMask lowered = lower_mask(mask, {1, 1, 1, within.bands.q_len, within.bands.kv_len}, {});
  for (const int batch : {planned.lists.batch, within.batch, beside.batch}) {
    if (batch != 1) lowered.batch = batch;
  }
  lowered.heads = std::max({planned.lists.heads, within.heads, beside.heads, 1});
  lowered.bands.kv_lengths = within.bands.kv_lengths;
  lowered.has_lengths = true;
  return plan_for_call(executor, lowered);
}

PlanView tiles_of(Executor& executor, const Layout& layout, void* storage) {
  return layout.lists ? plan_in_tiles(executor, layout.lists->view(storage)) : layout.divide(storage).view;
}

}  // namespace anymask::planning
