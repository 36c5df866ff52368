// The expression tree behind a Mask.
#pragma once

#include <algorithm>
#include <functional>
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
  /// Whether a decode kernel can evaluate it without a plan (plan/direct_mask.h).
  bool is_direct = false;
};

struct Node {
  std::variant<Kind, Not, Join, Mapped, Call> value;
};

inline Mask make_mask(decltype(Node::value) value) {
  return Mask(std::make_shared<const Node>(Node{std::move(value)}));
}

/// The mask's root, if that is a `T`.
template <class T>
const T* root_as(const Mask& mask) {
  return mask.node() == nullptr ? nullptr : std::get_if<T>(&mask.node()->value);
}

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

/// Whether the tree has a `T` that passes the test, if there is one.
template <class T>
bool any_of(const Mask& mask, const std::function<bool(const T&)>& test = {}) {
  if (mask.node() == nullptr) return false;
  if (const T* own = root_as<T>(mask); own != nullptr && (!test || test(*own))) return true;
  const auto below = [&](const Mask& operand) { return any_of<T>(operand, test); };
  const Overloaded children{
      [](const Kind&) { return false; },
      [&](const Join& join) { return std::any_of(join.operands.begin(), join.operands.end(), below); },
      [&](const auto& node) { return below(node.operand); }};
  return std::visit(children, mask.node()->value);
}

}  // namespace anymask::mask
