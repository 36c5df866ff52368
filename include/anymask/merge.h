#pragma once

#include <span>

#include "anymask/attention.h"
#include "anymask/context.h"

namespace anymask {

/// Joins results over disjoint sets of keys. Every part has an `lse`, and any of the floating types.
void merge(std::span<const AttentionOutputs> parts, const AttentionOutputs& merged, const Context& context = {});

/// Writes the gradients of one part, given those of the merged result, whose `lse` is optional.
void merge_backward(const AttentionOutputs& part, const AttentionOutputs& merged, const AttentionOutputs& d_merged,
                    const AttentionOutputs& d_part, const Context& context = {});

}  // namespace anymask
