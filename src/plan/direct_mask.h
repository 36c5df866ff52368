// The masks of paged attention. Requests differ in both lengths and there is no time for a planner, so the kernels ask
// the kinds themselves. Each kind here shows a query one range of keys, which never moves back as the query moves on.
#pragma once

#include <cstdint>

#include "core/portability.h"
#include "mask/kinds.h"
#include "plan/lowering.h"
#include "plan/mask_tile.h"

namespace anymask::serving {

using planning::kCell;

/// One bit for each key of a cell.
using KeyBits = uint64_t;

ANYMASK_HD KeyBits bits_of(Range keys, int cell) {
  const Range own = (keys - cell * kCell) & Range{0, kCell};
  return own.empty() ? 0 : ~KeyBits{0} >> (kCell - own.size()) << own.begin;
}

/// Bounds on what some queries see: nothing outside `hull` or inside `gap`, and each of them all of `common`.
struct Reach {
  Range hull, gap, common;

  ANYMASK_HD bool contains(int key) const { return hull.contains(key) && !gap.contains(key); }

  ANYMASK_HD KeyBits bits(int cell) const { return bits_of(hull, cell) & ~bits_of(gap, cell); }

  ANYMASK_HD Reach operator~() const {
    const Range everything{0, INT32_MAX};
    return {everything, common, outside(everything, hull)};
  }

  ANYMASK_HD Reach operator&(const Reach& other) const {
    const Range both = hull & other.hull;
    return {both, longer(gap & both, other.gap & both), common & other.common};
  }

  ANYMASK_HD Reach operator|(const Reach& other) const {
    if (hull.empty()) return other;
    if (other.hull.empty()) return *this;
    const Range kept = longer(outside(gap, other.hull), outside(other.gap, hull));
    const bool touch = !common.empty() && !other.common.empty() && between(common, other.common).empty();
    return {around(hull, other.hull), longer(between(hull, other.hull), kept),
            touch ? around(common, other.common) : longer(common, other.common)};
  }

 private:
  ANYMASK_HD static Range longer(Range a, Range b) { return a.size() < b.size() ? b : a; }
  ANYMASK_HD static Range around(Range a, Range b) { return {lesser(a.begin, b.begin), greater(a.end, b.end)}; }
  ANYMASK_HD static Range between(Range a, Range b) { return {lesser(a.end, b.end), greater(a.begin, b.begin)}; }
  /// The longer side of a range that a hole leaves.
  ANYMASK_HD static Range outside(Range range, Range hole) {
    return hole.empty() ? range : longer(range & Range{0, hole.begin}, range & Range{hole.end, INT32_MAX});
  }
};

/// One term of the formula, which is in postfix order as a plan's is.
struct Rule {
  enum class Kind : uint8_t { kWindow, kChunks, kPrefix, kTree };
  Kind kind;
  bool by_depth, negated;
  uint8_t joins, ands;
  mask::Window window;
  mask::Chunks chunks;
  mask::Limits prefix;

  ANYMASK_HD Range keys(const mask::Token& query) const {
    const mask::Span span = kind == Kind::kWindow   ? window.span(query)
                            : kind == Kind::kChunks ? chunks.span(query)
                                                    : prefix.span(query);
    const auto within = [&](uint32_t key) { return static_cast<int>(lesser<uint32_t>(key, query.kv_len)); };
    return {within(span.first), within(span.first + span.count)};
  }
};

/// What is left of a mask when the band has taken its share.
class Rules {
 public:
  Rules() = default;
  /// The recipe must hold only the kinds that `Rule` names.
  explicit Rules(const planning::Recipe& recipe);

  ANYMASK_HD bool empty() const { return count_ == 0; }

  /// Of the queries from `first` to `last`.
  ANYMASK_HD Reach reach(const mask::Token& first, const mask::Token& last) const {
    const mask::Nodes nodes = tree_.of(first.batch, first.kv_len);
    const Range all{0, first.kv_len}, before_tree{0, nodes.keys.begin};
    return fold<Reach>([&](const Rule& rule) -> Reach {
      if (rule.kind == Rule::Kind::kTree) return {all, {}, before_tree};
      const bool at_nodes = rule.by_depth && !nodes.keys.empty() && last.position() >= nodes.keys.begin;
      // A node is measured as if it lay anywhere from the start of the tree up to its own place.
      const Range low = rule.keys(at_nodes ? first.moved_to(lesser(first.position(), nodes.keys.begin)) : first);
      const Range high = rule.keys(last);
      Reach own{{low.begin, high.end}, {}, {high.begin, low.end}};
      if (rule.by_depth && own.hull.end > nodes.keys.begin)
        own.hull.end = all.end, own.common = own.common & before_tree;
      return own;
    });
  }

  ANYMASK_HD KeyBits bits(const mask::Token& query, int cell) const {
    const mask::Nodes nodes = tree_.of(query.batch, query.kv_len);
    const KeyBits in_tree = bits_of(nodes.keys, cell);
    return fold<KeyBits>([&](const Rule& rule) {
      if (rule.kind == Rule::Kind::kTree) return in_tree == 0 ? ~KeyBits{0} : ~in_tree | ancestors(nodes, query, cell);
      const Range seen = rule.keys(rule.by_depth ? query.moved_to(nodes.position(query.position())) : query);
      if (!rule.by_depth) return bits_of(seen, cell);
      KeyBits own = bits_of(seen, cell) & ~in_tree;
      const Range keys = planning::tokens_of(cell) & nodes.keys;
      for (int key = keys.begin; key < keys.end; ++key)
        own |= KeyBits{seen.contains(nodes.position(key))} << key % kCell;
      return own;
    });
  }

 private:
  static constexpr int kMostRules = 16, kDepth = 5;

  /// A query that is not a node is left to `causal`.
  ANYMASK_HD static KeyBits ancestors(const mask::Nodes& nodes, const mask::Token& query, int cell) {
    if (!nodes.keys.contains(query.position())) return ~KeyBits{0};
    KeyBits found = 0;
    nodes.climb(query.position(), [&](int key) { found |= bits_of({key, key + 1}, cell); });
    return found;
  }

  template <class Value, class ValueOf>
  ANYMASK_HD Value fold(ValueOf value_of) const {
    Value stack[kDepth] = {};
    int top = 0;
    ANYMASK_NO_UNROLL
    for (int n = 0; n < count_; ++n) {
      const Rule& rule = rules_[n];
      Value value = value_of(rule);
      if (rule.negated) value = ~value;
      ANYMASK_NO_UNROLL
      for (int join = 0; join < rule.joins; ++join) {
        const Value other = stack[--top];
        value = (rule.ands >> join & 1) != 0 ? value & other : value | other;
      }
      stack[top++] = value;
    }
    return stack[0];
  }

  int count_ = 0;
  /// With no nodes, if the mask has no tree.
  mask::Tree tree_{};
  Rule rules_[kMostRules]{};
};

}  // namespace anymask::serving
