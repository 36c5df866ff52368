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

}  // namespace anymask
