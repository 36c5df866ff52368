#include "anymask/token_drop.h"
#include "core/check.h"
#include "core/rows.h"

namespace anymask::token_drop {
namespace {

struct CropRow {
  using Workers = Team<kWarp>;
  View mask, out;
  int64_t heads, keep;

  ANYMASK_HD void operator()(int64_t row) const {
    const Index4 at(row, heads, keep);
    copy_row<Workers>(Row::of(out, 4, at.a, at.b, at.c), Row::of(mask, 4, at.a, at.b, at.c), keep, out.dtype);
  }
};

/// Some rows of one slice. A thread looks up a few columns, and then follows them down the rows.
template <class Bits>
struct SliceRows {
  using Workers = Team<kPassThreads>;
  static constexpr int kRows = 8, kColumns = 4;
  View mask, kept, out;  // `out` is one layer, and the next lies `layer_stride` on
  int64_t layer_stride, batch, heads, length, keep;

  ANYMASK_HD void operator()(int64_t index) const {
    const Index4 at(index, batch, heads, ceil_div(keep, kRows));
    const Bits* from = mask.as<Bits>() + mask.offset(at.b, at.c);
    Bits* to = out.as<Bits>() + at.a * layer_stride + out.offset(at.b, at.c);
    // Where a token's row or column starts, or kNowhere.
    constexpr int64_t kNowhere = INT64_MIN;
    const auto start_of = [&](int64_t place, int axis) {
      const int64_t token = place < keep ? kept.index(at.a, at.b, place) : -1;
      return 0 <= token && token < length ? token * mask.strides[axis] : kNowhere;
    };
    int64_t rows[kRows];
    ANYMASK_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = start_of(at.d * kRows + r, 2);
    for (int64_t first = Workers::rank(); first < keep; first += kColumns * Workers::size()) {
      ANYMASK_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const int64_t j = first + c * Workers::size(), column = start_of(j, 3);
        Bits values[kRows];
        ANYMASK_UNROLL
        for (int r = 0; r < kRows; ++r)
          values[r] = rows[r] == kNowhere || column == kNowhere ? 0 : from[rows[r] + column];
        Bits* place = to + out.offset(0, 0, at.d * kRows, j);
        ANYMASK_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (at.d * kRows + r < keep && j < keep) place[r * out.strides[2]] = values[r];
        }
      }
    }
  }
};

void check_square(const Tensor& mask) {
  Argument{"mask", mask}.has_rank(4, "[batch, heads, length, length]").is_on(mask.device);
  require(mask.shape[2] == mask.shape[3], "mask has shape ", mask.sizes(),
          ", but must be [batch, heads, length, length]; expand it if it broadcasts");
}

}  // namespace

void crop_mask(const Tensor& mask, const Tensor& out, const Context& context) {
  check_square(mask);
  const int64_t keep = out.shape[2];
  Argument{"out", out}
      .has_type(mask.dtype)
      .has_shape({mask.shape[0], mask.shape[1], keep, keep})
      .is_on(mask.device)
      .is_writable();
  require(keep <= mask.shape[2], "keep is ", keep, ", but the mask has only ", mask.shape[2], " tokens");
  const Executor executor(mask.device, context);
  for_each(executor, mask.shape[0] * mask.shape[1] * keep, CropRow{View(mask), View(out), mask.shape[1], keep});
}

void slice_mask(const Tensor& mask, const Tensor& kept, const Tensor& out, const Context& context) {
  check_square(mask);
  const Argument indices{"kept", kept};
  indices.is_index().has_rank(3, "[layers, batch, keep]").is_on(mask.device).has_values_in(0, mask.shape[2] - 1);
  const int64_t layers = kept.shape[0], keep = kept.shape[2], heads = mask.shape[1];
  const int64_t batch = mask.shape[0] == 1 ? kept.shape[1] : mask.shape[0];
  indices.broadcast_to({layers, batch, keep}, "[layers, batch, keep]");
  Argument{"out", out}
      .has_type(mask.dtype)
      .has_shape({layers, batch, heads, keep, keep})
      .is_on(mask.device)
      .is_writable();

  const Tensor layer(out.data, out.dtype, out.device, out.sizes().subspan(1), Sizes(out.strides).subspan(1));
  const Executor executor(mask.device, context);
  const auto slice_as = [&]<class Bits>() {
    for_each(executor, layers * batch * heads * ceil_div(keep, SliceRows<Bits>::kRows),
             SliceRows<Bits>{View(mask), View(kept), View(layer), out.strides[0], batch, heads, mask.shape[2], keep});
  };
  switch (size_of(mask.dtype)) {
    case 1: return slice_as.template operator()<uint8_t>();
    case 2: return slice_as.template operator()<uint16_t>();
    case 4: return slice_as.template operator()<uint32_t>();
    default: return slice_as.template operator()<uint64_t>();
  }
}

}  // namespace anymask::token_drop
