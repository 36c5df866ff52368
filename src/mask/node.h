// The expression tree behind a Mask.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "mask/index_map.h"

namespace anymask::mask {

struct Not {
  Mask operand;
};

struct Join {
  bool is_and;
  std::vector<Mask> operands;
};

/// The operand, read in another sequence.
struct Mapped {
  IndexMap how;
  Mask operand;
};

/// A tensor that a mask refers to, and the sizes of its batch and head axes.
struct Operand {
  std::string name;
  Tensor tensor;
  int64_t batch = 1, heads = 1;
};

/// The sequence that a mask is applied to. Within segments, the lengths are only upper bounds.
struct Lengths {
  int64_t queries, keys;
  bool exact = true;
};

/// What a public constructor made, with what is needed to print it and to check it.
struct Call {
  Mask operand;
  /// Only for printing.
  std::string text;
  std::vector<Operand> tensors = {};
  /// Throws if the tensors do not fit the lengths.
  std::function<void(const Lengths&)> check = {};
  /// Its operand speaks of the caller's own tokens, whatever selections lie above it.
  bool reads_outermost = false;
  /// If it is a window on a grid and no more, which attention can follow in patches (plan/patches.h).
  std::optional<Grid> grid = {};
};

/// The most terms and negations in a mask, counting each as often as it is used; and the most nested selections.
inline constexpr int kMaxSize = 1 << 18, kMaxNesting = 1000;

/// A tree may be as deep as it is large, so nothing that walks it recurses.
struct Node {
  using Value = std::variant<Kind, Not, Join, Mapped, Call>;

  explicit Node(Value given);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  std::span<const Mask> operands() const;

  Value value;
  int size = 0, nesting = 0;
  /// Whether it is a call of `indices`, or has one with only & and | between.
  bool joins_lists = false;
  /// Whether it is a call that has a grid, or has one with only & between.
  bool joins_grid = false;
};

inline Mask make_mask(Node::Value value) { return Mask(std::make_shared<const Node>(std::move(value))); }

/// The mask, with `reads_outermost`. It still hides the tokens that a selection gives an index out of range.
Mask read_outermost(const Mask& mask);

inline bool joins_lists(const Mask& mask) { return mask.node() != nullptr && mask.node()->joins_lists; }

inline bool joins_grid(const Mask& mask) { return mask.node() != nullptr && mask.node()->joins_grid; }

/// A grid in the kinds of kinds.h.
Mask of_grid(const Grid& grid);
Mask with_globals(const Mask& inner, GlobalTokens globals);

/// The mask's root, if that is a `T`.
template <class T>
const T* root_as(const Mask& mask) {
  return mask.node() == nullptr ? nullptr : std::get_if<T>(&mask.node()->value);
}

/// Calls `visit` with the mask and with those below it, but not below one for which it returns false.
template <class Visit>
void walk(const Mask& root, Visit visit) {
  std::vector<const Mask*> later;
  for (const Mask* mask = &root;;) {
    const bool descends = mask->node() != nullptr && visit(*mask);
    const std::span<const Mask> operands = descends ? mask->node()->operands() : std::span<const Mask>();
    for (size_t n = operands.size(); n > 1; --n) later.push_back(&operands[n - 1]);
    if (!operands.empty()) {
      mask = operands.data();
    } else if (later.empty()) {
      return;
    } else {
      mask = later.back(), later.pop_back();
    }
  }
}

/// Whether the tree has a `T` that passes the test, if there is one.
template <class T>
bool any_of(const Mask& mask, const std::function<bool(const T&)>& test = {}) {
  bool found = false;
  walk(mask, [&](const Mask& part) {
    const T* own = root_as<T>(part);
    found = found || (own != nullptr && (!test || test(*own)));
    return !found;
  });
  return found;
}

}  // namespace anymask::mask
