// Sums of the attention weights, which are recomputed from the LSE and never held in memory.
#include "anymask/serving.h"
#include "api/staging.h"
#include "api/validate.h"
#include "attention/backward_preprocess.h"
#include "core/copy.h"

namespace anymask {
namespace {

/// Keys stand in for the values, which are not read.
AttentionInputs without_values(const Tensor& q, const Tensor& k) {
  Tensor v = k;
  v.shape[3] = min<int64_t>(k.shape[3], 1);
  return {q, k, v};
}

planning::Shape check_call(std::string_view name, const AttentionInputs& inputs, const Tensor& lse,
                           const AttentionOptions& options) {
  const Tensor& q = Argument{"q", inputs.q}.is_real().tensor;
  const planning::Shape shape = api::check_inputs(inputs);
  api::check_descales(inputs, shape, options);
  Argument{"lse", lse}.has_type(DType::kFloat32).is_on(q.device).has_shape(q.sizes().first(3));
  require(options.dropout_p == 0, "dropout_p is ", options.dropout_p, ", but ", name, " has no dropout");
  return shape;
}

RowStatistics* statistics_of(Executor& executor, const AttentionParams& attn, Tensor q, const Tensor& lse) {
  q.shape[3] = 0;
  const BackwardPreprocess rows = make_preprocess(executor, attn, {q, lse}, {q});
  preprocess_backward(executor, attn, rows);
  return rows.statistics;
}

/// Whether attention follows the lists of a mask or plan, and there are no others.
bool has_one_indices(const std::variant<Mask, Plan>& given, const planning::Shape& shape) {
  if (const auto* plan = std::get_if<Plan>(&given)) return plan->layout().lists && plan->layout().lists->is_alone;
  const planning::LoweredMask lowered = planning::lower_around_lists(std::get<Mask>(given), shape, {});
  return lowered.lists && lowered.lists->is_alone;
}

}  // namespace

void key_weights(const Tensor& q, const Tensor& k, const Tensor& lse, const Tensor& totals,
                 const AttentionOptions& options, const Context& context) {
  const AttentionInputs inputs = without_values(q, k);
  const planning::Shape shape = check_call("key_weights", inputs, lse, options);
  Argument{"totals", totals}
      .has_type(DType::kFloat32)
      .is_on(q.device)
      .has_shape({shape.batch, shape.heads, shape.kv_len})
      .is_writable();
  const Target target = api::choose_backend(options.backend, inputs);
  Executor executor(q.device, context);
  api::PlannedCall call = api::plan_call(executor, shape, inputs, options, target);
  if (q.elements() == 0 || k.elements() == 0) return fill(executor, totals.unsqueeze(3), 0);

  const bool gathers = api::must_gather(target, inputs, call.attn);
  if (!gathers) call.plan_in_tiles(executor);
  api::Staging staging(executor, target, options);
  const Tensor queries = staging.input(q), keys = staging.input(k);
  RowStatistics* statistics = statistics_of(executor, call.attn, q, lse);
  if (gathers) {
    fill(executor, totals.unsqueeze(3), 0);
    return gather::weigh_keys(executor, target, call.gathered(without_values(queries, keys)), statistics, View(totals));
  }
  run(executor, target, RenormaliseProblem{call.attn, queries, keys, statistics, nullptr});
  run(executor, target, KeyWeightsProblem{call.attn, queries, keys, statistics, View(totals)});
}

void index_weights(const Tensor& q, const Tensor& k, const Tensor& lse, const Tensor& sums,
                   const AttentionOptions& options, const Context& context) {
  const AttentionInputs inputs = without_values(q, k);
  const planning::Shape shape = check_call("index_weights", inputs, lse, options);
  require(has_one_indices(options.mask, shape),
          "mask must have one indices, with no ~ or select over it and any tree outside each |");
  Argument{"sums", sums}.has_type(DType::kFloat32).is_on(q.device).is_writable();
  const Target target = api::choose_backend(options.backend, inputs);
  Executor executor(q.device, context);
  const api::PlannedCall call = api::plan_call(executor, shape, inputs, options, target);
  const mask::Lists& lists = call.lists.value().lists;
  const Tensor weights = sums.rank == 3 ? sums.unsqueeze(1) : sums;
  Argument{"sums", weights}.has_shape({lists.batch, lists.heads, lists.rows, lists.entries});
  weights.strides == Tensor(nullptr, weights.dtype, {}, weights.sizes()).strides
      ? executor.zero(weights.data, weights.elements() * sizeof(float))
      : fill(executor, weights, 0);
  if (q.elements() == 0 || k.elements() == 0 || weights.elements() == 0) return;

  api::Staging staging(executor, target, options);
  const AttentionInputs staged = without_values(staging.input(q), staging.input(k));
  gather::weigh_entries(executor, target, call.gathered(staged), statistics_of(executor, call.attn, q, lse),
                        View(weights));
}

}  // namespace anymask
