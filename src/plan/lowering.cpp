#include "plan/lowering.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/check.h"

namespace anymask::planning {
namespace {

/// An expression with its negations pushed down to the leaves.
struct Expression {
  std::optional<LoweredTerm> leaf;
  bool is_and = true;
  /// The deepest first, which keeps the stack shallow.
  std::vector<Expression> operands = {};
  int depth = 1;
};

/// Where the walk down the tree has got to.
struct Place {
  int space;
  mask::Lengths lengths;
  bool negated = false;
  /// Only & lies between here and the root.
  bool is_conjunct = true;
  /// Some call above has tensors.
  bool under_tensors = false;
  /// The tree among this index space's tokens, if there is one.
  const mask::Tree* tree = nullptr;
};

/// The tree in a mask, not counting any that is read in another sequence.
const mask::Tree* find_tree(const Mask& mask, const mask::Tree* found = nullptr) {
  if (const auto* negation = mask::root_as<mask::Not>(mask)) return find_tree(negation->operand, found);
  if (const auto* call = mask::root_as<mask::Call>(mask)) return find_tree(call->operand, found);
  if (const auto* join = mask::root_as<mask::Join>(mask)) {
    for (const Mask& operand : join->operands) found = find_tree(operand, found);
  }
  const mask::Tree* own = std::get_if<mask::Tree>(mask::root_as<mask::Kind>(mask));
  if (own == nullptr) return found;
  require(found == nullptr || *found == *own, "the mask has two different trees, but the keys can end in only one");
  return own;
}

bool measures_depth(const mask::Kind& kind) {
  const auto* window = std::get_if<mask::Window>(&kind);
  return window != nullptr ? !window->ignores_depth() : std::holds_alternative<mask::Chunks>(kind);
}

class Lowering {
 public:
  Lowering(LoweredMask& lowered, const Shape& shape) : lowered_(lowered), shape_(shape) {}

  /// Nothing is returned for what the band has taken.
  std::optional<Expression> lower(const Mask& mask, Place place) {
    if (mask.node() == nullptr) return lower(mask::Kind(mask::Window{}), place);
    return std::visit([&](const auto& value) { return lower(value, place); }, mask.node()->value);
  }

  void add_operand(const mask::Operand& operand) {
    add_axes(operand.name, operand.batch, operand.heads);
    lowered_.operands.push_back(operand);
  }

 private:
  std::optional<Expression> lower(const mask::Kind& kind, Place place) {
    if (place.tree != nullptr && measures_depth(kind)) enter(mask::ByDepth{*place.tree}, place);
    if (place.is_conjunct && !place.negated && absorb(kind, place)) return {};
    if (const auto* function = std::get_if<mask::Function>(&kind)) add_axes("f", function->batch, function->heads);
    return Expression{LoweredTerm{kind, place.space, place.lengths, {place.negated}}};
  }

  std::optional<Expression> lower(const mask::Call& node, Place place) {
    for (const mask::Operand& operand : node.tensors) add_operand(operand);
    place.under_tensors |= !node.tensors.empty();
    if (node.check) node.check(place.lengths);
    return lower(node.operand, place);
  }

  std::optional<Expression> lower(const mask::Not& node, Place place) {
    place.negated = !place.negated;
    return lower(node.operand, place);
  }

  std::optional<Expression> lower(const mask::Mapped& node, Place place) {
    enter(node.how, place);
    place.tree = find_tree(node.operand);
    if (const auto* selection = std::get_if<mask::Selection>(&node.how)) {
      place.lengths = {selection->length, selection->length};
    } else {
      place.lengths.exact = false;
    }
    return lower(node.operand, place);
  }

  std::optional<Expression> lower(const mask::Join& node, Place place) {
    Expression result{{}, node.is_and != place.negated};
    place.is_conjunct &= result.is_and || node.operands.size() == 1;
    std::vector<Expression>& operands = result.operands;
    for (const Mask& operand : node.operands) {
      if (auto own = lower(operand, place)) operands.push_back(std::move(*own));
    }
    if (operands.empty()) return {};
    if (operands.size() == 1) return std::move(operands[0]);
    std::stable_sort(operands.begin(), operands.end(), [](const auto& a, const auto& b) { return a.depth > b.depth; });
    result.depth = std::max(operands[0].depth, operands[1].depth + 1);
    return result;
  }

  void enter(const mask::IndexMap& how, Place& place) {
    lowered_.spaces.push_back({place.space, how});
    place.space = static_cast<int>(lowered_.spaces.size()) - 1;
    place.is_conjunct = false;
  }

  /// Narrows the band by this kind, if the band can say it.
  bool absorb(const mask::Kind& kind, const Place& place) {
    if (const auto* window = std::get_if<mask::Window>(&kind)) {
      mask::Window& own = lowered_.bands.window;
      if (has_window_ && own.top_left != window->top_left) return false;
      own = {{}, std::min(own.left, window->left), std::min(own.right, window->right), window->top_left};
      return has_window_ = true;
    }
    const auto* limits = std::get_if<mask::Limits>(&kind);
    if (limits == nullptr || has_limits_) return false;
    lowered_.bands.limits = *limits;
    lowered_.has_lengths |= place.under_tensors;
    return has_limits_ = true;
  }

  void add_axes(std::string_view name, int64_t batch, int64_t heads) {
    require(batch == 1 || batch == shape_.batch, "the mask's ", name, " has batch size ", batch,
            ", but must have 1 or ", shape_.batch);
    require(heads == 1 || heads == shape_.heads || heads == shape_.kv_heads, "the mask's ", name, " has ", heads,
            " heads, but must have 1, the keys' ", shape_.kv_heads, " or the queries' ", shape_.heads);
    if (batch != 1) lowered_.batch = shape_.batch;
    lowered_.heads = std::max(lowered_.heads, static_cast<int>(heads));
    if (heads == 0) lowered_.batch = 0;
  }

  LoweredMask& lowered_;
  const Shape& shape_;
  bool has_window_ = false, has_limits_ = false;
};

void write_postfix(Expression& expression, std::vector<LoweredTerm>& list) {
  if (expression.leaf) list.push_back(std::move(*expression.leaf));
  for (size_t n = 0; n < expression.operands.size(); ++n) {
    write_postfix(expression.operands[n], list);
    if (n == 0) continue;
    Instruction& last = list.back().instruction;
    last.ands |= (expression.is_and ? 1 : 0) << last.joins++;
  }
}

}  // namespace

LoweredMask lower_mask(const Mask& mask, const Shape& shape, const OptionalTensor& kv_lengths) {
  LoweredMask lowered{{shape.q_len, shape.kv_len}};
  Lowering lowering(lowered, shape);
  if (kv_lengths) {
    const Argument argument{"kv_lengths", *kv_lengths};
    const Tensor lengths = argument.is_index().broadcast_to({shape.batch}, "[batch]");
    argument.has_values_in(0, shape.kv_len);
    lowering.add_operand({"kv_lengths", lengths, lengths.shape[0]});
    lowered.bands.kv_lengths = View(lengths);
    lowered.has_lengths = true;
  }
  if (mask.node() == nullptr) return lowered;
  const Place root{.space = IndexSpace::kOutermost, .lengths = {shape.q_len, shape.kv_len}, .tree = find_tree(mask)};
  if (auto expression = lowering.lower(mask, root)) {
    require(expression->depth <= kProgramDepth, "the mask nests & and | in a balanced tree of more than ",
            kProgramDepth - 1, " levels; write a part of it as a chain, or as a dense mask");
    write_postfix(*expression, lowered.terms);
  }
  return lowered;
}

void check_device(const LoweredMask& lowered, Device device) {
  for (const mask::Operand& operand : lowered.operands) {
    Argument{"the mask's " + operand.name, operand.tensor}.is_on(device);
  }
}

}  // namespace anymask::planning
