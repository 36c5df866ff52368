#include "api/bias_sums.h"

#include <cmath>

#include "core/copy.h"

namespace anymask::api {
namespace {

void sum_floats(Executor& executor, BiasGradients sums, const OptionalTensor& dense, const OptionalTensor& relative,
                const std::function<void(const BiasGradients&)>& backward) {
  constexpr int64_t kMostCopies = 128, kRoom = 1 << 20;  // elements
  if (dense) fill(executor, *dense, 0);
  if (!relative || relative->elements() == 0) return backward(sums);
  const int64_t copies = min(kRoom / relative->elements(), kMostCopies);
  if (copies < 2 || executor.device().is_cpu()) return fill(executor, *relative, 0), backward(sums);
  sums.relative_copies = 1 << highest_bit(copies), sums.copy_elements = static_cast<int>(relative->elements());
  auto* first = executor.zeroed_scratch<float>(sums.relative_copies * relative->elements());
  static_cast<View&>(sums.relative) = View(Tensor(first, DType::kFloat32, executor.device(), relative->sizes()));
  backward(sums);
  write_sum_of_copies(executor, sums, *relative);
}

}  // namespace

void sum_bias_gradients(Executor& executor, const AttentionParams& attn, const AttentionGradients& wanted,
                        bool deterministic, const std::function<void(const BiasGradients&)>& backward) {
  const auto of_rank_4 = [](const OptionalTensor& given) {
    return given ? Argument{"a gradient", *given}.padded_to(4, "") : OptionalTensor();
  };
  const OptionalTensor dense = of_rank_4(wanted.bias), relative = of_rank_4(wanted.relative_bias);
  const RelativeBias& table = attn.score_options.relative_bias;
  BiasGradients sums{{View(dense)}, {View(relative), 0, table.origin, table.last}};
  const planning::Shape& shape = attn.shape;
  const double pairs = static_cast<double>(shape.batch) * shape.heads * shape.q_len * shape.kv_len;
  const bool has_sums = relative || (dense && static_cast<double>(dense->elements()) < pairs);
  if (!deterministic || !has_sums || pairs == 0) return sum_floats(executor, sums, dense, relative, backward);

  const auto as_integers = [&](const OptionalTensor& gradient) {
    if (!gradient) return View();
    return View(Tensor(executor.zeroed_scratch<int64_t>(gradient->elements()), DType::kInt64, executor.device(),
                       gradient->sizes()));
  };
  static_cast<View&>(sums.dense) = as_integers(dense), static_cast<View&>(sums.relative) = as_integers(relative);
  sums.largest = executor.zeroed_scratch<int>(1);
  // In a row of a relative bias, one column may get all the terms.
  const double fewest_sums = min(dense ? static_cast<double>(dense->elements()) : pairs,
                                 relative ? static_cast<double>(relative->elements()) / (table.last + 1) : pairs);
  sums.term_bits = 61 - std::ilogb(pairs / fewest_sums);
  for (const auto mode : {BiasGradients::Mode::kLargest, BiasGradients::Mode::kIntegers})
    sums.mode = mode, backward(sums);
  if (dense) write_integer_sums(executor, sums, sums.dense, *dense);
  if (relative) write_integer_sums(executor, sums, sums.relative, *relative);
}

}  // namespace anymask::api
