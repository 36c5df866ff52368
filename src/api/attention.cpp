// A call is checked, planned, staged and handed to a back end. Problems with no pairs at all end here.
#include "anymask/attention.h"

#include "api/staging.h"
#include "api/validate.h"
#include "attention/backward_preprocess.h"
#include "core/check.h"
#include "core/copy.h"

namespace anymask {
namespace {

/// Where kernels add the gradient of each score. For repeatable sums, every score gets a place of its own.
class BiasGradient {
 public:
  BiasGradient(Executor& executor, const OptionalTensor& wanted, const planning::Shape& shape, bool deterministic)
      : executor_(executor) {
    if (!wanted) return;
    wanted_ = target_ = Argument{"d_bias", *wanted}.padded_to(4, "");
    const int64_t pairs = int64_t{shape.q_len} * shape.kv_len;
    if (deterministic && wanted_.elements() < pairs * shape.batch * shape.heads) {
      target_ = executor.scratch_tensor(DType::kFloat32, {shape.batch, shape.heads, shape.q_len, shape.kv_len});
    }
    fill(executor, target_, 0);
  }

  View target() const { return View(target_); }

  void finish() const {
    if (target_.data != wanted_.data) sum_to(executor_, wanted_, target_);
  }

 private:
  const Executor& executor_;
  Tensor wanted_, target_;
};

}  // namespace

void api::attend_to_nothing(const Executor& executor, const AttentionOutputs& outputs, const OptionalTensor& sinks) {
  fill(executor, outputs.out, 0);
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
  const api::PlannedCall call = api::plan_call(executor, shape, inputs, options, target.token_order());
  if (q.elements() == 0 || k.elements() == 0) return api::attend_to_nothing(executor, outputs, options.sinks);
  api::Staging staging(executor, options.bias);
  const AttentionInputs staged{staging.input(q), staging.input(k), staging.input(v)};
  const Tensor out = staging.output(outputs.out);
  if (call.lists) {
    gather::attend(executor, target, call.gathered(staged, descales), out, View(outputs.lse), options.batch_invariant);
  } else {
    const ForwardProblem problem{call.attn, staged.q,          staged.k, staged.v,
                                 out,       View(outputs.lse), descales, options.batch_invariant};
    const std::optional<decode::Problem> decode = decode::instead_of(problem);
    decode ? run(executor, target, *decode) : run(executor, target, problem);
  }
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
  api::PlannedCall call = api::plan_call(executor, shape, inputs, options, target.token_order());
  if (call.lists && api::fills_mask_tiles(*call.lists, inputs)) call.plan_in_tiles(executor);
  const AttentionParams& attn = call.attn;
  api::Staging staging(executor, options.bias);
  const Tensor d_out = staging.input(d_outputs.out);
  const BackwardPreprocess rows =
      make_preprocess(executor, attn, {staging.input(outputs.out), outputs.lse}, {d_out, d_outputs.lse});
  const BiasGradient d_bias(executor, gradients.bias, shape, options.deterministic);
  if (q.elements() == 0 || k.elements() == 0) {
    preprocess_backward(executor, attn, rows);
    for (const Tensor& gradient : {gradients.q, gradients.k, gradients.v}) fill(executor, gradient, 0);
  } else if (call.lists) {
    preprocess_backward(executor, attn, rows);
    const AttentionInputs staged{staging.input(q), staging.input(k), staging.input(v)};
    const OptionalTensor dv = gradients.v.data == gradients.k.data ? OptionalTensor() : staging.output(gradients.v);
    gather::attend_backward(
        executor, target, call.gathered(staged), rows.statistics,
        {d_out, staging.output(gradients.q), staging.output(gradients.k), dv, d_bias.target(), options.deterministic});
  } else {
    run(executor, target,
        BackwardProblem{attn, staging.input(q), staging.input(k), staging.input(v), d_out, staging.output(gradients.q),
                        staging.output(gradients.k), staging.output(gradients.v), rows, d_bias.target(),
                        options.deterministic});
  }
  if (gradients.sinks) sink_gradients(executor, attn, rows.statistics, *gradients.sinks);
  staging.finish();
  d_bias.finish();
}

}  // namespace anymask
