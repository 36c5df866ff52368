// Combining and printing masks.
#include "core/check.h"
#include "mask/node.h"

namespace anymask {
namespace {

using mask::Join;
using mask::root_as;

std::string as_operand(const Mask& mask) { return root_as<Join>(mask) != nullptr ? text("(", mask, ")") : text(mask); }

}  // namespace

Mask operator&(const Mask& a, const Mask& b) {
  if (a.node() == nullptr || b.node() == nullptr) return a.node() == nullptr ? b : a;
  return mask::make_mask(Join{true, {a, b}});
}
Mask operator|(const Mask& a, const Mask& b) { return mask::make_mask(Join{false, {a, b}}); }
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
  std::string result;
  std::vector<std::variant<const Mask*, std::string_view>> later{&mask};  // the next is last
  while (!later.empty()) {
    const auto next = later.back();
    later.pop_back();
    if (const auto* symbol = std::get_if<std::string_view>(&next)) {
      result += *symbol;
      continue;
    }
    const Mask& own = *std::get<const Mask*>(next);
    const Join* joined = root_as<Join>(own);
    if (joined == nullptr && root_as<mask::Not>(own) == nullptr) {
      const auto* call = root_as<mask::Call>(own);
      result += call != nullptr ? call->text : "window(None, None)";
      continue;
    }
    const std::span<const Mask> operands = own.node()->operands();
    for (size_t n = operands.size(); n-- > 0;) {
      const Join* inner = root_as<Join>(operands[n]);
      const bool in_brackets = inner != nullptr && (joined == nullptr || joined->is_and != inner->is_and);
      const char* before = joined == nullptr ? "~" : n == 0 ? "" : joined->is_and ? " & " : " | ";
      later.insert(later.end(), {in_brackets ? ")" : "", &operands[n], in_brackets ? "(" : "", before});
    }
  }
  return result;
}

}  // namespace anymask
