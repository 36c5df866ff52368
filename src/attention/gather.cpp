#include "attention/gather.h"

#include "attention/invert_lists.h"

namespace anymask::gather {
namespace {

/// A part of a call takes about so much memory; but it has enough unions to fill a GPU.
constexpr int64_t kPartBytes = int64_t{1} << 29, kFewestUnions = 256;

/// The type of the GEMMs.
DType compute_type(const Tensor& q) { return q.dtype == DType::kFloat8E4M3 ? DType::kBFloat16 : q.dtype; }

UnionBounds bounds_of_token(const Call& call) { return {call.mask, 1, call.attn.shape.kv_len}; }

template <class Problem>
const Kernel& choose_kernel(const Target& target, const Call& call, uint32_t traits = 0) {
  const int64_t longest_sum = call.q.dtype == DType::kFloat16 ? 1 << 15 : 1 << 17;
  if (size_of(call.k.dtype) == 2 && bounds_of_token(call).visible_keys <= longest_sum) traits |= kPlainGather;
  if (aliases(call.v, call.k)) traits |= kVAliasesK;
  const auto dim = static_cast<int>(call.k.shape[3]), value_dim = static_cast<int>(call.v.shape[3]);
  return choose_variant<Problem>(target, {compute_type(call.q), dim, value_dim, call.attn.score_mod(), traits});
}

const Kernel& choose_backward(const Target& target, const Call& call, bool one_sum, bool deterministic) {
  const bool is_invertible = bounds_of_token(call).lists_tiles && !deterministic;
  return choose_kernel<BackwardProblem>(target, call,
                                        (one_sum ? kAddsDvToDk : 0U) | (is_invertible ? kInvertible : 0U));
}

bool inverts_lists(const Kernel& kernel) { return (kernel.takes.traits & kInvertible) != 0; }

class Parts {
 public:
  /// With `sums`, each union also needs a row of ListSums for each of its lists.
  Parts(Executor& executor, const Call& call, const Kernel& kernel, bool sums = false)
      : executor_(executor),
        call_(call),
        heads_(call.attn.shape.heads / max(call.attn.shape.kv_heads, call.mask_heads)),
        grouping_{call.requests, call.mask_heads,
                  clamp(kernel.q_mask_tiles * kMaskTile / heads_, 1, call.attn.shape.q_len)},
        bounds_(call.mask, grouping_.tokens, call.attn.shape.kv_len) {
    require(grouping_.count() < INT32_MAX / 2, "the problem has ", grouping_.count(),
            " tiles, which is too many for one call");
    const int64_t of_sums =
        int64_t{bounds_.lists} * bounds_.steps * (bounds_.lists_tiles ? 1 : kMaskTile) * int{sizeof(float)};
    const int64_t of_inverse = int64_t{grouping_.tokens} * bounds_of_token(call).steps * int{sizeof(ListingToken)};
    const int64_t more = sums ? of_sums : inverts_lists(kernel) ? of_inverse : 0;
    const int64_t most =
        max(kPartBytes / (union_bytes(bounds_, grouping_.tokens) + more), kFewestUnions / (sums ? 8 : 1));
    const auto each = static_cast<int>(ceil_div(grouping_.count(), ceil_div(grouping_.count(), most)));
    unions_ = allocate_unions(executor, bounds_, grouping_.tokens, each);
    if (inverts_lists(kernel)) inverter_.emplace(executor, grouping_, unions_, heads_, bounds_of_token(call).steps);
  }

  const UnionBounds& bounds() const { return bounds_; }
  const Unions& unions() const { return unions_; }
  int head_sets() const { return call_.attn.shape.heads / heads_ / call_.mask_heads; }
  int64_t work_tiles(const Kernel& kernel) const {
    return grouping_.count() * head_sets() * ceil_div(grouping_.tokens * heads_, kernel.q_mask_tiles * kMaskTile);
  }

  /// Calls `visit(inputs)` with each part, once its lists are united.
  template <class Visit>
  void for_each(Visit visit) {
    for (int first = 0; first < grouping_.count(); first += unions_.count) {
      Unions own = unions_;
      own.count = static_cast<int>(min<int64_t>(own.count, grouping_.count() - first));
      if (first != united_) unite_lists(executor_, call_.mask, grouping_, heads_, united_ = first, own);
      visit(Inputs{{call_.attn, own, call_.pages, call_.descales, heads_, head_sets()}, call_.q, call_.k, call_.v});
    }
  }

  /// The inverse of the part that is being visited, if the kernel follows one.
  InvertedLists invert(const Inputs& part) const {
    return inverter_ ? inverter_->invert(part.call.unions, united_) : InvertedLists{};
  }

 private:
  const Executor& executor_;
  const Call& call_;
  int heads_;
  Grouping grouping_;
  UnionBounds bounds_;
  Unions unions_{};
  int united_ = -1;
  std::optional<Inverter> inverter_;
};

/// Where there are too few work tiles for the GPU, each is split along its keys.
int splits_for(const Target& target, const Kernel& kernel, const Parts& parts) {
  constexpr int kShortestSplit = 2, kMostSplits = 64;
  const int64_t room = int64_t{target.sm_count} * (kernel.arch == 90 ? 1 : 2);
  return static_cast<int>(clamp<int64_t>(
      min<int64_t>(room / parts.work_tiles(kernel), parts.bounds().steps / kShortestSplit), 1, kMostSplits));
}

void renormalise(Executor& executor, const Target& target, const Call& call, const Inputs& inputs,
                 RowStatistics* statistics, int* any_huge = nullptr) {
  run(executor, target, choose_kernel<RenormaliseProblem>(target, call),
      RenormaliseProblem{inputs, statistics, any_huge});
}

/// The sums of a gradient; and beside them, those of another that has the same rows.
GradientSums make_sums(Executor& executor, const Kernel& kernel, bool deterministic, const Tensor& gradient,
                       const OptionalTensor& other = {}) {
  using Order = GradientSums::Order;
  const bool on_cpu = executor.device().is_cpu(), in_integers = deterministic && !on_cpu;
  const auto width_of = [](const Tensor& x) { return static_cast<int>(round_up(x.shape[3], kMaskTile)); };
  const int64_t heads = gradient.shape[0] * gradient.shape[1];
  GradientSums sums{.mode = in_integers ? GradientSums::Mode::kLargest : GradientSums::Mode::kFloats,
                    .order = on_cpu                              ? Order::kByColumns
                             : kernel.arch == 90 && !in_integers ? Order::kByFours
                                                                 : Order::kByLanes,
                    .width = width_of(gradient) + (other ? width_of(*other) : 0),
                    .value_column = other ? width_of(gradient) : 0,
                    .heads = static_cast<int>(gradient.shape[1]),
                    .length = static_cast<int>(gradient.shape[2]),
                    .copies = on_cpu ? static_cast<int>(ceil_div(int64_t{executor.threads()}, heads)) : 1,
                    .rows = heads * gradient.shape[2]};
  sums.data = executor.zeroed_scratch<float>(sums.rows * sums.width * (in_integers ? 2 : sums.copies));
  if (in_integers) sums.largest = executor.zeroed_scratch<uint32_t>(sums.rows);
  return sums;
}

}  // namespace

void attend(Executor& executor, const Target& target, const Call& call, const Tensor& out, const View& lse,
            bool batch_invariant) {
  const Kernel& kernel = choose_kernel<ForwardProblem>(target, call);
  Parts parts(executor, call, kernel);
  Results results{View(out), lse, static_cast<int>(out.shape[3]),
                  batch_invariant ? 1 : splits_for(target, kernel, parts)};
  const int64_t rows = out.elements() / results.dim;
  if (results.splits > 1) {
    results.values = executor.scratch<float>(rows * results.splits * (results.dim + 2));
    results.sums = reinterpret_cast<SoftmaxState*>(results.values + rows * results.splits * results.dim);
  }
  parts.for_each([&](const Inputs& inputs) { run(executor, target, kernel, ForwardProblem{inputs, out, results}); });
  if (results.splits > 1) combine_splits(executor, call.attn, results, rows);
}

void attend_backward(Executor& executor, const Target& target, const Call& call, RowStatistics* statistics,
                     const Gradients& gradients) {
  const Kernel& kernel = choose_backward(target, call, !gradients.dv, gradients.deterministic);
  Parts parts(executor, call, kernel);
  GradientSums sums = make_sums(executor, kernel, gradients.deterministic, gradients.dk, gradients.dv);
  const GradientSums dq_sums =
      inverts_lists(kernel) ? make_sums(executor, kernel, false, gradients.dq) : GradientSums{};
  int* any_huge = inverts_lists(kernel) ? executor.zeroed_scratch<int>(1) : nullptr;
  const auto pass = [&](const Inputs& inputs, const View& d_bias) {
    run(executor, target, kernel,
        BackwardProblem{inputs, gradients.d_out, gradients.dq, statistics, sums, d_bias, parts.invert(inputs), dq_sums,
                        any_huge});
  };
  parts.for_each([&](const Inputs& inputs) {
    renormalise(executor, target, call, inputs, statistics, any_huge), pass(inputs, gradients.d_bias);
  });
  if (sums.mode == GradientSums::Mode::kLargest) {
    sums.mode = GradientSums::Mode::kIntegers;
    parts.for_each([&](const Inputs& inputs) { pass(inputs, {}); });
  }
  if (inverts_lists(kernel)) write_sums(executor, dq_sums, 0, gradients.dq);
  write_sums(executor, sums, 0, gradients.dk);
  if (gradients.dv) write_sums(executor, sums, sums.value_column, *gradients.dv);
}

void weigh_entries(Executor& executor, const Target& target, const Call& call, RowStatistics* statistics,
                   const View& weights) {
  const mask::Lists& lists = std::get<planning::PlannedLists>(call.mask).lists;
  const Kernel& kernel = choose_kernel<WeightsProblem>(target, call);
  Parts parts(executor, call, kernel, true);
  const int64_t floats = int64_t{parts.unions().count} * parts.bounds().lists * ListSums::width(parts.unions());
  const ListSums sums{executor.scratch<float>(floats), parts.bounds().lists, lists.q_size};
  parts.for_each([&](const Inputs& inputs) {
    executor.zero(sums.data, floats * sizeof(float));
    renormalise(executor, target, call, inputs, statistics);
    run(executor, target, kernel, WeightsProblem{inputs, statistics, sums});
    add_to_entries(executor, inputs.call, lists, sums, weights);
  });
}

Forecast forecast(Executor& executor, const Target& target, const Call& call) {
  const Kernel& kernel = choose_kernel<ForwardProblem>(target, call);
  Parts parts(executor, call, kernel);
  StepCounts counts{}, *on_device = executor.zeroed_scratch<StepCounts>(1);
  parts.for_each([&](const Inputs& inputs) {
    count_steps(executor, inputs.call, kernel.skips_together < kernel.q_mask_tiles, on_device);
  });
  executor.download(&counts, on_device, sizeof(counts));
  counts.steps *= parts.head_sets(), counts.visible_pairs *= parts.head_sets();
  return {kernel, choose_backward(target, call, aliases(call.v, call.k), false), counts};
}

}  // namespace anymask::gather
