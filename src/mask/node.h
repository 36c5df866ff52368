// The expression tree behind a Mask.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "anymask/mask.h"
#include "mask/index_map.h"
#include "mask/kinds.h"

namespace anymask::mask {

struct Not {
  Mask operand;
};

struct Join {
  bool is_and;
  std::vector<Mask> operands;
};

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

struct Node {
  std::variant<Kind, Not, Join, Mapped> value;
  /// The call that made this node. Nodes made by operators have none.
  std::string call = {};
  std::vector<Operand> operands = {};
  /// Throws if the node does not fit the lengths.
  std::function<void(const Lengths&)> check = {};
};

Mask make_mask(Node node);

/// All of the operands, or any of them.
Mask join(bool is_and, std::vector<Mask> operands);

/// The same mask, as the result of a call with these tensors.
Mask named(const Mask& mask, std::string call, std::vector<Operand> operands = {},
           std::function<void(const Lengths&)> check = {});

/// Whether any node of the tree satisfies `test`.
bool any_node(const Mask& mask, const std::function<bool(const Node&)>& test);

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace anymask::mask
