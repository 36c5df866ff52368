// The passes that follow the gather kernels.
#pragma once

#include "attention/gather_problem.h"
#include "core/executor.h"

namespace anymask::gather {

/// Merges the partial results of the `rows` rows of q.
void combine_splits(const Executor& executor, const AttentionParams& attn, const Results& results, int64_t rows);

/// Converts the sums from a column on into a gradient.
void write_sums(const Executor& executor, const GradientSums& sums, int first_column, const Tensor& gradient,
                float scale = 1);

/// Adds the sums of each entry's keys to `weights`, which has the shape of the lists. Of equal entries, the first gets
/// them.
void add_to_entries(const Executor& executor, const Params& call, const mask::Lists& lists, const ListSums& sums,
                    const View& weights);

/// In the rows of 64 that a kernel computes for each step, and the pairs among them that are visible.
struct StepCounts {
  unsigned long long steps, visible_pairs;
};

/// Adds to `counts`, for one set of heads.
void count_steps(const Executor& executor, const Params& call, bool skips_per_warpgroup, StepCounts* counts);

}  // namespace anymask::gather
