#include "attention/bias_tables.h"

#include "attention/backend.h"
#include "core/copy.h"
#include "core/for_each.h"

namespace anymask {
namespace {

struct TabulateBias {
  using Workers = Team<1>;
  View to, from;
  float lowest;
  int64_t heads, columns;
  int last;
  bool is_relative;

  ANYMASK_HD void operator()(int64_t index) const {
    const Index4 at(index, heads, columns);
    const auto column = static_cast<int>(at.c);
    const float bias = from.real(at.a, at.b, 0, clamp(column - (is_relative ? BiasTable::kPadding : 0), 0, last));
    const int place = is_relative ? column : column / kMaskTile * kMaskTile + BiasTable::place(column % kMaskTile);
    to.as<float>()[to.offset(at.a, at.b, place)] = bias <= lowest ? -kInfinity : bias;
  }
};

int64_t size_along(const View& view, int axis, int64_t size) { return view.strides[axis] == 0 ? 1 : size; }

BiasTable tabulate_bias(Executor& executor, const planning::Shape& shape, TabulateBias pass) {
  pass.heads = size_along(pass.from, 1, shape.heads);
  const Tensor table =
      executor.scratch_tensor(DType::kFloat32, {size_along(pass.from, 0, shape.batch), pass.heads, pass.columns});
  pass.to = View(table);
  for_each(executor, table.elements(), pass);
  return {pass.to};
}

}  // namespace

BiasTable tabulate_key_bias(Executor& executor, const AttentionParams& attn) {
  const DenseBias& bias = attn.score_options.bias;
  // Kernels take mask tiles in twos, and so may read one past the end.
  const int64_t columns = (attn.plan.columns + 1) * int64_t{kMaskTile};
  return tabulate_bias(executor, attn.shape, {{}, bias, bias.lowest, 0, columns, attn.shape.kv_len - 1, false});
}

BiasTable tabulate_relative_bias(Executor& executor, const AttentionParams& attn) {
  const RelativeBias& bias = attn.score_options.relative_bias;
  return tabulate_bias(executor, attn.shape,
                       {{}, bias, bias.lowest, 0, bias.last + 1 + 2 * BiasTable::kPadding, bias.last, true});
}

Tensor aligned_bias(Executor& executor, const AttentionParams& attn) {
  const DenseBias& bias = attn.score_options.bias;
  const planning::Shape& shape = attn.shape;
  const int64_t batch = size_along(bias, 0, shape.batch), heads = size_along(bias, 1, shape.heads);
  const Tensor given(bias.data, bias.dtype, executor.device(),
                     std::array<int64_t, 4>{batch, heads, shape.q_len, shape.kv_len}, bias.strides);
  if (is_aligned(bias)) return given;
  Tensor padded = executor.scratch_tensor(bias.dtype, {batch, heads, shape.q_len, round_up(shape.kv_len, 8)});
  copy(executor, padded, given);
  for (const int axis : {0, 1}) padded.strides[axis] *= padded.shape[axis] == 1 ? 0 : 1;  // so that it broadcasts
  return padded;
}

}  // namespace anymask
