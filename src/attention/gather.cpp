#include "attention/gather.h"

#include "attention/gather_parts.h"

namespace anymask::gather {
namespace {

/// The rows of packed requests are known only on average, so a call that is batch invariant must not go by them.
const Kernel& choose_forward(const Target& target, const Call& call, bool batch_invariant) {
  const int64_t rows = int64_t{call.queries.size()} * call.attn.group();
  const int64_t requests = call.requests.q_offsets ? call.requests.batch : 1;
  return choose_kernel<ForwardProblem>(target, call, rows <= requests * kMaskTile && !batch_invariant ? kFewRows : 0U);
}

void attend_section(Executor& executor, const Target& target, const Call& call, const Tensor& out, const View& lse,
                    bool batch_invariant) {
  const Kernel& kernel = choose_forward(target, call, batch_invariant);
  Parts parts(executor, call, kernel);
  Results results{View(out), lse, static_cast<int>(out.shape[3]),
                  batch_invariant ? 1 : parts.splits_for(target, kernel), call.queries};
  const int64_t rows = out.shape[0] * out.shape[1] * call.queries.size();
  if (results.splits > 1) {
    results.values = executor.scratch<float>(rows * results.splits * (results.dim + 2));
    results.sums = reinterpret_cast<SoftmaxState*>(results.values + rows * results.splits * results.dim);
  }
  parts.for_each([&](const Inputs& inputs) { run(executor, target, kernel, ForwardProblem{inputs, out, results}); });
  if (results.splits > 1) combine_splits(executor, call.attn, results, rows);
}

}  // namespace

void attend(Executor& executor, const Target& target, const Call& call, const Tensor& out, const View& lse,
            bool batch_invariant) {
  for (const Call& section : sections_of(call)) attend_section(executor, target, section, out, lse, batch_invariant);
}

void weigh_entries(Executor& executor, const Target& target, const Call& call, RowStatistics* statistics,
                   const View& weights) {
  const mask::Lists& lists = std::get<planning::PlannedLists>(call.mask).lists;
  const Kernel& kernel = choose_kernel<WeightsProblem>(target, call);
  Parts parts(executor, call, kernel, Rows::kPackedHeads, true);
  const int64_t floats = int64_t{parts.unions().count} * parts.bounds().lists * ListSums::width(parts.unions());
  const ListSums sums{executor.scratch<float>(floats), parts.bounds().lists, lists.q_size};
  parts.for_each([&](const Inputs& inputs) {
    executor.zero(sums.data, floats * sizeof(float));
    renormalise(executor, target, call, inputs, statistics);
    run(executor, target, kernel, WeightsProblem{inputs, statistics, sums});
    add_to_entries(executor, inputs.call, lists, sums, weights);
  });
}

void weigh_keys(Executor& executor, const Target& target, const Call& call, RowStatistics* statistics,
                const View& totals) {
  const Kernel& kernel = choose_kernel<WeightsProblem>(target, call, 0, kPlainGather);
  for (const Call& section : sections_of(call)) {
    Parts(executor, section, kernel, Rows::kOneHead).for_each([&](const Inputs& inputs) {
      renormalise(executor, target, section, inputs, statistics);
      run(executor, target, kernel, WeightsProblem{inputs, statistics, {nullptr, 1, 1}, totals});
    });
  }
}

void find_max_scores(Executor& executor, const Target& target, const Call& call, const View& max_score) {
  const Kernel& kernel = choose_kernel<RenormaliseProblem>(target, call);
  for (const Call& section : sections_of(call)) {
    Parts(executor, section, kernel).for_each([&](const Inputs& inputs) {
      run(executor, target, kernel, RenormaliseProblem{inputs, nullptr, nullptr, max_score});
    });
  }
}

Forecast forecast(Executor& executor, const Target& target, const Call& call) {
  StepCounts counts{}, *on_device = executor.zeroed_scratch<StepCounts>(1);
  int head_sets = 1;
  for (const Call& section : sections_of(call)) {
    const Kernel& kernel = choose_forward(target, section, false);
    Parts parts(executor, section, kernel);
    head_sets = parts.head_sets();
    parts.for_each([&](const Inputs& inputs) {
      count_steps(executor, inputs.call, kernel.skips_together < kernel.q_mask_tiles, on_device);
    });
  }
  executor.download(&counts, on_device, sizeof(counts));
  counts.steps *= head_sets, counts.visible_pairs *= head_sets;
  const Kernel* by_patches = choose_by_patches(target, call);
  return {choose_forward(target, call, false),
          by_patches != nullptr ? *by_patches : choose_backward(target, call, aliases(call.v, call.k), false), counts};
}

}  // namespace anymask::gather
