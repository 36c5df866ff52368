// The planner's first step, on the host: an expression tree becomes a band and a list of terms.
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

/// A sequence that terms are read in, reached from its parent's.
struct Frame {
  static constexpr int kOutermost = -1;
  int parent;
  mask::Reindexing how;
};

struct Ingredient {
  mask::Kind kind;
  int frame;
  mask::Lengths lengths;
  Term term;
};

struct Recipe {
  /// These refer to the user's tensors.
  Bands bands;
  /// Whether any of those tensors is there.
  bool has_lengths = false;
  int batch = 1, heads = 1;
  std::vector<Frame> frames = {};
  /// In postfix order.
  std::vector<Ingredient> ingredients = {};
  std::vector<mask::Operand> operands = {};
};

/// Checks the mask against the shape. The result's form depends on the tensors' shapes and types only.
Recipe make_recipe(const Mask& mask, const Shape& shape, const OptionalTensor& kv_lengths);

void check_device(const Recipe& recipe, Device device);

}  // namespace anymask::planning
