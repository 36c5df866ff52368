// The usual masks of paged attention. A decode step has no time for a planner, so the kernels ask
// the kinds themselves. Each kind here shows a query one range of keys, which never moves back as the query moves on.
#pragma once

#include <cstdint>
#include <optional>

#include "core/portability.h"
#include "mask/kinds.h"
#include "plan/lowering.h"
#include "plan/mask_tile.h"

namespace anymask::decode {

/// One bit for each key of a mask tile.
using KeyBits = uint64_t;

ANYMASK_HD KeyBits bits_of(Range keys, int kv_tile) {
  const Range own = (keys - kv_tile * kMaskTile) & Range{0, kMaskTile};
  return own.empty() ? 0 : ~KeyBits{0} >> (kMaskTile - own.size()) << own.begin;
}

/// Bounds on what some queries see: nothing outside `outer` or inside `hidden`, and each of them all of
/// `fully_visible`.
struct KeyBounds {
  Range outer, hidden, fully_visible;

  ANYMASK_HD bool contains(int key) const { return outer.contains(key) && !hidden.contains(key); }

  ANYMASK_HD KeyBits bits(int kv_tile) const { return bits_of(outer, kv_tile) & ~bits_of(hidden, kv_tile); }

  ANYMASK_HD KeyBounds operator~() const {
    const Range everything{0, INT32_MAX};
    return {everything, fully_visible, outside(everything, outer)};
  }

  ANYMASK_HD KeyBounds operator&(const KeyBounds& other) const {
    const Range both = outer & other.outer;
    return {both, longer(hidden & both, other.hidden & both), fully_visible & other.fully_visible};
  }

  ANYMASK_HD KeyBounds operator|(const KeyBounds& other) const {
    if (outer.empty()) return other;
    if (other.outer.empty()) return *this;
    const Range kept = longer(outside(hidden, other.outer), outside(other.hidden, outer));
    const bool touch =
        !fully_visible.empty() && !other.fully_visible.empty() && between(fully_visible, other.fully_visible).empty();
    return {around(outer, other.outer), longer(between(outer, other.outer), kept),
            touch ? around(fully_visible, other.fully_visible) : longer(fully_visible, other.fully_visible)};
  }

 private:
  ANYMASK_HD static Range longer(Range a, Range b) { return a.size() < b.size() ? b : a; }
  ANYMASK_HD static Range around(Range a, Range b) { return {min(a.begin, b.begin), max(a.end, b.end)}; }
  ANYMASK_HD static Range between(Range a, Range b) { return {min(a.end, b.end), max(a.begin, b.begin)}; }
  /// The longer side of a range that a hole leaves.
  ANYMASK_HD static Range outside(Range range, Range hole) {
    return hole.empty() ? range : longer(range & Range{0, hole.begin}, range & Range{hole.end, INT32_MAX});
  }
};

/// One term of the mask program.
struct DirectTerm {
  enum class Kind : uint8_t { kWindow, kChunks, kPrefix, kTree };
  Kind kind;
  bool by_depth;
  planning::Instruction instruction;
  mask::Window window;
  mask::Chunks chunks;
  mask::Limits prefix;

  ANYMASK_HD Range keys(const mask::Token& query) const {
    const mask::Span span = kind == Kind::kWindow   ? window.span(query)
                            : kind == Kind::kChunks ? chunks.span(query)
                                                    : prefix.span(query);
    const auto within = [&](uint32_t key) { return static_cast<int>(min<uint32_t>(key, query.kv_len)); };
    return {within(span.first), within(span.first + span.count)};
  }
};

/// A mask that is a band and one `keys` or `blocks`, as those flags. The pass that unites keys reads them itself.
std::optional<mask::Blocks> only_flags(const planning::LoweredMask& lowered);

/// What is left of a mask when the band has taken its share.
class DirectMask {
 public:
  DirectMask() = default;
  /// Whether the mask, or each part around its lists, has only a few terms, of the kinds that `DirectTerm` names.
  static bool takes(const planning::LoweredMask& lowered);
  explicit DirectMask(const planning::LoweredMask& lowered);

  ANYMASK_HD bool empty() const { return count_ == 0; }

  /// Of the queries from `first` to `last`.
  ANYMASK_HD KeyBounds bounds(const mask::Token& first, const mask::Token& last) const {
    const mask::Nodes nodes = tree_.of(first.batch, first.kv_len);
    const Range all{0, first.kv_len}, before_tree{0, nodes.keys.begin};
    return planning::run_program<kDepth>(terms_, count_, [&](const DirectTerm& term, int /*n*/) -> KeyBounds {
      if (term.kind == DirectTerm::Kind::kTree) return {all, {}, before_tree};
      const bool at_nodes = term.by_depth && !nodes.keys.empty() && last.position() >= nodes.keys.begin;
      // A node is measured as if it lay anywhere from the start of the tree up to its own place.
      const Range low = term.keys(at_nodes ? first.moved_to(min(first.position(), nodes.keys.begin)) : first);
      const Range high = term.keys(last);
      KeyBounds own{{low.begin, high.end}, {}, {high.begin, low.end}};
      if (term.by_depth && own.outer.end > nodes.keys.begin)
        own.outer.end = all.end, own.fully_visible = own.fully_visible & before_tree;
      return own;
    });
  }

  ANYMASK_HD KeyBits bits(const mask::Token& query, int kv_tile) const {
    const mask::Nodes nodes = tree_.of(query.batch, query.kv_len);
    const KeyBits in_tree = bits_of(nodes.keys, kv_tile);
    return planning::run_program<kDepth>(terms_, count_, [&](const DirectTerm& term, int /*n*/) {
      if (term.kind == DirectTerm::Kind::kTree)
        return in_tree == 0 ? ~KeyBits{0} : ~in_tree | ancestors(nodes, query, kv_tile);
      const Range seen = term.keys(term.by_depth ? query.moved_to(nodes.position(query.position())) : query);
      if (!term.by_depth) return bits_of(seen, kv_tile);
      KeyBits own = bits_of(seen, kv_tile) & ~in_tree;
      const Range keys = tokens_of(kv_tile) & nodes.keys;
      for (int key = keys.begin; key < keys.end; ++key)
        own |= KeyBits{seen.contains(nodes.position(key))} << key % kMaskTile;
      return own;
    });
  }

 private:
  static constexpr int kMaxTerms = 16, kDepth = 5;

  /// A query that is not a node is left to `causal`.
  ANYMASK_HD static KeyBits ancestors(const mask::Nodes& nodes, const mask::Token& query, int kv_tile) {
    if (!nodes.keys.contains(query.position())) return ~KeyBits{0};
    KeyBits found = 0;
    nodes.climb(query.position(), [&](int key) { found |= bits_of({key, key + 1}, kv_tile); });
    return found;
  }

  int count_ = 0;
  /// With no nodes, if the mask has no tree.
  mask::Tree tree_{};
  DirectTerm terms_[kMaxTerms]{};
};

}  // namespace anymask::decode
