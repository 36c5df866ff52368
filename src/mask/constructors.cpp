// The public constructors: each checks its arguments and states its mask in the kinds of kinds.h.
#include <algorithm>
#include <utility>

#include "core/check.h"
#include "mask/node.h"

namespace anymask::masks {
namespace {

using mask::Lengths;
using mask::Operand;

Mask of_kind(mask::Kind kind) { return mask::make_mask(std::move(kind)); }

Mask named(const Mask& body, std::string text, std::vector<Operand> tensors = {},
           std::function<void(const Lengths&)> check = {}) {
  return mask::make_mask(mask::Call{body, std::move(text), std::move(tensors), std::move(check)});
}

std::string and_maybe(const OptionalTensor& tensor) { return tensor ? text(", ", *tensor) : ""; }

/// A size or distance. All that are longer than any sequence mean the same.
int64_t at_least(int64_t least, std::string_view name, int64_t value) {
  require(value >= least, name, " is ", value, ", but must be at least ", least);
  return std::min(value, 2 * kMaxLength);
}

Operand per_entry(const char* name, const Tensor& tensor) {
  const Tensor padded = Argument{name, tensor}.is_index().padded_to(1, "[batch]");
  return {name, padded, padded.shape[0]};
}

Operand per_token(const Argument& argument) {
  require(argument.tensor.rank > 0, argument.name, " has shape [], but must be [batch, length]");
  const Tensor padded = argument.padded_to(2, "[batch, length]");
  return {std::string(argument.name), padded, padded.shape[0]};
}

Operand per_pair(const Argument& argument) {
  const Tensor& tensor = argument.is_flag().tensor;
  require(tensor.rank == 2 || tensor.rank == 4, "the mask's ", argument.name, " has shape ", tensor.sizes(),
          ", but must be [queries, keys] or [batch, heads, queries, keys]; add the missing axes with size 1");
  const Tensor padded = argument.padded_to(4, "");
  return {std::string(argument.name), padded, padded.shape[0], padded.shape[1]};
}

void check_axis(const Operand& operand, int axis, int64_t size, std::string_view counted) {
  require(operand.tensor.shape[axis] == size, "the mask's ", operand.name, " has shape ", operand.tensor.sizes(),
          ", but axis ", axis, " must have size ", size, ", the number of ", counted);
}

void check_values(const Operand& operand, int64_t most) {
  Argument{"the mask's " + operand.name, operand.tensor}.has_values_in(0, most);
}

void check_parents(const mask::Tree& tree, const Operand& parents) {
  if (!parents.tensor.device.is_cpu() || parents.tensor.data == nullptr) return;
  for (int batch = 0; batch < tree.batch; ++batch) {
    for (int node = 0; node < tree.size(batch); ++node) {
      const int64_t parent = tree.parents.index(batch, node);
      require(-1 <= parent && parent < node, "the mask's parents holds ", parent, " for node ", node,
              ", but a parent must come before its children, and a root's is -1");
    }
  }
}

std::string size_text(int64_t q_size, int64_t kv_size) {
  return q_size == kv_size ? text(q_size) : text("(", q_size, ", ", kv_size, ")");
}

Mask of_blocks(const Operand& flags, int64_t q_size, int64_t kv_size) {
  mask::Blocks kind{View(flags.tensor), {}, static_cast<int>(q_size), static_cast<int>(kv_size)};
  std::copy_n(flags.tensor.shape.begin(), 4, kind.shape);
  return of_kind(kind);
}

}  // namespace

Mask causal(Align align) {
  const bool top_left = align == Align::kTopLeft;
  return named(of_kind(mask::Window{{}, mask::Window::kUnbounded, 0, top_left}),
               top_left ? "causal(align=\"top_left\")" : "causal()");
}

Mask sliding_window(int64_t size) {
  return named(of_kind(mask::Window{{}, at_least(1, "size", size) - 1, 0}), text("sliding_window(", size, ")"));
}

Mask window(std::optional<int64_t> left, std::optional<int64_t> right) {
  const auto reach = [](const char* name, std::optional<int64_t> side) {
    require(side.value_or(0) >= 0, name, " is ", side.value_or(0), ", but must not be negative; None is unbounded");
    return side ? at_least(0, name, *side) : mask::Window::kUnbounded;
  };
  const auto spelled = [](std::optional<int64_t> side) { return side ? std::to_string(*side) : "None"; };
  return named(of_kind(mask::Window{{}, reach("left", left), reach("right", right)}),
               text("window(", spelled(left), ", ", spelled(right), ")"));
}

Mask chunked(int64_t size) {
  return named(of_kind(mask::Chunks{{}, at_least(1, "size", size)}), text("chunked(", size, ")"));
}

Mask prefix(int64_t n) {
  return named(of_kind(mask::Limits{{}, at_least(0, "n", n), {}, {}}), text("prefix(", n, ")"));
}

Mask prefix(const Tensor& n) {
  const Operand keys = per_entry("n", n);
  return named(of_kind(mask::Limits{{}, 0, View(keys.tensor), {}}), text("prefix(", n, ")"), {keys},
               [=](const Lengths&) { check_values(keys, INT64_MAX); });
}

Mask padding(const Tensor& kv_lengths, const OptionalTensor& q_lengths) {
  std::vector<Operand> operands{per_entry("kv_lengths", kv_lengths)};
  if (q_lengths) operands.push_back(per_entry("q_lengths", *q_lengths));
  const mask::Limits kind{{}, 0, View(operands[0].tensor), q_lengths ? View(operands[1].tensor) : View()};
  const auto check = [=](const Lengths&) {
    for (const Operand& lengths : operands) check_values(lengths, INT64_MAX);
  };
  return named(of_kind(kind), text("padding(", kv_lengths, and_maybe(q_lengths), ")"), operands, check);
}

Mask keys(const Tensor& valid) {
  const Operand flags = per_token(Argument{"valid", valid}.is_flag());
  return named(of_kind(mask::ValidKeys{View(flags.tensor)}), text("keys(", valid, ")"), {flags},
               [=](const Lengths& lengths) { check_axis(flags, 1, lengths.keys, "keys"); });
}

Mask documents(const Tensor& ids, const OptionalTensor& kv_ids) {
  const Operand rows = per_token(Argument{"ids", ids}.is_index());
  const Operand columns = kv_ids ? per_token(Argument{"kv_ids", *kv_ids}.is_index()) : rows;
  const bool shared = !kv_ids;
  const auto same_digit = [&](bool high) {
    return of_kind(mask::SameId{View(rows.tensor), View(columns.tensor), shared, high});
  };
  const bool wide = rows.tensor.dtype == DType::kInt64 || columns.tensor.dtype == DType::kInt64;
  const auto check = [=](const Lengths& lengths) {
    check_axis(columns, 1, lengths.keys, "keys");
    if (!shared) check_axis(rows, 1, lengths.queries, "queries");
  };
  return named(wide ? same_digit(false) & same_digit(true) : same_digit(false),
               text("documents(", ids, and_maybe(kv_ids), ")"), {rows, columns}, check);
}

Mask documents_from_positions(const Tensor& position_ids) {
  const Operand positions = per_token(Argument{"position_ids", position_ids}.is_index());
  const mask::PositionRuns kind{View(positions.tensor), static_cast<int>(positions.batch),
                                static_cast<int>(positions.tensor.shape[1])};
  return named(of_kind(kind), text("documents_from_positions(", position_ids, ")"), {positions},
               [=](const Lengths& lengths) { check_axis(positions, 1, lengths.keys, "keys"); });
}

Mask ragged(const Tensor& q_offsets, const OptionalTensor& kv_offsets, const Mask& each) {
  const Operand rows = per_token(Argument{"q_offsets", q_offsets}.is_index());
  const Operand columns = kv_offsets ? per_token(Argument{"kv_offsets", *kv_offsets}.is_index()) : rows;
  const int64_t count = rows.tensor.shape[1];
  require(0 < count && count <= kMaxLength, "q_offsets has ", count, " offsets; n segments need n + 1");
  check_axis(columns, 1, count, "q_offsets");
  // Rows of bits are let through: they are how a function reaches the planner from Python.
  const auto has_tensors = [](const mask::Call& call) {
    return !call.tensors.empty() && std::get_if<mask::BitRows>(mask::root_as<mask::Kind>(call.operand)) == nullptr;
  };
  require(!mask::any_of<mask::Call>(each, has_tensors), "each is ", each,
          ", but must be a mask without tensors; join it to the ragged mask with & instead");

  const mask::Segments segments{{}, View(rows.tensor), View(columns.tensor), static_cast<int>(count - 1)};
  Mask result = of_kind(segments);
  if (each.node() != nullptr) result = result & mask::make_mask(mask::Mapped{mask::WithinSegments{segments}, each});
  const auto check = [=](const Lengths& lengths) {
    Argument{"the mask's " + rows.name, rows.tensor}.holds_offsets(lengths.queries);
    Argument{"the mask's " + columns.name, columns.tensor}.holds_offsets(lengths.keys);
  };
  const std::string last = each.node() != nullptr ? text(", each=", each) : "";
  return named(result, text("ragged(", q_offsets, and_maybe(kv_offsets), last, ")"), {rows, columns}, check);
}

Mask intervals(const Tensor& starts, const Tensor& ends) {
  Argument{"starts", starts}.is_index().has_rank(4, "[batch, heads, queries, intervals]");
  Argument{"ends", ends}.is_index().has_shape(starts.sizes());
  std::vector<Mask> parts;
  parts.reserve(starts.shape[3]);
  for (int n = 0; n < starts.shape[3]; ++n) {
    parts.push_back(of_kind(mask::Interval{{}, View(starts), View(ends), static_cast<int>(starts.shape[1]), n}));
  }
  const Operand first{"starts", starts, starts.shape[0], starts.shape[1]};
  return named(parts.empty() ? ~Mask() : mask::make_mask(mask::Join{false, parts}),
               text("intervals(", starts, ", ", ends, ")"), {first, {"ends", ends}},
               [=](const Lengths& lengths) { check_axis(first, 2, lengths.queries, "queries"); });
}

Mask blocks(const Tensor& grid, int64_t q_size, int64_t kv_size) {
  const Operand flags = per_pair({"grid", grid});
  const int64_t rows = at_least(1, "size", q_size), columns = at_least(1, "size", kv_size);
  const auto check = [=](const Lengths& lengths) {
    check_axis(flags, 2, ceil_div(lengths.queries, rows), "blocks of queries");
    check_axis(flags, 3, ceil_div(lengths.keys, columns), "blocks of keys");
  };
  return named(of_blocks(flags, rows, columns), text("blocks(", grid, ", ", size_text(q_size, kv_size), ")"), {flags},
               check);
}

Mask indices(const Tensor& chosen, int64_t q_size, int64_t kv_size) {
  constexpr int64_t kMaxEntries = 1 << 23;  // so that those of a Q tile can be counted in an int
  Argument{"chosen", chosen}.is_index();
  require(chosen.rank == 3 || chosen.rank == 4, "chosen has shape ", chosen.sizes(),
          ", but must be [batch, heads, queries, entries], or the same without the heads");
  const Tensor padded = chosen.rank == 3 ? chosen.unsqueeze(1) : chosen;
  const auto size = [&](int axis) { return static_cast<int>(padded.shape[axis]); };
  require(std::ranges::max(padded.sizes()) <= kMaxLength && padded.shape[3] <= kMaxEntries, "chosen has shape ",
          chosen.sizes(), ", but a list has at most ", kMaxEntries, " entries; list larger blocks");
  const mask::Lists kind{View(padded),
                         size(0),
                         size(1),
                         size(2),
                         size(3),
                         static_cast<int>(at_least(1, "size", q_size)),
                         static_cast<int>(at_least(1, "size", kv_size))};
  const auto check = [given = Operand{"chosen", chosen}, rows = int64_t{kind.q_size}](const Lengths& lengths) {
    check_axis(given, given.tensor.rank - 2, ceil_div(lengths.queries, rows),
               rows == 1 ? "queries" : "blocks of queries");
  };
  return named(of_kind(kind), text("indices(", chosen, ", ", size_text(q_size, kv_size), ")"),
               {{"chosen", padded, kind.batch, kind.heads}}, check);
}

Mask tree(const Tensor& parents, const OptionalTensor& sizes) {
  std::vector<Operand> operands{per_token(Argument{"parents", parents}.is_index())};
  if (sizes) operands.push_back(per_entry("sizes", *sizes));
  const int64_t nodes = operands[0].tensor.shape[1],
                batch = operands[0].batch == 1 ? operands.back().batch : operands[0].batch;
  require(nodes <= kMaxLength, "parents has ", nodes, " nodes, but the most is ", kMaxLength);
  const mask::Tree kind{View(operands[0].tensor), sizes ? View(operands[1].tensor) : View(), static_cast<int>(batch),
                        static_cast<int>(nodes)};
  const auto check = [=](const Lengths& lengths) {
    require(operands.size() > 1 || nodes <= lengths.keys, "the mask's parents has ", nodes,
            " nodes, but there are only ", lengths.keys, " keys, which include them");
    if (operands.size() > 1) check_values(operands[1], std::min(nodes, lengths.keys));
    if (operands.back().tensor.device.is_cpu()) check_parents(kind, operands[0]);
  };
  return named(causal() & of_kind(kind), text("tree(", parents, and_maybe(sizes), ")"), operands, check);
}

Mask dense(const Tensor& visible) {
  const Operand flags = per_pair({"visible", visible});
  const auto block = [&](int axis) { return flags.tensor.shape[axis] == 1 ? kMaxLength : 1; };
  const auto check = [=](const Lengths& lengths) {
    if (flags.tensor.shape[2] != 1) check_axis(flags, 2, lengths.queries, "queries");
    if (flags.tensor.shape[3] != 1) check_axis(flags, 3, lengths.keys, "keys");
  };
  return named(of_blocks(flags, block(2), block(3)), text("dense(", visible, ")"), {flags}, check);
}

Mask bit_rows(const Tensor& bits) {
  const Operand bytes = per_pair(Argument{"bits", bits}.has_type(DType::kUInt8));
  require(bytes.tensor.shape[3] <= 1 || bytes.tensor.strides[3] == 1, "the last axis of bits must be contiguous");
  const auto check = [=](const Lengths& lengths) {
    check_axis(bytes, 2, lengths.queries, "queries");
    check_axis(bytes, 3, ceil_div(lengths.keys, 8), "bytes for the keys");
  };
  return named(of_kind(mask::BitRows{{}, View(bytes.tensor), static_cast<int>(bytes.heads)}),
               text("bit_rows(", bits, ")"), {bytes}, check);
}

Mask from_function(Predicate f, int64_t batch, int64_t heads) {
  require(static_cast<bool>(f), "f is empty, but must be a function of (b, h, i, j)");
  const auto entries = static_cast<int>(at_least(1, "batch", batch));
  return named(of_kind(mask::Function{std::move(f), entries, static_cast<int>(at_least(1, "heads", heads))}),
               "from_function(f)");
}

}  // namespace anymask::masks
