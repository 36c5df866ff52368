#include "plan/direct_mask.h"

#include "core/check.h"

namespace anymask::decode {

void DirectMask::check(const Mask& mask) {
  require(!mask::any_of<mask::Call>(mask, [](const mask::Call& call) { return !call.is_direct; }), "mask is ", mask,
          ", but paged_attention takes only causal, the windows, chunked, prefix, tree and indices, and their "
          "combinations");
}

DirectMask::DirectMask(const planning::LoweredMask& lowered) {
  require(lowered.terms.size() <= kMaxTerms, "the mask has ", lowered.terms.size(),
          " terms, but paged_attention takes at most ", kMaxTerms);
  for (const planning::LoweredTerm& leaf : lowered.terms) {
    require(!std::holds_alternative<mask::Lists>(leaf.kind),
            "paged_attention takes one indices in a mask, with no ~ over it and any tree outside each |");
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
