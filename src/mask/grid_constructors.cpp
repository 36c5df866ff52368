// The public constructors of masks for images and videos.
#include <algorithm>

#include "core/check.h"
#include "mask/node.h"

namespace anymask::masks {
namespace {

using mask::Grid;
using mask::GridWindow;
using Sizes = std::vector<int64_t>;

template <class T>
void check_count(std::string_view name, const std::vector<T>& values, const Sizes& shape) {
  require(values.size() == shape.size(), name, " is ", Sizes(values.begin(), values.end()),
          ", but must have one entry for each axis of ", shape);
}

/// `shape_window(axis, window)` fills in each axis but for its stride and size.
template <class ShapeWindow>
Mask on_grid(const Sizes& shape, const std::string& written, ShapeWindow shape_window) {
  Grid grid;
  int64_t tokens = 1;
  for (int n = Grid::kAxes - 1, axis = static_cast<int>(shape.size()) - 1; n >= 0; --n, --axis) {
    const int64_t size = axis < 0 ? 1 : shape[axis];
    require(size >= 1, "a size in shape is ", size, ", but must be at least 1");
    require(size <= kMaxLength && tokens * size <= kMaxLength, "shape ", shape, " has more than ", kMaxLength,
            " tokens");
    grid.axes[n] = {static_cast<int>(tokens), static_cast<int>(size)};
    if (axis >= 0) shape_window(axis, grid.axes[n]);
    tokens *= size;
  }
  const auto check = [=](const mask::Lengths& lengths) {
    require(!lengths.exact || (lengths.queries == tokens && lengths.keys == tokens), "the mask's shape ", shape,
            " has ", tokens, " tokens, but there are ", lengths.queries, " queries and ", lengths.keys,
            " keys; use select for a part of the grid");
  };
  return mask::make_mask(mask::Call{.operand = mask::of_grid(grid), .text = written, .check = check, .grid = grid});
}

void check_rank(const Sizes& shape) {
  require(!shape.empty() && shape.size() <= Grid::kAxes, "shape is ", shape, ", but must have 1 to 3 axes");
}

}  // namespace

Mask neighborhood(const Sizes& shape, const Sizes& radius) {
  check_rank(shape), check_count("radius", radius, shape);
  return on_grid(shape, text("neighborhood(", shape, ", ", radius, ")"), [&](int axis, GridWindow& window) {
    require(radius[axis] >= 0, "radius is ", radius[axis], ", but must be at least 0");
    window.left = window.right = static_cast<int>(min<int64_t>(radius[axis], window.size));
  });
}

Mask natten(const Sizes& shape, const Sizes& kernel_size, const Sizes& stride, const Sizes& dilation,
            const std::vector<bool>& causal) {
  check_rank(shape), check_count("kernel_size", kernel_size, shape);
  std::string written = text("natten(", shape, ", ", kernel_size);
  const auto optional = [&](std::string_view name, const auto& values, int64_t usual) {
    if (values.empty()) return Sizes(shape.size(), usual);
    check_count(name, values, shape);
    Sizes own(values.begin(), values.end());
    if (std::ranges::count(own, usual) != std::ssize(own)) written += text(", ", name, "=", own);
    return own;
  };
  const Sizes strides = optional("stride", stride, 1), dilations = optional("dilation", dilation, 1);
  const Sizes causals = optional("causal", causal, 0);
  return on_grid(shape, written + ")", [&](int axis, GridWindow& window) {
    const int64_t size = kernel_size[axis];
    require(1 <= size && size <= window.size, "kernel_size is ", kernel_size, ", but must be from 1 to the shape, ",
            shape);
    require(1 <= strides[axis] && strides[axis] <= size, "stride is ", strides,
            ", but must be from 1 to the kernel size, ", kernel_size);
    require(1 <= dilations[axis] && dilations[axis] <= window.size / size, "dilation is ", dilations,
            ", but must be at least 1, and times the kernel size, ", kernel_size, ", must fit in ", shape);
    window.edge = causals[axis] != 0 ? GridWindow::Edge::kCausal : GridWindow::Edge::kShifted;
    window.left = static_cast<int>(causals[axis] != 0 ? size - 1 : size / 2);
    window.right = static_cast<int>(size) - 1 - window.left;
    window.group = static_cast<int>(strides[axis]), window.dilation = static_cast<int>(dilations[axis]);
  });
}

Mask with_global_tokens(const Mask& inner, int64_t before, int64_t after) {
  for (const auto& [name, count] : {std::pair{"before", before}, {"after", after}})
    require(0 <= count && count <= kMaxLength, name, " is ", count, ", but must be from 0 to ", kMaxLength);
  const mask::GlobalTokens globals{static_cast<int>(before), static_cast<int>(after)};
  const auto check = [=](const mask::Lengths& lengths) {
    if (!lengths.exact) return;
    require(lengths.queries == lengths.keys, "with_global_tokens needs as many queries as keys, but there are ",
            lengths.queries, " and ", lengths.keys, "; use select for a part of the sequence");
    require(before + after <= lengths.keys, "the mask's before and after are ", before, " and ", after,
            ", but there are only ", lengths.keys, " tokens");
  };
  const auto* call = mask::root_as<mask::Call>(inner);
  std::optional<Grid> grid = call != nullptr ? call->grid : std::nullopt;
  if (grid && before + after + grid->before + grid->after > kMaxLength) grid.reset();  // it fits no sequence
  if (grid) grid->before += globals.before, grid->after += globals.after;
  return mask::make_mask(mask::Call{.operand = mask::with_globals(inner, globals),
                                    .text = text("with_global_tokens(", inner, ", ", before, ", ", after, ")"),
                                    .check = check,
                                    .grid = grid});
}

}  // namespace anymask::masks
