// Which kernel a call would get, and how much of its work would be wasted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "anymask/attention.h"

namespace anymask {

struct Explanation {
  Backend backend;
  /// The kernels' names, as in "sm90_forward_d128_bfloat16". Both are empty if there are no pairs, and the second is
  /// for FP8, which has no gradients.
  std::string variant, backward_variant;
  /// The 64 x 64 tiles that the forward kernel computes, and all that there are, over all batch entries and heads.
  int64_t tiles_visited, tiles;
  /// Of the pairs that it computes, the share that is visible.
  double visible_share;
  size_t plan_bytes;
  /// The inputs that go through a copy, among "q", "k" and "v".
  std::vector<std::string> copied;
  /// What would be faster, a sentence each.
  std::vector<std::string> advice;
};

/// Checks the arguments as `attention` does, and plans the mask, but reads none of q, k and v. It waits for the GPU.
Explanation explain(const AttentionInputs& inputs, const AttentionOptions& options = {}, const Context& context = {});

/// A few lines, for people to read.
std::string to_string(const Explanation& explanation);

}  // namespace anymask
