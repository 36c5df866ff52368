// Every result here is written in one pass, in which each of its rows finds its own source.
#include "anymask/token_drop.h"
#include "core/check.h"
#include "core/rows.h"

namespace anymask::token_drop {
namespace {

constexpr int kNone = -1;

/// The tokens that were kept and, for each token, a list of the places in `kept` that name it.
struct Kept {
  View indices;
  int64_t length, keep;
  int* first = nullptr;  // [batch, length]: a place plus 1, so that zeros are empty lists
  int* next = nullptr;   // [batch, keep]

  ANYMASK_HD int64_t token(int64_t batch, int64_t place) const {
    const int64_t index = indices.index(batch, place);
    return 0 <= index && index < length ? index : kNone;
  }

  ANYMASK_HD int any_place(int64_t batch, int64_t token) const { return first[batch * length + token] - 1; }
  ANYMASK_HD int after(int64_t batch, int place) const { return next[batch * keep + place] - 1; }

  ANYMASK_HD int last_place(int64_t batch, int64_t token) const {
    int last = kNone;
    for (int place = any_place(batch, token); place != kNone; place = after(batch, place)) last = max(last, place);
    return last;
  }
};

struct LinkPlace {
  using Workers = Team<1>;
  Kept kept;

  ANYMASK_HD void operator()(int64_t index) const {
    const int64_t batch = index / kept.keep, place = index % kept.keep, token = kept.token(batch, place);
    if (token == kNone) return;
    kept.next[index] = atomic_exchange(kept.first + batch * kept.length + token, static_cast<int>(place) + 1);
  }
};

enum class Rows {
  kKept,         // from `whole`
  kKeptLast,     // from `whole`, at the last place that names each token
  kReplaced,     // from `part` where kept, and otherwise from `whole`; either may be absent
  kSumOfPlaces,  // from `part`
};

template <int TeamSize>
struct WriteRow {
  using Workers = Team<TeamSize>;
  Rows rule;
  Kept kept;
  View whole, part, out;
  int64_t rows, width;

  ANYMASK_HD void operator()(int64_t index) const {
    const int64_t batch = index / rows, row = index - batch * rows;
    const auto of = [&](const View& view, int64_t at) {
      return view && at != kNone ? Row::of(view, 3, batch, at) : Row{};
    };
    Row from;
    if (rule == Rows::kKept || rule == Rows::kKeptLast) {
      const int64_t token = kept.token(batch, row);
      if (token != kNone && (rule == Rows::kKept || kept.last_place(batch, token) == row)) from = of(whole, token);
    } else {
      const int place = kept.last_place(batch, row);
      const bool repeated = place != kNone && kept.after(batch, kept.any_place(batch, row)) != kNone;
      if (rule == Rows::kSumOfPlaces && repeated) return sum_places(batch, row);
      from = place == kNone ? of(whole, row) : of(part, place);
    }
    copy_row<Workers>(of(out, row), from, width, out.dtype);
  }

  /// In double precision, where the order of the list is all but invisible.
  ANYMASK_HD void sum_places(int64_t batch, int64_t token) const {
    const bool wide = out.dtype == DType::kFloat64;
    for (int64_t n = Workers::rank(); n < width; n += Workers::size()) {
      double sum = 0;
      for (int place = kept.any_place(batch, token); place != kNone; place = kept.after(batch, place)) {
        sum += wide ? part.as<double>()[part.offset(batch, place, n)] : part.real(batch, place, n);
      }
      const int64_t at = out.offset(batch, token, n);
      wide ? void(out.as<double>()[at] = sum) : out.store(at, static_cast<float>(sum));
    }
  }
};

/// One call, on a whole [batch, length, width] and a part [batch, keep, width].
class Mover {
 public:
  Mover(const Argument& whole, const Argument& part, const Tensor& kept, const Context& context)
      : like_(whole.has_rank(3, "[batch, length, width]").is_on(whole.tensor.device).tensor),
        executor_(like_.device, context) {
    const Argument indices{"kept", kept};
    indices.is_index().has_rank(2, "[batch, keep]").is_on(like_.device);
    indices.broadcast_to({like_.shape[0], kept.shape[1]}, "[batch, keep]");
    require(kept.shape[1] <= kMaxLength, "kept has ", kept.shape[1], " tokens, but the most is ", kMaxLength);
    part.has_type(like_.dtype).has_shape({like_.shape[0], kept.shape[1], like_.shape[2]}).is_on(like_.device);
    indices.has_values_in(0, like_.shape[1] - 1);
    kept_ = {View(kept), like_.shape[1], kept.shape[1]};
  }

  void check_whole(const Argument& other) const {
    other.has_type(like_.dtype).has_shape(like_.sizes()).is_on(like_.device);
  }

  void write(const Argument& result, Rows rule, const OptionalTensor& whole, const OptionalTensor& part) {
    const Tensor& out = result.is_writable().tensor;
    if (out.elements() == 0) return;
    if (rule != Rows::kKept && kept_.first == nullptr) link();
    const int64_t count = out.shape[0] * out.shape[1], width = out.shape[2];
    const auto by_teams_of = [&]<int kSize>() {
      for_each(executor_, count, WriteRow<kSize>{rule, kept_, View(whole), View(part), View(out), out.shape[1], width});
    };
    width* size_of(out.dtype) <= 512 ? by_teams_of.template operator()<8>() : by_teams_of.template operator()<kWarp>();
  }

 private:
  void link() {
    kept_.first = executor_.zeroed_scratch<int>(like_.shape[0] * (kept_.length + kept_.keep));
    kept_.next = kept_.first + like_.shape[0] * kept_.length;
    for_each(executor_, like_.shape[0] * kept_.keep, LinkPlace{kept_});
  }

  const Tensor& like_;
  Executor executor_;
  Kept kept_{};
};

}  // namespace

void gather(const Tensor& x, const Tensor& kept, const Tensor& part, const Context& context) {
  Mover({"x", x}, {"part", part}, kept, context).write({"part", part}, Rows::kKept, x, {});
}

void gather_backward(const Tensor& d_part, const Tensor& kept, const Tensor& d_x, const Context& context) {
  if (d_x.dtype != DType::kFloat64) Argument{"d_x", d_x}.is_real();
  Mover({"d_x", d_x}, {"d_part", d_part}, kept, context).write({"d_x", d_x}, Rows::kSumOfPlaces, {}, d_part);
}

void scatter(const Tensor& x, const Tensor& part, const Tensor& kept, const Tensor& out, const Context& context) {
  Mover mover({"x", x}, {"part", part}, kept, context);
  mover.check_whole({"out", out});
  mover.write({"out", out}, Rows::kReplaced, x, part);
}

void scatter_backward(const Tensor& d_out, const Tensor& kept, const Tensor& d_x, const Tensor& d_part,
                      const Context& context) {
  Mover mover({"d_out", d_out}, {"d_part", d_part}, kept, context);
  mover.check_whole({"d_x", d_x});
  mover.write({"d_part", d_part}, Rows::kKeptLast, d_out, {});
  mover.write({"d_x", d_x}, Rows::kReplaced, d_out, {});
}

}  // namespace anymask::token_drop
