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
const Kernel& choose_kernel(const Target& target, const Call& call, uint32_t traits = 0, uint32_t without = 0) {
  const int64_t longest_sum = call.q.dtype == DType::kFloat16 ? 1 << 15 : 1 << 17;
  const UnionBounds bounds = bounds_of_token(call);
  if (size_of(call.k.dtype) == 2 && bounds.visible_keys <= longest_sum) traits |= kPlainGather;
  if (bounds.lists_tiles) traits |= kFineMask;
  if (aliases(call.v, call.k)) traits |= kVAliasesK;
  if (call.attn.allows_tf32 && target.has_tf32) traits |= kAllowsTf32;
  const ScoreModKind score_mod = call.attn.has_score_mod() ? ScoreModKind::kRuntime : ScoreModKind::kIdentity;
  const auto dim = static_cast<int>(call.k.shape[3]), value_dim = static_cast<int>(call.v.shape[3]);
  return choose_variant<Problem>(target, {compute_type(call.q), dim, value_dim, score_mod, traits & ~without});
}

const Kernel& choose_backward(const Target& target, const Call& call, bool one_sum, bool deterministic) {
  constexpr int kMostSteps = 1 << 15;  // so that the tokens of a part's inverted lists can be counted in an int
  const UnionBounds bounds = bounds_of_token(call);
  const bool is_invertible = bounds.lists_tiles && bounds.steps <= kMostSteps && !deterministic;
  return choose_kernel<BackwardProblem>(target, call,
                                        (one_sum ? kAddsDvToDk : 0U) | (is_invertible ? kInvertible : 0U));
}

bool inverts_lists(const Kernel& kernel) { return (kernel.takes.traits & kInvertible) != 0; }

/// A grid's global queries see every key. They are calls of their own, so that no patch needs room for as many.
std::vector<Call> sections_of(const Call& call) {
  std::vector<Call> sections{call};
  const auto* planned = std::get_if<planning::PlannedLists>(&call.mask);
  if (planned == nullptr || !planned->grid) return sections;
  const int length = call.attn.shape.q_len, before = planned->grid->before, end = length - planned->grid->after;
  sections[0].queries = {before, end};
  for (const Range queries : {Range{0, before}, Range{end, length}}) {
    if (queries.empty()) continue;
    Call& own = sections.emplace_back(call);
    own.mask = planning::without_lists(planned->within, length), own.queries = queries;
  }
  return sections;
}

class Parts {
 public:
  /// With `sums`, each union also needs a row of ListSums for each of its lists.
  Parts(Executor& executor, const Call& call, const Kernel& kernel, bool sums = false, bool packs_heads = true)
      : executor_(executor),
        call_(call),
        heads_(packs_heads ? call.attn.shape.heads / max(call.attn.shape.kv_heads, call.mask_heads) : 1),
        tokens_(clamp(kernel.q_mask_tiles * kMaskTile / heads_, 1, call.queries.size())),
        bounds_(call.mask, tokens_, call.attn.shape.kv_len),
        grouping_{call.requests, call.mask_heads, tokens_, call.queries, bounds_.patches} {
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
  int heads_, tokens_;
  UnionBounds bounds_;
  Grouping grouping_;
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
GradientSums make_sums(Executor& executor, int arch, bool deterministic, const Tensor& gradient,
                       const OptionalTensor& other = {}) {
  using Order = GradientSums::Order;
  const bool on_cpu = executor.device().is_cpu(), in_integers = deterministic && !on_cpu;
  const auto width_of = [](const Tensor& x) { return static_cast<int>(round_up(x.shape[3], kMaskTile)); };
  const int64_t heads = gradient.shape[0] * gradient.shape[1];
  GradientSums sums{.mode = in_integers ? GradientSums::Mode::kLargest : GradientSums::Mode::kFloats,
                    .order = on_cpu                       ? Order::kByColumns
                             : arch == 90 && !in_integers ? Order::kByFours
                                                          : Order::kByLanes,
                    .width = width_of(gradient) + (other ? width_of(*other) : 0),
                    .value_column = other ? width_of(gradient) : 0,
                    .heads = static_cast<int>(gradient.shape[1]),
                    .length = static_cast<int>(gradient.shape[2]),
                    .copies = on_cpu ? static_cast<int>(ceil_div(int64_t{executor.threads()}, heads)) : 1,
                    .rows = heads * gradient.shape[2]};
  sums.data = executor.zeroed_scratch<float>(sums.rows * sums.width * (in_integers ? 2 : sums.copies));
  if (in_integers) sums.largest = executor.zeroed_scratch<uint32_t>(2 * sums.rows);
  return sums;
}

void attend_section(Executor& executor, const Target& target, const Call& call, const Tensor& out, const View& lse,
                    bool batch_invariant) {
  const Kernel& kernel = choose_kernel<ForwardProblem>(target, call);
  Parts parts(executor, call, kernel);
  Results results{View(out), lse, static_cast<int>(out.shape[3]),
                  batch_invariant ? 1 : splits_for(target, kernel, parts), call.queries};
  const int64_t rows = out.shape[0] * out.shape[1] * call.queries.size();
  if (results.splits > 1) {
    results.values = executor.scratch<float>(rows * results.splits * (results.dim + 2));
    results.sums = reinterpret_cast<SoftmaxState*>(results.values + rows * results.splits * results.dim);
  }
  parts.for_each([&](const Inputs& inputs) { run(executor, target, kernel, ForwardProblem{inputs, out, results}); });
  if (results.splits > 1) combine_splits(executor, call.attn, results, rows);
}

/// One section's share of a backward pass.
class BackwardSection {
 public:
  BackwardSection(Executor& executor, const Target& target, const Call& call, const Gradients& gradients)
      : executor_(executor),
        target_(target),
        call_(call),
        gradients_(gradients),
        kernel_(choose_backward(target, call, !gradients.dv, gradients.deterministic)),
        parts_(executor, call, kernel_) {}

  int arch() const { return kernel_.arch; }

  /// A deterministic pass calls it twice (attention/gradient_sums.h).
  void add_to(const GradientSums& sums, RowStatistics* statistics) {
    const bool is_first = sums.mode != GradientSums::Mode::kIntegers, inverts = inverts_lists(kernel_);
    Tensor own_dq = gradients_.dq;
    own_dq.data =
        static_cast<std::byte*>(own_dq.data) + call_.queries.begin * own_dq.strides[2] * size_of(own_dq.dtype);
    own_dq.shape[2] = call_.queries.size();
    GradientSums dq_sums = inverts ? make_sums(executor_, arch(), false, own_dq) : GradientSums{};
    dq_sums.first_token = call_.queries.begin;
    int* any_huge = inverts ? executor_.zeroed_scratch<int>(1) : nullptr;
    parts_.for_each([&](const Inputs& inputs) {
      if (is_first) renormalise(executor_, target_, call_, inputs, statistics, any_huge);
      run(executor_, target_, kernel_,
          BackwardProblem{inputs, gradients_.d_out, gradients_.dq, statistics, sums,
                          is_first ? gradients_.d_biases : BiasGradients(), parts_.invert(inputs), dq_sums, any_huge});
    });
    if (inverts) write_sums(executor_, dq_sums, 0, own_dq);
  }

 private:
  Executor& executor_;
  const Target& target_;
  const Call& call_;
  const Gradients& gradients_;
  const Kernel& kernel_;
  Parts parts_;
};

}  // namespace

void attend(Executor& executor, const Target& target, const Call& call, const Tensor& out, const View& lse,
            bool batch_invariant) {
  for (const Call& section : sections_of(call)) attend_section(executor, target, section, out, lse, batch_invariant);
}

void attend_backward(Executor& executor, const Target& target, const Call& call, RowStatistics* statistics,
                     const Gradients& gradients) {
  const std::vector<Call> calls = sections_of(call);
  std::vector<BackwardSection> sections;
  int arch = 0;
  for (const Call& own : calls) arch = max(arch, sections.emplace_back(executor, target, own, gradients).arch());
  GradientSums sums = make_sums(executor, arch, gradients.deterministic, gradients.dk, gradients.dv);
  for (BackwardSection& section : sections) section.add_to(sums, statistics);
  if (sums.mode == GradientSums::Mode::kLargest) {
    sums.mode = GradientSums::Mode::kIntegers;
    for (BackwardSection& section : sections) section.add_to(sums, statistics);
  }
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

void weigh_keys(Executor& executor, const Target& target, const Call& call, RowStatistics* statistics,
                const View& totals) {
  const Kernel& kernel = choose_kernel<WeightsProblem>(target, call, 0, kPlainGather);
  for (const Call& section : sections_of(call)) {
    Parts(executor, section, kernel, false, false).for_each([&](const Inputs& inputs) {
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
    const Kernel& kernel = choose_kernel<ForwardProblem>(target, section);
    Parts parts(executor, section, kernel);
    head_sets = parts.head_sets();
    parts.for_each([&](const Inputs& inputs) {
      count_steps(executor, inputs.call, kernel.skips_together < kernel.q_mask_tiles, on_device);
    });
  }
  executor.download(&counts, on_device, sizeof(counts));
  counts.steps *= head_sets, counts.visible_pairs *= head_sets;
  return {choose_kernel<ForwardProblem>(target, call), choose_backward(target, call, aliases(call.v, call.k), false),
          counts};
}

}  // namespace anymask::gather
