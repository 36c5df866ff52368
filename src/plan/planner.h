// The planner runs where the tensors are, in these steps:
//
//   start                saves the lengths and clears the counters;
//   tag_tokens           asks each kind about each token, and summarises the answers by 64;
//   classify_supertiles  finds the parts of a long sequence that are wholly empty or full, which the next step skips;
//   classify_tiles       judges each mask tile from the summaries, and looks at single pairs only where in doubt;
//   order_work           measures each Q tile and KV tile, and sorts them.
#pragma once

#include "core/executor.h"
#include "plan/layout.h"
#include "plan/lowering.h"

namespace anymask::planning {

struct SharedRuns;

/// Fills `layout.bytes` of storage.
void build(Executor& executor, const LoweredMask& lowered, const Layout& layout, void* storage);

/// A plan for one call. A band is not planned at all, and reads its lengths from the user's tensors.
PlanView plan_for_call(Executor& executor, const LoweredMask& lowered, TokenOrder order = TokenOrder::kGiven);

/// Computes the mask tiles that found the bit pool full, as far as they fit so many bytes of scratch memory. A kernel
/// would compute them anew for each head, and wait for their tags. The results are the same either way.
void extend_pool(Executor& executor, PlanView& plan, int64_t bytes);

/// Writes a plan's bits into a boolean [B, H, Lq, Lk].
void expand(const Executor& executor, const PlanView& plan, const Tensor& visible);

void tag_tokens(Executor& executor, const LoweredMask& lowered, const Layout& layout, const Layout::Parts& parts);
void classify_supertiles(Executor& executor, const PlanView& plan);
/// It sets `overflowed` if the bit pool is too small.
void classify_tiles(const Executor& executor, const PlanView& plan, const SharedRuns& shared_runs, int* overflowed);
void order_work(const Executor& executor, const PlanView& plan);

}  // namespace anymask::planning
