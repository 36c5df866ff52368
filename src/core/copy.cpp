#include "core/copy.h"

#include "core/for_each.h"
#include "core/view.h"

namespace anymask {
namespace {

using Shape = std::array<int64_t, Tensor::kMaxRank>;

struct CopyRow {
  using Workers = Team<kWarp>;
  View to, from;
  int64_t heads, rows, columns, given_columns;
  float filler;

  ANYMASK_HD void operator()(int64_t row) const {
    const Index4 at(row, heads, rows);
    for (int64_t column = Workers::rank(); column < columns; column += Workers::size()) {
      if (to.dtype == DType::kFloat8E4M3) {
        to.as<Float8>()[to.offset(at.a, at.b, at.c, column)] =
            column < given_columns ? from.as<Float8>()[from.offset(at.a, at.b, at.c, column)] : Float8{};
        continue;
      }
      const float value = column < given_columns ? from.real(at.a, at.b, at.c, column) : filler;
      to.store(to.offset(at.a, at.b, at.c, column), value);
    }
  }
};

template <int TeamSize>
struct SumElement {
  using Workers = Team<TeamSize>;
  View to, from;
  int64_t kept[4], summed[4];

  ANYMASK_HD void operator()(int64_t element) const {
    const Index4 at(element, kept[1], kept[2], kept[3]);
    const int64_t terms = summed[0] * summed[1] * summed[2] * summed[3];
    double total = 0;
    for (int64_t term = Workers::rank(); term < terms; term += Workers::size()) {
      const Index4 step(term, summed[1], summed[2], summed[3]);
      total += from.real(at.a + step.a, at.b + step.b, at.c + step.c, at.d + step.d);
    }
    total = Workers::sum(total);
    if (Workers::leads()) to.store(to.offset(at.a, at.b, at.c, at.d), static_cast<float>(total));
  }
};

template <int TeamSize>
void sum_by_teams(const Executor& executor, const Tensor& to, const Tensor& from) {
  SumElement<TeamSize> pass{View(to), View(from), {}, {}};
  for (int axis = 0; axis < 4; ++axis) {
    pass.kept[axis] = to.shape[axis];
    pass.summed[axis] = to.shape[axis] == 1 ? from.shape[axis] : 1;
  }
  for_each(executor, to.elements(), pass);
}

void copy_rows(const Executor& executor, const Tensor& to, const View& from, int64_t given_columns, float filler) {
  const Shape& shape = to.shape;
  for_each(executor, shape[0] * shape[1] * shape[2],
           CopyRow{View(to), from, shape[1], shape[2], shape[3], given_columns, filler});
}

}  // namespace

void copy(const Executor& executor, const Tensor& to, const Tensor& from) {
  copy_rows(executor, to, View(from), from.shape[3], 0);
}

void fill(const Executor& executor, const Tensor& to, float value) { copy_rows(executor, to, View(), 0, value); }

void sum_to(const Executor& executor, const Tensor& to, const Tensor& from) {
  const bool long_sums = from.elements() >= to.elements() * 4 * kPassThreads;
  long_sums ? sum_by_teams<kPassThreads>(executor, to, from) : sum_by_teams<1>(executor, to, from);
}

}  // namespace anymask
