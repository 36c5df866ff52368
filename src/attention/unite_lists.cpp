#include "attention/unite_lists.h"

#include "attention/unite_grid.h"
#include "attention/unite_keys.h"
#include "attention/unite_tiles.h"

namespace anymask::gather {
namespace {

bool is_band(const planning::PlanView& plan) { return !plan.is_planned(); }
bool is_band(const DirectPart& part) { return part.mask.empty() && !part.flags.flags; }

template <class Part>
bool has_only_bands(const planning::AroundLists<Part>& mask) {
  return is_band(mask.within) && (!mask.beside || is_band(*mask.beside));
}

PlannedPart as_part(const planning::PlanView& plan, int mask_heads) { return {plan, mask_heads}; }
PagedPart as_part(const DirectPart& part, int /*mask_heads*/) { return {part}; }

}  // namespace

UnionBounds::UnionBounds(const ListedMask& mask, int tokens, int kv_len) {
  const auto measure = [&](const auto& own) {
    if (own.grid) {
      patches = planning::choose_patches(*own.grid, tokens);
      lists_tiles = false, lists = 1, visible_keys = patches.most_keys();
      steps = static_cast<int>(ceil_div(visible_keys, kMaskTile));
      return;
    }
    const int64_t listed = min<int64_t>(int64_t{own.lists.entries} * own.lists.kv_size, kv_len);
    lists_tiles = own.lists.kv_size % kMaskTile == 0 && has_only_bands(own);
    lists = tokens % own.lists.q_size == 0 && mask.index() == 0 ? tokens / own.lists.q_size
                                                                : min((tokens - 1) / own.lists.q_size + 2, tokens);
    visible_keys = min<int64_t>(listed + own.beside_keys, kv_len);
    const int64_t most = lists * ceil_div(listed, lists_tiles ? kMaskTile : 1) * (lists_tiles ? kMaskTile : 1) +
                         own.beside_keys + kMaskTile;
    steps = static_cast<int>(ceil_div(min<int64_t>(most, kv_len), kMaskTile));
  };
  std::visit(measure, mask);
}

int64_t union_bytes(const UnionBounds& bounds, int tokens) {
  const size_t of_keys = kMaskTile * sizeof(int) + tokens * sizeof(KeyBits);
  const size_t of_patch = bounds.patches.sides[0] > 0 ? tokens * sizeof(int) + bounds.steps * sizeof(uint16_t) : 0;
  return static_cast<int64_t>(sizeof(Union) + bounds.steps * (bounds.lists_tiles ? sizeof(UnitedTile) : of_keys) +
                              of_patch);
}

Unions allocate_unions(Executor& executor, const UnionBounds& bounds, int tokens, int count) {
  Unions unions{count, tokens, bounds.steps};
  const bool has_patches = bounds.patches.sides[0] > 0;
  unions.token_stride = has_patches ? 1 : bounds.steps, unions.step_stride = has_patches ? tokens : 1;
  unions.unions = reinterpret_cast<Union*>(executor.scratch<std::byte>(count * union_bytes(bounds, tokens)));
  if (bounds.lists_tiles) {
    unions.tiles = reinterpret_cast<UnitedTile*>(unions.unions + count);
  } else {
    unions.keys = reinterpret_cast<int*>(unions.unions + count);
    unions.words = reinterpret_cast<KeyBits*>(unions.keys_of(count));
  }
  if (has_patches) {
    unions.queries = reinterpret_cast<int*>(&unions.word(count, 0, 0));
    unions.states = reinterpret_cast<uint16_t*>(unions.queries_of(count));
  }
  return unions;
}

void unite_lists(const Executor& executor, const ListedMask& mask, const Grouping& grouping, int heads, int first,
                 const Unions& unions) {
  if (const auto* planned = std::get_if<planning::PlannedLists>(&mask); planned != nullptr && planned->grid) {
    const auto unite = [&]<class Part>(const Part& within) {
      for_each(executor, unions.count, UniteGrid<Part>{unions, grouping, first, heads, within});
    };
    return is_band(planned->within) ? unite(BandPart{planned->within.bands})
                                    : unite(as_part(planned->within, grouping.mask_heads));
  }
  // A few long lists would leave most of a GPU idle under small teams.
  constexpr int kLargeTeam = 1024, kFewUnions = 512;
  const auto unite = [&](const auto& own) {
    const auto sources = [&](auto part_of) {
      const auto within = part_of(own.within);
      return Sources<std::remove_const_t<decltype(within)>>{unions,
                                                            grouping,
                                                            first,
                                                            own.lists,
                                                            max(own.lists.entries, 1),
                                                            own.lists.q_size,
                                                            own.beside.has_value(),
                                                            within,
                                                            own.beside ? part_of(*own.beside) : within};
    };
    if (!has_only_bands(own)) {
      const auto general = sources([&](const auto& part) { return as_part(part, grouping.mask_heads); });
      using Part = decltype(general.within);
      if (unions.tokens == 1 && own.lists.entries == 0 && own.beside) {
        return unions.count <= kFewUnions / 2
                   ? for_each(executor, unions.count, CompactKeys<Part, 2 * kPassThreads>{general})
                   : for_each(executor, unions.count, CompactKeys<Part, kPassThreads>{general});
      }
      if constexpr (std::is_same_v<Part, PlannedPart>) {
        if (unions.count <= kFewUnions / 2)
          return for_each(executor, unions.count, UniteKeys<Part, kLargeTeam>{general});
      }
      return for_each(executor, unions.count, UniteKeys<Part, kPassThreads>{general});
    }
    const Sources<BandPart> bands = sources([](const auto& part) { return BandPart{part.bands}; });
    if (unions.tiles != nullptr) return for_each(executor, unions.count, UniteTiles{bands, heads});
    const bool are_few = unions.count <= kFewUnions && int64_t{unions.tokens} * own.lists.entries >= kLargeTeam;
    are_few ? for_each(executor, unions.count, UniteKeys<BandPart, kLargeTeam>{bands})
            : for_each(executor, unions.count, UniteKeys<BandPart, kPassThreads>{bands});
  };
  std::visit(unite, mask);
}

}  // namespace anymask::gather
