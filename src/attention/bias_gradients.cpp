#include "attention/bias_gradients.h"

namespace anymask {
namespace {

struct ConvertSum {
  using Workers = Team<1>;
  BiasGradients gradients;
  const int64_t* sums;
  View to;
  int64_t heads, rows, columns;

  ANYMASK_HD void operator()(int64_t index) const {
    const Index4 at(index, heads, rows, columns);
    const auto largest = bits_as<float>(*gradients.largest);
    to.as<float>()[to.offset(at.a, at.b, at.c, at.d)] =
        largest < kInfinity ? static_cast<float>(sums[index]) / gradients.integer_scale() : largest;
  }
};

struct AddCopies {
  using Workers = Team<kWarp>;
  BiasGradients gradients;
  View to;
  int64_t heads, rows, columns;

  ANYMASK_HD void operator()(int64_t index) const {
    float sum = 0;
    for (int64_t copy = Workers::rank(); copy < gradients.relative_copies; copy += Workers::size())
      sum += gradients.relative.as<float>()[copy * gradients.copy_elements + index];
    const Index4 at(index, heads, rows, columns);
    if (sum = Workers::sum(sum); Workers::leads()) to.as<float>()[to.offset(at.a, at.b, at.c, at.d)] = sum;
  }
};

}  // namespace

void write_sum_of_copies(const Executor& executor, const BiasGradients& gradients, const Tensor& to) {
  for_each(executor, to.elements(), AddCopies{gradients, View(to), to.shape[1], to.shape[2], to.shape[3]});
}

void write_integer_sums(const Executor& executor, const BiasGradients& gradients, const View& sums, const Tensor& to) {
  for_each(executor, to.elements(),
           ConvertSum{gradients, sums.as<int64_t>(), View(to), to.shape[1], to.shape[2], to.shape[3]});
}

}  // namespace anymask
