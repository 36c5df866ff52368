// Lowering, the planner's first step, on the host: an expression tree becomes a band and a mask program.
#pragma once

#include <vector>

#include "anymask/mask.h"
#include "mask/node.h"
#include "plan/band.h"
#include "plan/mask_program.h"

namespace anymask::planning {

struct Shape {
  int batch, heads, kv_heads, q_len, kv_len;
};

/// The tensors that give each batch entry lengths of its own. With `q_offsets`, the entries share the rows of q.
struct EntryLengths {
  OptionalTensor kv_lengths = {}, q_offsets = {};
};

/// A sequence that terms are read in, reached from its parent's.
struct IndexSpace {
  static constexpr int kOutermost = -1;
  int parent;
  mask::IndexMap how;
};

struct LoweredTerm {
  mask::Kind kind;
  int space;
  mask::Lengths lengths;
  Instruction instruction;
};

template <class Kind>
inline constexpr bool kMayBeBand = std::is_same_v<Kind, mask::Window> || std::is_same_v<Kind, mask::Limits>;

/// Whether a term is a band by itself, and so needs no tags.
inline bool is_band(const LoweredTerm& term) {
  return term.space == IndexSpace::kOutermost &&
         std::visit([]<class Kind>(const Kind&) { return kMayBeBand<Kind>; }, term.kind);
}

struct LoweredLists;

struct LoweredMask {
  /// These refer to the user's tensors.
  Bands bands;
  /// Whether any of those tensors is there.
  bool has_lengths = false;
  /// Which of EntryLengths were given. Their tensors may have no data.
  bool has_kv_lengths = false, has_q_offsets = false;
  int batch = 1, heads = 1;
  std::vector<IndexSpace> spaces = {};
  /// In postfix order.
  std::vector<LoweredTerm> terms = {};
  std::vector<mask::Operand> operands = {};
  /// If the mask follows lists (plan/lists.h), it is all there. Only `batch`, `heads` and `operands` then count here.
  std::shared_ptr<const LoweredLists> lists = {};
};

/// Checks the mask against the shape. The result's form depends on the tensors' shapes and types only.
LoweredMask lower_mask(const Mask& mask, const Shape& shape, const EntryLengths& given);

void check_device(const LoweredMask& lowered, Device device);

}  // namespace anymask::planning
