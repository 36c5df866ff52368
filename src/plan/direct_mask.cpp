#include "plan/direct_mask.h"

#include "core/check.h"

namespace anymask::serving {

Rules::Rules(const planning::Recipe& recipe) {
  require(recipe.ingredients.size() <= kMostRules, "the mask has ", recipe.ingredients.size(),
          " terms, but paged_attention takes at most ", kMostRules);
  for (const planning::Ingredient& ingredient : recipe.ingredients) {
    const planning::Term& term = ingredient.term;
    Rule& rule = rules_[count_++];
    rule = {Rule::Kind::kTree, ingredient.frame != planning::Frame::kOutermost, term.negated, term.joins, term.ands};
    if (const auto* window = std::get_if<mask::Window>(&ingredient.kind)) {
      rule.kind = Rule::Kind::kWindow, rule.window = *window;
    } else if (const auto* chunks = std::get_if<mask::Chunks>(&ingredient.kind)) {
      rule.kind = Rule::Kind::kChunks, rule.chunks = *chunks;
    } else if (const auto* prefix = std::get_if<mask::Limits>(&ingredient.kind)) {
      rule.kind = Rule::Kind::kPrefix, rule.prefix = *prefix;
    } else {
      tree_ = std::get<mask::Tree>(ingredient.kind);
    }
  }
}

}  // namespace anymask::serving
