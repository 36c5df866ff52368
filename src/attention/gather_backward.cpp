#include "attention/gather_parts.h"

namespace anymask::gather {
namespace {

/// Some tokens of a tensor.
Tensor rows_of(Tensor tensor, Range tokens) {
  tensor.data = static_cast<std::byte*>(tensor.data) + tokens.begin * tensor.strides[2] * size_of(tensor.dtype);
  tensor.shape[2] = tokens.size();
  return tensor;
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
    const Tensor own_dq = rows_of(gradients_.dq, call_.queries);
    GradientSums dq_sums = inverts ? make_sums(executor_, arch(), false, own_dq) : GradientSums{};
    dq_sums.first_token = call_.queries.begin;
    int* any_huge = inverts ? executor_.zeroed_scratch<int>(1) : nullptr;
    parts_.for_each([&](const Inputs& inputs) {
      if (is_first) renormalise(executor_, target_, call_, inputs, statistics, any_huge);
      run(executor_, target_, kernel_,
          BackwardProblem{inputs, gradients_.d_out, gradients_.dq, statistics, sums,
                          is_first ? gradients_.d_biases : BiasGradients(), parts_.invert(inputs), dq_sums, any_huge});
    });
    if (inverts) write_sums(executor_, dq_sums, 0, own_dq, call_.attn.score_options.scale);
  }

 private:
  Executor& executor_;
  const Target& target_;
  const Call& call_;
  const Gradients& gradients_;
  const Kernel& kernel_;
  Parts parts_;
};

/// The call with keys and queries traded, in sections of keys. Global keys are a grid too: one line, which its window
/// spans, and to which all other tokens are global.
std::vector<Call> transposed_sections(const Call& call, const mask::Grid& grid) {
  const int length = call.attn.shape.kv_len, end = length - grid.after;
  std::vector<Call> sections;
  const auto add = [&](const mask::Grid& own) {
    Call& section = sections.emplace_back(call);
    std::get<planning::PlannedLists>(section.mask).grid = own.transposed();
    section.queries = {own.before, length - own.after};
  };
  add(grid);
  for (const Range keys : {Range{0, grid.before}, Range{end, length}}) {
    const int count = keys.size();
    if (count > 0) add({{{count}, {count}, {1, count, count - 1, count - 1}}, keys.begin, length - keys.end});
  }
  return sections;
}

void backward_by_patches(Executor& executor, const Target& target, const Kernel& kernel, const Call& call,
                         RowStatistics* statistics, const Gradients& gradients) {
  int* any_huge = executor.zeroed_scratch<int>(1);
  for (const Call& section : sections_of(call)) {
    Parts(executor, section, choose_kernel<ForwardProblem>(target, section)).for_each([&](const Inputs& inputs) {
      renormalise(executor, target, section, inputs, statistics, any_huge);
    });
  }
  Tensor padded_dq = gradients.dq;
  padded_dq.shape[3] = kernel.takes.dim;
  const GradientSums dq_sums = make_sums(executor, kernel.arch, false, padded_dq);
  for (const Call& section : transposed_sections(call, *grid_of(call))) {
    Parts parts(executor, section, kernel, Rows::kKeys);
    const int64_t terms = parts.bounds().visible_keys * call.attn.group();
    const int splits = max(parts.splits_for(target, kernel), static_cast<int>(ceil_div(terms, longest_sum(call))));
    const Tensor dk = rows_of(gradients.dk, section.queries), dv = rows_of(gradients.dv.value(), section.queries);
    GradientSums sums = splits > 1 ? make_sums(executor, kernel.arch, false, dk, dv) : GradientSums{};
    sums.first_token = section.queries.begin;
    parts.for_each([&](const Inputs& inputs) {
      const BackwardProblem problem{inputs, gradients.d_out, gradients.dq, statistics, sums, {}, {}, dq_sums, any_huge};
      run(executor, target, kernel, PatchesProblem{problem, gradients.dk, gradients.dv.value(), splits});
    });
    if (splits > 1) write_sums(executor, sums, 0, dk), write_sums(executor, sums, sums.value_column, dv);
  }
  write_sums(executor, dq_sums, 0, gradients.dq, call.attn.score_options.scale);
}

}  // namespace

const Kernel* choose_by_patches(const Target& target, const Call& call) {
  const bool fits = grid_of(call) != nullptr && call.mask_heads <= call.attn.shape.kv_heads;
  return fits ? find_variant<PatchesProblem>(target, signature_of(target, call)) : nullptr;
}

void attend_backward(Executor& executor, const Target& target, const Call& call, RowStatistics* statistics,
                     const Gradients& gradients) {
  if (const Kernel* kernel = gradients.deterministic ? nullptr : choose_by_patches(target, call))
    return backward_by_patches(executor, target, *kernel, call, statistics, gradients);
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

}  // namespace anymask::gather
