// Combining and printing masks.
#include <algorithm>
#include <utility>

#include "core/check.h"
#include "mask/node.h"

namespace anymask {
namespace mask {
namespace {

/// The join that an operator made of this mask, if it is one.
const Join* bare_join(const Mask& mask) {
  const Node* node = mask.node();
  return node != nullptr && node->call.empty() ? std::get_if<Join>(&node->value) : nullptr;
}

/// Chains such as a | b | c stay one level deep.
Mask join_flat(bool is_and, const Mask& a, const Mask& b) {
  std::vector<Mask> operands;
  for (const Mask& side : {a, b}) {
    const Join* inner = bare_join(side);
    if (inner != nullptr && inner->is_and == is_and) {
      operands.insert(operands.end(), inner->operands.begin(), inner->operands.end());
    } else if (side.node() != nullptr || !is_and) {
      operands.push_back(side);
    }
  }
  return operands.size() == 1 ? operands[0] : join(is_and, std::move(operands));
}

std::string bracketed(const Mask& mask) {
  const bool is_call = mask.node() == nullptr || !mask.node()->call.empty();
  return is_call ? to_string(mask) : text("(", mask, ")");
}

std::string as_operand(const Mask& mask) { return bare_join(mask) != nullptr ? bracketed(mask) : to_string(mask); }

}  // namespace

Mask make_mask(Node node) { return Mask(std::make_shared<const Node>(std::move(node))); }

Mask join(bool is_and, std::vector<Mask> operands) {
  if (operands.empty()) return is_and ? Mask() : ~Mask();
  return make_mask({Join{is_and, std::move(operands)}});
}

Mask named(const Mask& mask, std::string call, std::vector<Operand> operands,
           std::function<void(const Lengths&)> check) {
  return make_mask({Join{true, {mask}}, std::move(call), std::move(operands), std::move(check)});
}

bool any_node(const Mask& mask, const std::function<bool(const Node&)>& test) {
  if (mask.node() == nullptr) return false;
  const auto below = [&](const Mask& operand) { return any_node(operand, test); };
  const Overloaded children{
      [](const Kind&) { return false; },
      [&](const Not& node) { return below(node.operand); },
      [&](const Mapped& node) { return below(node.operand); },
      [&](const Join& node) { return std::any_of(node.operands.begin(), node.operands.end(), below); },
  };
  return test(*mask.node()) || std::visit(children, mask.node()->value);
}

}  // namespace mask

Mask operator&(const Mask& a, const Mask& b) { return mask::join_flat(true, a, b); }
Mask operator|(const Mask& a, const Mask& b) { return mask::join_flat(false, a, b); }
Mask operator~(const Mask& a) { return mask::make_mask({mask::Not{a}}); }

Mask Mask::select(const Tensor& kept, int64_t length, const OptionalTensor& kv_kept) const {
  require(0 <= length && length <= kMaxLength, "length is ", length, ", but must be from 0 to ", kMaxLength);
  const std::string kv_name = kv_kept ? "kv_kept" : "kept";
  const Tensor rows = Argument{"kept", kept}.is_index().padded_to(2, "[batch, queries]");
  const Tensor columns = Argument{kv_name, kv_kept.value_or(kept)}.is_index().padded_to(2, "[batch, keys]");
  const auto check = [=](const mask::Lengths& lengths) {
    require(rows.shape[1] == lengths.queries, "the mask's kept has ", rows.shape[1], " tokens for ", lengths.queries,
            " queries");
    require(columns.shape[1] == lengths.keys, "the mask's ", kv_name, " has ", columns.shape[1], " tokens for ",
            lengths.keys, " keys; kv_kept must name the token of each key");
    Argument{"the mask's kept", rows}.has_values_in(0, length - 1);
    Argument{"the mask's kv_kept", columns}.has_values_in(0, length - 1);
  };
  // Every kind hides a token whose index is out of range. An open window hides it again after a negation.
  const auto negates = [](const mask::Node& node) { return std::holds_alternative<mask::Not>(node.value); };
  const Mask inner = mask::any_node(*this, negates) ? *this & mask::make_mask({mask::Window{}}) : *this;
  return mask::named(
      mask::make_mask({mask::Mapped{mask::Selection{View(rows), View(columns), static_cast<int>(length)}, inner}}),
      text(mask::bracketed(*this), ".select(", kept, ", ", length, kv_kept ? text(", ", *kv_kept) : "", ")"),
      {{"kept", rows, rows.shape[0]}, {kv_name, columns, columns.shape[0]}}, check);
}

std::string to_string(const Mask& mask) {
  const mask::Node* node = mask.node();
  if (node == nullptr) return "window(None, None)";
  if (const auto* negation = std::get_if<mask::Not>(&node->value))
    return text("~", mask::as_operand(negation->operand));
  const mask::Join* join = mask::bare_join(mask);
  if (join == nullptr) return node->call;
  std::string result;
  for (const Mask& operand : join->operands) {
    if (!result.empty()) result += join->is_and ? " & " : " | ";
    result += mask::as_operand(operand);
  }
  return result;
}

}  // namespace anymask
