// Combining and printing masks.
#include "core/check.h"
#include "mask/node.h"

namespace anymask {
namespace {

using mask::Join;
using mask::root_as;

/// Chains such as a | b | c stay one level deep.
Mask join(bool is_and, const Mask& a, const Mask& b) {
  std::vector<Mask> operands;
  for (const Mask& side : {a, b}) {
    if (const Join* inner = root_as<Join>(side); inner != nullptr && inner->is_and == is_and) {
      operands.insert(operands.end(), inner->operands.begin(), inner->operands.end());
    } else if (side.node() != nullptr || !is_and) {
      operands.push_back(side);
    }
  }
  if (operands.empty()) return {};
  return operands.size() == 1 ? operands[0] : mask::make_mask(Join{is_and, std::move(operands)});
}

std::string as_operand(const Mask& mask) { return root_as<Join>(mask) != nullptr ? text("(", mask, ")") : text(mask); }

}  // namespace

Mask operator&(const Mask& a, const Mask& b) { return join(true, a, b); }
Mask operator|(const Mask& a, const Mask& b) { return join(false, a, b); }
Mask operator~(const Mask& a) { return mask::make_mask(mask::Not{a}); }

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
  const Mask inner = mask::any_of<mask::Not>(*this) ? *this & mask::make_mask(mask::Window{}) : *this;
  const mask::Selection selection{View(rows), View(columns), static_cast<int>(length)};
  const std::string self = root_as<mask::Not>(*this) != nullptr ? text("(", *this, ")") : as_operand(*this);
  return mask::make_mask(
      mask::Call{mask::make_mask(mask::Mapped{selection, inner}),
                 text(self, ".select(", kept, ", ", length, kv_kept ? text(", ", *kv_kept) : "", ")"),
                 {{"kept", rows, rows.shape[0]}, {kv_name, columns, columns.shape[0]}},
                 check});
}

std::string to_string(const Mask& mask) {
  if (const auto* call = root_as<mask::Call>(mask)) return call->text;
  if (const auto* negation = root_as<mask::Not>(mask)) return text("~", as_operand(negation->operand));
  const Join* joined = root_as<Join>(mask);
  if (joined == nullptr) return "window(None, None)";
  std::string result;
  for (const Mask& operand : joined->operands) {
    result += text(result.empty() ? "" : joined->is_and ? " & " : " | ", as_operand(operand));
  }
  return result;
}

}  // namespace anymask
