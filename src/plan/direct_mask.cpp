#include "plan/direct_mask.h"

#include <algorithm>
#include <utility>

#include "plan/lists.h"

namespace anymask::decode {

bool DirectMask::takes(const planning::LoweredMask& lowered) {  // NOLINT(misc-no-recursion): parts have no parts
  if (lowered.lists)
    return !lowered.lists->grid && takes(lowered.lists->within) &&
           (!lowered.lists->beside || takes(*lowered.lists->beside));
  // Each query climbs a tree anew for each mask tile, so a large one is quicker to plan.
  const auto is_direct = []<class Kind>(const Kind& kind) {
    if constexpr (std::is_same_v<Kind, mask::Tree>) return kind.nodes <= kMaskTile;
    return planning::kMayBeBand<Kind> || std::is_same_v<Kind, mask::Chunks>;
  };
  const auto measures_depth = [](const planning::IndexSpace& space) {
    return std::holds_alternative<mask::ByDepth>(space.how);
  };
  return lowered.terms.size() <= kMaxTerms && std::ranges::all_of(lowered.spaces, measures_depth) &&
         std::ranges::all_of(lowered.terms,
                             [&](const planning::LoweredTerm& leaf) { return std::visit(is_direct, leaf.kind); });
}

std::optional<mask::Blocks> only_flags(const planning::LoweredMask& lowered) {
  if (lowered.lists || !lowered.spaces.empty() || lowered.terms.size() != 1 || lowered.terms[0].instruction.negated)
    return {};
  const mask::Kind& kind = lowered.terms[0].kind;
  if (const auto* blocks = std::get_if<mask::Blocks>(&kind)) return *blocks;
  const auto* keys = std::get_if<mask::ValidKeys>(&kind);
  if (keys == nullptr) return {};
  View flags = keys->valid;
  flags.strides[3] = std::exchange(flags.strides[1], 0), flags.strides[2] = 0;
  return mask::Blocks{flags, {lowered.batch, 1, 1, lowered.bands.kv_len}, 1, 1};
}

DirectMask::DirectMask(const planning::LoweredMask& lowered) {
  for (const planning::LoweredTerm& leaf : lowered.terms) {
    DirectTerm& direct = terms_[count_++];
    direct = {DirectTerm::Kind::kTree, leaf.space != planning::IndexSpace::kOutermost, leaf.instruction};
    if (const auto* window = std::get_if<mask::Window>(&leaf.kind)) {
      direct.kind = DirectTerm::Kind::kWindow, direct.window = *window;
    } else if (const auto* chunks = std::get_if<mask::Chunks>(&leaf.kind)) {
      direct.kind = DirectTerm::Kind::kChunks, direct.chunks = *chunks;
    } else if (const auto* prefix = std::get_if<mask::Limits>(&leaf.kind)) {
      direct.kind = DirectTerm::Kind::kPrefix, direct.prefix = *prefix;
    } else {
      tree_ = std::get<mask::Tree>(leaf.kind);
    }
  }
}

}  // namespace anymask::decode
