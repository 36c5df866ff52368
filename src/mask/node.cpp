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
    joins_grid = call->grid.has_value();
  } else if (const auto* join = std::get_if<Join>(&value)) {
    joins_grid = join->is_and && std::ranges::any_of(operands(), mask::joins_grid);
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

Mask of_grid(const Grid& grid) {
  Mask windows = make_mask(GridAxis{grid.axes[Grid::kAxes - 1]});
  for (int axis = Grid::kAxes - 2; axis >= 0; --axis) {
    if (grid.axes[axis].size > 1) windows = windows & make_mask(GridAxis{grid.axes[axis]});
  }
  return grid.before + grid.after > 0 ? with_globals(windows, {grid.before, grid.after}) : windows;
}

Mask with_globals(const Mask& inner, GlobalTokens globals) {
  return make_mask(globals) | make_mask(Mapped{BetweenGlobals{globals}, inner});
}

Mask read_outermost(const Mask& mask) {
  return make_mask(Window{}) & make_mask(Call{.operand = mask, .text = to_string(mask), .reads_outermost = true});
}

}  // namespace anymask::mask
