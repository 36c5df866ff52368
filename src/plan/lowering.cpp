#include "plan/lowering.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/check.h"

namespace anymask::planning {
namespace {

/// A term, or a join. Negations have been pushed down to the terms, and a chain of one operator is one join.
struct Expression {
  static constexpr int kJoin = -1;
  int term;
  bool is_and = true;
  /// They come later in the list of expressions.
  std::vector<int> operands = {};
  /// The stack that it needs.
  int depth = 1;
};

/// Where the walk down the tree has got to.
struct Place {
  int space;
  mask::Lengths lengths;
  /// The join that takes what is found here.
  int join = 0;
  bool negated = false;
  /// Only & lies between here and the root.
  bool is_conjunct = true;
  /// Some call above has tensors.
  bool under_tensors = false;
  /// The tree among this index space's tokens, if there is one.
  const mask::Tree* tree = nullptr;
};

/// The tree in a mask, not counting any that is read in another sequence.
const mask::Tree* find_tree(const Mask& mask) {
  const mask::Tree* found = nullptr;
  mask::walk(mask, [&](const Mask& part) {
    if (const auto* own = std::get_if<mask::Tree>(mask::root_as<mask::Kind>(part))) {
      require(found == nullptr || *found == *own, "the mask has two different trees, but the keys can end in only one");
      found = own;
    }
    return mask::root_as<mask::Mapped>(part) == nullptr;
  });
  return found;
}

bool measures_depth(const mask::Kind& kind) {
  const auto* window = std::get_if<mask::Window>(&kind);
  return window != nullptr ? !window->ignores_depth() : std::holds_alternative<mask::Chunks>(kind);
}

class Lowering {
 public:
  Lowering(LoweredMask& lowered, const Shape& shape) : lowered_(lowered), shape_(shape) {}

  void lower(const Mask& root) {
    later_.emplace_back(&root, Place{.space = IndexSpace::kOutermost, .lengths = outermost(), .tree = find_tree(root)});
    while (!later_.empty()) {
      auto [mask, place] = later_.back();
      later_.pop_back();
      if (mask->node() == nullptr) {
        visit(mask::Kind(mask::Window{}), place);
        continue;
      }
      std::visit([this, &own = place](const auto& value) { visit(value, own); }, mask->node()->value);
      const std::span<const Mask> operands = mask->node()->operands();
      for (size_t n = operands.size(); n-- > 0;) later_.emplace_back(&operands[n], place);
    }
    if (!terms_.empty()) order_operands(), write_postfix();
  }

  void add_operand(const mask::Operand& operand) {
    add_axes(operand.name, operand.batch, operand.heads);
    lowered_.operands.push_back(operand);
  }

 private:
  mask::Lengths outermost() const { return {shape_.q_len, shape_.kv_len}; }

  // Each of these takes in a node, and moves `place` on to its operands.

  void visit(const mask::Kind& kind, Place& place) {
    if (place.tree != nullptr && measures_depth(kind)) enter(mask::ByDepth{*place.tree}, place);
    if (place.is_conjunct && !place.negated && absorb(kind, place)) return;
    if (const auto* function = std::get_if<mask::Function>(&kind)) add_axes("f", function->batch, function->heads);
    add({static_cast<int>(terms_.size())}, place);
    terms_.push_back({kind, place.space, place.lengths, {place.negated}});
  }

  void visit(const mask::Call& node, Place& place) {
    for (const mask::Operand& operand : node.tensors) add_operand(operand);
    place.under_tensors |= !node.tensors.empty();
    if (node.reads_outermost) place.space = IndexSpace::kOutermost, place.lengths = outermost();
    if (node.check) node.check(place.lengths);
  }

  static void visit(const mask::Not& /*node*/, Place& place) { place.negated = !place.negated; }

  void visit(const mask::Mapped& node, Place& place) {
    enter(node.how, place);
    place.tree = find_tree(node.operand);
    if (const auto* selection = std::get_if<mask::Selection>(&node.how)) {
      place.lengths = {selection->length, selection->length};
    } else if (const auto* between = std::get_if<mask::BetweenGlobals>(&node.how)) {
      place.lengths = {between->count(place.lengths.queries), between->count(place.lengths.keys), place.lengths.exact};
    } else {
      place.lengths.exact = false;
    }
  }

  void visit(const mask::Join& node, Place& place) {
    const bool is_and = node.is_and != place.negated;
    if (node.operands.size() == 1 || is_and == expressions_[place.join].is_and) return;
    place.join = add({Expression::kJoin, is_and}, place);
    place.is_conjunct = false;
  }

  int add(Expression expression, const Place& place) {
    const auto index = static_cast<int>(expressions_.size());
    expressions_[place.join].operands.push_back(index);
    expressions_.push_back(std::move(expression));
    return index;
  }

  /// The deepest go first, which keeps the stack shallow.
  void order_operands() {
    const auto depth_of = [&](int index) { return expressions_[index].depth; };
    for (auto own = expressions_.rbegin(); own != expressions_.rend(); ++own) {
      std::vector<int>& operands = own->operands;
      if (operands.size() > 1) std::ranges::stable_sort(operands, std::greater(), depth_of);
      if (!operands.empty()) own->depth = depth_of(operands[0]);
      if (operands.size() > 1) own->depth = std::max(own->depth, depth_of(operands[1]) + 1);
    }
    require(depth_of(0) <= kProgramDepth, "the mask nests & and | in a balanced tree of more than ", kProgramDepth - 1,
            " levels; write a part of it as a chain, or as a dense mask");
  }

  void write_postfix() {
    std::vector<std::pair<int, size_t>> path{{0, 0}};  // an expression, and how many of its operands are written
    while (!path.empty()) {
      const Expression& own = expressions_[path.back().first];
      const size_t written = path.back().second++;
      if (own.term != Expression::kJoin) lowered_.terms.push_back(std::move(terms_[own.term]));
      if (written > 1) {
        Instruction& last = lowered_.terms.back().instruction;
        last.ands |= (own.is_and ? 1 : 0) << last.joins++;
      }
      written < own.operands.size() ? path.push_back({own.operands[written], 0}) : path.pop_back();
    }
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
  std::vector<std::pair<const Mask*, Place>> later_;
  /// The first joins all that the band has not taken.
  std::vector<Expression> expressions_{{Expression::kJoin}};
  std::vector<LoweredTerm> terms_;
};

}  // namespace

LoweredMask lower_mask(const Mask& mask, const Shape& shape, const EntryLengths& given) {
  const auto& [kv_lengths, q_offsets] = given;
  LoweredMask lowered{{shape.q_len, shape.kv_len}};
  lowered.has_kv_lengths = kv_lengths.has_value(), lowered.has_q_offsets = q_offsets.has_value();
  Lowering lowering(lowered, shape);
  if (kv_lengths) {
    const Argument argument{"kv_lengths", *kv_lengths};
    const Tensor lengths = argument.is_index().broadcast_to({shape.batch}, "[batch]");
    argument.has_values_in(0, shape.kv_len);
    lowering.add_operand({"kv_lengths", lengths, lengths.shape[0]});
    lowered.bands.kv_lengths = View(lengths);
    lowered.has_lengths = true;
  }
  if (q_offsets) {
    Argument{"q_offsets", *q_offsets}.is_index().has_shape({shape.batch + 1}).holds_offsets(shape.q_len);
    lowering.add_operand({"q_offsets", *q_offsets, shape.batch});
    lowered.bands.q_offsets = View(q_offsets);
  }
  if (mask.node() != nullptr) lowering.lower(mask);
  return lowered;
}

void check_device(const LoweredMask& lowered, Device device) {
  for (const mask::Operand& operand : lowered.operands) {
    Argument{"the mask's " + operand.name, operand.tensor}.is_on(device);
  }
}

}  // namespace anymask::planning
