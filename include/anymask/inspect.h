// Looking at a plan.
#pragma once

#include <cstddef>
#include <cstdint>

#include "anymask/context.h"
#include "anymask/plan.h"
#include "anymask/tensor.h"

namespace anymask {

/// Counts of 64 x 64 tiles, over the mask's own batch entries and heads.
struct PlanStats {
  int64_t empty, mixed, full;
  /// Mixed tiles whose bits are not stored, so that kernels work them out.
  int64_t unstored;
  int64_t visible_pairs;
  size_t bytes;

  /// Of the pairs in the tiles that are computed, the share that is visible.
  double visible_share() const {
    return mixed + full == 0 ? 1 : static_cast<double>(visible_pairs) / (64.0 * 64 * static_cast<double>(mixed + full));
  }
};

/// It waits for the GPU.
PlanStats stats(const Plan& plan, const Context& context = {});

/// Divides one batch entry and head of the mask into a grid, and writes the visible share of each part to `image`,
/// float32 [rows, columns], which may be no finer than the mask.
void density(const Plan& plan, int batch, int head, const Tensor& image, const Context& context = {});

/// Divides the mask into squares of `block` tokens, a multiple of 64, and writes how many tiles the plan visits in
/// each, over the mask's own heads, to `counts`: int32 [plan.batch(), rows, columns].
void count_tiles(const Plan& plan, int64_t block, const Tensor& counts, const Context& context = {});

}  // namespace anymask
