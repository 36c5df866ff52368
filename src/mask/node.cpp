#include "mask/node.h"

#include <algorithm>

#include "core/check.h"

namespace anymask::mask {

Node::Node(Value given) : value(std::move(given)) {
  int64_t total = std::holds_alternative<Kind>(value) || std::holds_alternative<Not>(value) ? 1 : 0;
  for (const Mask& operand : operands()) {
    total += operand.node() == nullptr ? 1 : operand.node()->size;
    if (operand.node() != nullptr) nesting = std::max(nesting, operand.node()->nesting);
  }
  if (std::holds_alternative<Mapped>(value)) ++nesting;
  require(total <= kMaxSize, "the mask would have ", total, " terms and negations, but the most is ", kMaxSize,
          "; write a part of it with intervals, blocks or dense");
  require(nesting <= kMaxNesting, "the mask nests select more than ", kMaxNesting,
          " deep; compose the indices instead");
  size = static_cast<int>(total);
  if (const auto* call = std::get_if<Call>(&value)) {
    joins_lists = std::get_if<Lists>(root_as<Kind>(call->operand)) != nullptr;
  } else if (std::holds_alternative<Join>(value)) {
    joins_lists = std::ranges::any_of(operands(), mask::joins_lists);
  }
}

/// The first node to be destroyed takes over those below it, and destroys them one by one.
Node::~Node() {
  static thread_local std::vector<Value>* orphans = nullptr;
  constexpr int kShallow = 64;
  if (size <= kShallow) return;
  if (orphans != nullptr) {
    orphans->push_back(std::move(value));
    return;
  }
  std::vector<Value> own;
  own.push_back(std::move(value));
  for (orphans = &own; !own.empty();) {
    const Value last = std::move(own.back());
    own.pop_back();
  }
  orphans = nullptr;
}

std::span<const Mask> Node::operands() const {
  const auto below = []<class T>(const T& own) -> std::span<const Mask> {
    if constexpr (std::is_same_v<T, Kind>) {
      return {};
    } else if constexpr (std::is_same_v<T, Join>) {
      return own.operands;
    } else {
      return {&own.operand, 1};
    }
  };
  return std::visit(below, value);
}

Mask read_outermost(const Mask& mask) {
  return make_mask(Window{}) & make_mask(Call{.operand = mask, .text = to_string(mask), .reads_outermost = true});
}

}  // namespace anymask::mask
