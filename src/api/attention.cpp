// A call is checked, planned, staged and handed to a back end. Problems with no pairs at all end here.
#include "anymask/attention.h"

#include "api/bias_sums.h"
#include "api/staging.h"
#include "api/validate.h"
#include "attention/backward_preprocess.h"
#include "core/check.h"
#include "core/copy.h"

namespace anymask {

void api::attend_to_nothing(const Executor& executor, const AttentionOutputs& outputs, const OptionalTensor& sinks) {
  fill(executor, outputs.out, 0);
  if (outputs.max_score) fill(executor, outputs.max_score->unsqueeze(3), -kInfinity);
  if (!outputs.lse) return;
  const Tensor lse = outputs.lse->unsqueeze(3);
  sinks ? copy(executor, lse, sinks->unsqueeze(0).unsqueeze(2).unsqueeze(3)) : fill(executor, lse, -kInfinity);
}

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs, const AttentionOptions& options,
               const Context& context) {
  const auto& [q, k, v] = inputs;
  const planning::Shape shape = api::check_inputs(inputs);
  api::check_results(inputs, outputs);
  const Descales descales = api::check_descales(inputs, shape, options);
  const Target target = api::choose_backend(options.backend, inputs);

  Executor executor(q.device, context);
  api::PlannedCall call = api::plan_call(executor, shape, inputs, options, target, !outputs.max_score);
  if (q.elements() == 0 || k.elements() == 0) return api::attend_to_nothing(executor, outputs, options.sinks);
  call.extend_pool(executor, q);
  api::Staging staging(executor, target, options);
  const AttentionInputs staged{staging.input(q), staging.input(k), staging.input(v)};
  const Tensor out = staging.output(outputs.out);
  const View lse(outputs.lse), max_score(outputs.max_score);
  if (outputs.max_score) fill(executor, outputs.max_score->unsqueeze(3), -kInfinity);
  bool has_max_score = !max_score;
  const ForwardProblem problem{
      call.attn, staged.q,         staged.k, staged.v, out, lse, descales, options.batch_invariant,
      max_score, options.fp8_probs};
  if (call.lists) {
    gather::attend(executor, target, call.gathered(staged, descales), out, lse, options.batch_invariant);
  } else if (const std::optional<decode::Problem> decode = decode::instead_of(problem)) {
    run(executor, target, *decode);
  } else {
    const Kernel& kernel = choose_variant<ForwardProblem>(target, signature_of(problem));
    run(executor, target, kernel, problem);
    has_max_score |= (kernel.takes.traits & kWantsMax) != 0;
  }
  if (!has_max_score) gather::find_max_scores(executor, target, call.gathered(staged, descales), max_score);
  staging.finish();
}

void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                        const AttentionOutputs& d_outputs, const AttentionGradients& gradients,
                        const AttentionOptions& options, const Context& context) {
  const auto& [q, k, v] = inputs;
  const planning::Shape shape = api::check_inputs(inputs);
  require(outputs.lse.has_value(), "lse is missing; the backward pass needs the one that the forward pass gave");
  api::check_outputs(inputs, outputs, "");
  api::check_outputs(inputs, d_outputs, "d_");
  api::check_gradients(inputs, gradients, options);
  api::check_descales(inputs, shape, options);
  const Target target = api::choose_backend(options.backend, inputs);

  Executor executor(q.device, context);
  api::PlannedCall call = api::plan_call(executor, shape, inputs, options, target, true);
  if (call.lists && !api::must_gather(target, inputs, call.attn) && api::fills_mask_tiles(*call.lists))
    call.plan_in_tiles(executor);
  call.extend_pool(executor, q);
  const AttentionParams& attn = call.attn;
  api::Staging staging(executor, target, options);
  const Tensor d_out = staging.input(d_outputs.out);
  const BackwardPreprocess rows =
      make_preprocess(executor, attn, {staging.input(outputs.out), outputs.lse}, {d_out, d_outputs.lse});
  const AttentionInputs staged{staging.input(q), staging.input(k), staging.input(v)};
  const bool has_pairs = q.elements() > 0 && k.elements() > 0;
  const Tensor dq = staging.output(gradients.q), dk = staging.output(gradients.k);
  const OptionalTensor dv =
      has_pairs && gradients.v.data == gradients.k.data ? OptionalTensor() : staging.output(gradients.v);
  api::sum_bias_gradients(executor, attn, gradients, options.deterministic, [&](const BiasGradients& d_biases) {
    if (has_pairs && !call.lists) {
      return run(executor, target,
                 BackwardProblem{attn, staged.q, staged.k, staged.v, d_out, dq, dk, dv.value(), rows, d_biases,
                                 options.deterministic});
    }
    preprocess_backward(executor, attn, rows);
    if (has_pairs) {
      return gather::attend_backward(executor, target, call.gathered(staged), rows.statistics,
                                     {d_out, dq, dk, dv, d_biases, options.deterministic});
    }
    for (const Tensor& gradient : {dq, dk, dv.value()}) fill(executor, gradient, 0);
  });
  if (gradients.sinks) sink_gradients(executor, attn, rows.statistics, *gradients.sinks);
  staging.finish();
}

}  // namespace anymask
