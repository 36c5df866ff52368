#include "api/validate.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/check.h"
#include "plan/planner.h"

namespace anymask::api {
namespace {

constexpr std::string_view kAxes = "[batch, heads, length, dim]";

bool is_float8(const Tensor& tensor) { return tensor.dtype == DType::kFloat8E4M3; }

RelativeBias make_relative_bias(const planning::Shape& shape, const Tensor& q, const Tensor& given,
                                std::optional<int64_t> origin) {
  constexpr std::string_view kOwnAxes = "[batch, heads, queries, distances]";
  const Argument bias{"relative_bias", given};
  const int64_t count = bias.is_real().is_on(q.device).padded_to(4, kOwnAxes).shape[3];
  require(1 <= count && count <= kMaxLength, "relative_bias has shape ", given.sizes(),
          ", but its last axis must have from 1 to ", kMaxLength, " distances");
  const int64_t own_origin = origin.value_or(count / 2);
  require(-kMaxLength <= own_origin && own_origin <= kMaxLength, "relative_origin is ", own_origin,
          ", but must be within ", kMaxLength, " of 0");
  return {View(bias.broadcast_to({q.shape[0], shape.heads, shape.q_len, count}, kOwnAxes)), lowest_value(given.dtype),
          static_cast<int>(own_origin), static_cast<int>(count - 1)};
}

ScoreOptions make_score_options(const planning::Shape& shape, const Tensor& q, const AttentionOptions& options) {
  const Device device = q.device;
  ScoreOptions score_options{};
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(q.shape[3])));
  score_options.scale = static_cast<float>(scale);
  require(std::isfinite(score_options.scale), "scale is ", scale, ", but must be finite in float32");
  if (options.softcap) {
    score_options.softcap = static_cast<float>(*options.softcap);
    require(std::isnormal(score_options.softcap) && score_options.softcap > 0, "softcap is ", *options.softcap,
            ", but must be positive and finite; leave it out for no cap");
    const double ratio = std::clamp<double>(scale / *options.softcap, -FLT_MAX, FLT_MAX);
    score_options.scale_over_softcap = static_cast<float>(ratio);
    // A cap this far above the scores changes none of them, but their ratio to it would be flushed to 0.
    if (std::abs(ratio) < 0x1p-90) score_options.softcap = 0;
  }
  if (options.bias) {
    const Argument bias{"bias", *options.bias};
    const Tensor values = bias.is_real().is_on(device).broadcast_to(
        {q.shape[0], shape.heads, shape.q_len, shape.kv_len}, "[batch, heads, queries, keys]");
    score_options.bias = {View(values), lowest_value(values.dtype)};
  }
  require(options.relative_bias || !options.relative_origin, "relative_origin is given without relative_bias");
  if (options.relative_bias)
    score_options.relative_bias = make_relative_bias(shape, q, *options.relative_bias, options.relative_origin);
  if (options.alibi_slopes) {
    const Argument slopes{"alibi_slopes", *options.alibi_slopes};
    score_options.alibi_slopes =
        View(slopes.is_real().is_on(device).broadcast_to({shape.batch, shape.heads}, "[batch, heads]"));
  }
  require(options.q_positions.has_value() == options.kv_positions.has_value(),
          "only one of q_positions and kv_positions is given; give both");
  if (options.q_positions && options.kv_positions) {
    require(options.alibi_slopes || options.relative_bias,
            "q_positions is given, but neither alibi_slopes nor relative_bias, which it is for");
    const auto positions = [&](std::string_view name, const Tensor& given, int length) {
      return View(Argument{name, given}.is_index().is_on(device).has_shape({shape.batch, length}).tensor);
    };
    score_options.q_positions = positions("q_positions", *options.q_positions, shape.q_len);
    score_options.kv_positions = positions("kv_positions", *options.kv_positions, shape.kv_len);
  }
  if (options.sinks) {
    score_options.sinks =
        View(Argument{"sinks", *options.sinks}.is_real().is_on(device).has_shape({shape.heads}).tensor);
  }
  return score_options;
}

Dropout make_dropout(const AttentionOptions& options, Device device) {
  const double p = options.dropout_p;
  require(0 <= p && p <= 1, "dropout_p is ", p, ", but must be from 0 to 1");
  if (p == 0) return {};
  if (!options.dropout_seed) throw ValueError(text("dropout_p is ", p, ", which needs a dropout_seed"));
  const Tensor& seed = Argument{"dropout_seed", *options.dropout_seed}.has_type(DType::kInt64).is_on(device).tensor;
  require(seed.elements() == 1, "dropout_seed has shape ", seed.sizes(), ", but must be a single number");
  return Dropout::with_probability(p, static_cast<const int64_t*>(seed.data));
}

void check_plan(const Plan& plan, const planning::Shape& shape, Device device) {
  const planning::Layout& layout = plan.layout();
  require(layout.bands.q_len == shape.q_len && layout.bands.kv_len == shape.kv_len, "mask is a plan for ",
          layout.bands.q_len, " queries and ", layout.bands.kv_len, " keys, but there are ", shape.q_len, " and ",
          shape.kv_len, "; plan it again");
  require(layout.batch == 1 || layout.batch == shape.batch || shape.heads == 0, "mask is a plan for batch size ",
          layout.batch, ", but q has ", shape.batch, "; plan it again");
  require(layout.heads == 1 || layout.heads == shape.heads || layout.heads == shape.kv_heads, "mask is a plan for ",
          layout.heads, " heads, but q has ", shape.heads, " and k has ", shape.kv_heads, "; plan it again");
  require(plan.device() == device, "mask is a plan on device ", plan.device(), "; move it to ", device);
}

}  // namespace

planning::Shape check_queries_and_keys(const Tensor& q, const Tensor& k) {
  Argument{"q", q}.has_rank(4, kAxes);
  Argument{"k", k}.has_rank(4, kAxes);
  require(k.device == q.device, "k is on device ", k.device, "; move it to q's, ", q.device);
  const int64_t batch = q.shape[0], heads = q.shape[1], kv_heads = k.shape[1];
  require(k.shape[0] == batch, "k has batch size ", k.shape[0], ", but q has ", batch, "; expand it if it is shared");
  require(kv_heads == 0 ? heads == 0 : heads % kv_heads == 0, "k has ", kv_heads, " heads, which must divide q's ",
          heads, "; tensors are ", kAxes);
  require(q.shape[2] <= kMaxLength && k.shape[2] <= kMaxLength, "q and k have lengths ", q.shape[2], " and ",
          k.shape[2], ", but the most is ", kMaxLength);
  require(batch <= kMaxLength && heads <= kMaxLength && batch * heads <= kMaxLength, "q has ", batch, " x ", heads,
          " heads in all, but the most is ", kMaxLength);
  return {static_cast<int>(batch), static_cast<int>(heads), static_cast<int>(kv_heads), static_cast<int>(q.shape[2]),
          static_cast<int>(k.shape[2])};
}

planning::Shape check_inputs(const AttentionInputs& inputs) {
  const auto& [q, k, v] = inputs;
  check_types(q, {"k", k}, {"v", v}, false);
  const planning::Shape shape = check_queries_and_keys(q, k);
  Argument{"q", q}.is_on(q.device);
  Argument{"k", k}.is_on(q.device);
  Argument{"v", v}.is_on(q.device).has_rank(4, kAxes);
  require(k.shape[3] == q.shape[3], "k has head dim ", k.shape[3], ", but must have q's, ", q.shape[3]);
  require(std::equal(k.shape.begin(), k.shape.begin() + 3, v.shape.begin()), "v has shape ", v.sizes(),
          ", but must have the batch size, heads and length of k, which has shape ", k.sizes());
  check_head_dims(q, {"v", v});
  return shape;
}

void check_types(const Tensor& q, const Argument& k, const Argument& v, bool float8_cache) {
  if (!is_float8(q)) Argument{"q", q}.is_real();
  const DType dtype = float8_cache && is_float8(k.tensor) && size_of(q.dtype) == 2 ? k.tensor.dtype : q.dtype;
  k.has_type(dtype), v.has_type(dtype);
}

void check_head_dims(const Tensor& q, const Argument& v) {
  const auto check = [](const Argument& input, int most) {
    const int64_t dim = input.tensor.shape[3];
    require(1 <= dim && dim <= most, input.name, " has head dim ", dim, ", but it must be from 1 to ", most,
            "; tensors are ", kAxes);
  };
  check({"q", q}, kMaxDim), check(v, kMaxValueDim);
}

Descales check_descales(const AttentionInputs& inputs, const planning::Shape& shape, const AttentionOptions& options) {
  const auto check = [&](std::string_view name, const OptionalTensor& scale, const Tensor& input) {
    require(!scale || is_float8(input), name, " is for an 8-bit input, but that has type ", input.dtype, "; use scale");
    return Descales::checked(name, scale, shape.batch, shape.kv_heads, input.device);
  };
  require(!options.fp8_probs || is_float8(inputs.k), "fp8_probs is for 8-bit inputs, but k has type ", inputs.k.dtype,
          "; leave it out");
  return {check("q_scale", options.q_scale, inputs.q), check("k_scale", options.k_scale, inputs.k),
          check("v_scale", options.v_scale, inputs.v)};
}

void check_outputs(const AttentionInputs& inputs, const AttentionOutputs& outputs, std::string_view prefix) {
  const Tensor& q = inputs.q;
  Argument{prefix.empty() ? "out" : "d_out", outputs.out}
      .has_type(is_float8(q) ? DType::kBFloat16 : q.dtype)
      .is_on(q.device)
      .has_shape({q.shape[0], q.shape[1], q.shape[2], inputs.v.shape[3]});
  if (!outputs.lse) return;
  Argument{prefix.empty() ? "lse" : "d_lse", *outputs.lse}
      .has_type(DType::kFloat32)
      .is_on(q.device)
      .has_shape(q.sizes().first(3));
}

void check_results(const AttentionInputs& inputs, const AttentionOutputs& outputs) {
  check_outputs(inputs, outputs, "");
  const void* out = Argument{"out", outputs.out}.is_writable().tensor.data;
  require(outputs.out.elements() == 0 || (out != inputs.q.data && out != inputs.k.data && out != inputs.v.data),
          "out shares its memory with q, k or v; give it its own");
  if (outputs.lse) Argument{"lse", *outputs.lse}.is_writable();
  if (!outputs.max_score) return;
  Argument{"max_score", *outputs.max_score}
      .has_type(DType::kFloat32)
      .is_on(inputs.q.device)
      .has_shape(inputs.q.sizes().first(3))
      .is_writable();
}

void check_gradients(const AttentionInputs& inputs, const AttentionGradients& gradients,
                     const AttentionOptions& options) {
  const auto check = [&](std::string_view name, const Tensor& gradient, const Tensor& input, DType dtype) {
    Argument{name, gradient}.has_type(dtype).is_on(inputs.q.device).has_shape(input.sizes()).is_writable();
  };
  const auto check_option = [&](std::string_view name, const OptionalTensor& gradient, const OptionalTensor& option) {
    require(!gradient || option, name, " is given, but the option that it is the gradient of is not");
    if (gradient && option) check(name, *gradient, *option, DType::kFloat32);
  };
  require<TypeError>(!is_float8(inputs.q), "q has type ", inputs.q.dtype, ", which has no gradients; train in 16 bits");
  check("dq", gradients.q, inputs.q, inputs.q.dtype);
  check("dk", gradients.k, inputs.k, inputs.q.dtype);
  check("dv", gradients.v, inputs.v, inputs.q.dtype);
  require(gradients.k.elements() == 0 || gradients.v.data != gradients.k.data ||
              (aliases(gradients.v, gradients.k) && aliases(inputs.v, inputs.k) && inputs.k.shape[3] > kMaxTiledDim),
          "dv shares its memory with dk, which it may only where v is the first columns of a k that has over ",
          kMaxTiledDim);
  check_option("d_bias", gradients.bias, options.bias);
  check_option("d_relative_bias", gradients.relative_bias, options.relative_bias);
  check_option("d_sinks", gradients.sinks, options.sinks);
}

AttentionParams make_unmasked_params(const planning::Shape& shape, const Tensor& q, const AttentionOptions& options) {
  return {shape, {}, make_score_options(shape, q, options), make_dropout(options, q.device), options.allow_tf32};
}

bool must_gather(const Target& target, const AttentionInputs& inputs, const AttentionParams& attn) {
  return target.only_gathers() || max(inputs.k.shape[3], inputs.v.shape[3]) > kMaxTiledDim ||
         attn.score_options.q_positions;
}

PlannedCall plan_call(Executor& executor, const planning::Shape& shape, const AttentionInputs& inputs,
                      const AttentionOptions& options, const Target& target, bool may_permute) {
  PlannedCall call{make_unmasked_params(shape, inputs.q, options)};
  const bool gathers = must_gather(target, inputs, call.attn);
  const planning::TokenOrder order =
      may_permute && !gathers && !call.attn.uses_positions() ? target.token_order() : planning::TokenOrder::kGiven;
  if (const auto* plan = std::get_if<Plan>(&options.mask)) {
    require(!options.kv_lengths, "kv_lengths cannot be given with a plan, which is a snapshot; give it to plan()");
    require(!plan->layout().has_q_offsets, "mask is a plan for requests with q_offsets; give it to paged_attention");
    call.use(*plan, executor.device(), order);
  } else {
    call.plan(executor, planning::lower_around_lists(std::get<Mask>(options.mask), shape, {options.kv_lengths}), order);
  }
  if (!call.lists && gathers) call.lists = planning::without_lists(call.attn.plan, shape.kv_len);
  return call;
}

void PlannedCall::use(const Plan& given, Device device, planning::TokenOrder order) {
  check_plan(given, attn.shape, device);
  attn.plan = given.layout().divide(given.storage(), order).view, mask_heads = attn.plan.heads;
  if (given.layout().lists) follow(given.layout().lists->view(given.storage()));
}

void PlannedCall::plan(Executor& executor, const planning::LoweredMask& lowered, planning::TokenOrder order) {
  planning::check_device(lowered, executor.device());
  attn.plan = planning::plan_for_call(executor, lowered, order), mask_heads = attn.plan.heads;
  if (lowered.lists)
    follow(
        lowered.lists->map([&](const planning::LoweredMask& part) { return planning::plan_for_call(executor, part); }));
}

void PlannedCall::follow(const planning::PlannedLists& planned) {
  lists = planned;
  if (planned.is_bounded) attn.plan = planned.within;
}

gather::Call PlannedCall::gathered(const AttentionInputs& inputs, const Descales& descales) const {
  const planning::PlannedLists own = lists ? *lists : planning::without_lists(attn.plan, attn.shape.kv_len);
  const int batch = attn.shape.batch;
  return {attn,     own,      mask_heads, {batch, own.within.bands, {}}, {{}, batch, attn.shape.kv_len}, descales,
          inputs.q, inputs.k, inputs.v};
}

bool fills_mask_tiles(const planning::PlannedLists& planned) {
  return planned.lists.q_size % kMaskTile == 0 && planned.lists.kv_size % kMaskTile == 0 &&
         !planned.within.is_planned() && !(planned.beside && planned.beside->is_planned());
}

void PlannedCall::extend_pool(Executor& executor, const Tensor& q) {
  if (!lists) planning::extend_pool(executor, attn.plan, q.elements() * size_of(q.dtype));
}

void PlannedCall::plan_in_tiles(Executor& executor) {
  if (lists) attn.plan = planning::plan_in_tiles(executor, *lists);
  lists.reset();
}

}  // namespace anymask::api
