// A call is checked, planned, staged and handed to a back end. Problems with no pairs at all end here.
#include "anymask/attention.h"

#include "api/dispatch.h"
#include "api/staging.h"
#include "api/validate.h"
#include "backends/row_statistics.h"
#include "core/check.h"
#include "core/copy.h"

namespace anymask {
namespace {

void attend_to_nothing(const Executor& executor, const AttentionOutputs& outputs, const OptionalTensor& sinks) {
  fill(executor, outputs.out, 0);
  if (!outputs.lse) return;
  const Tensor lse = outputs.lse->unsqueeze(3);
  sinks ? copy(executor, lse, sinks->unsqueeze(0).unsqueeze(2).unsqueeze(3)) : fill(executor, lse, -kInfinity);
}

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

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs, const AttentionOptions& options,
               const Context& context) {
  const auto& [q, k, v] = inputs;
  const planning::Shape shape = api::check_inputs(inputs);
  api::check_outputs(inputs, outputs, "");
  const void* out = Argument{"out", outputs.out}.is_writable().tensor.data;
  require(outputs.out.elements() == 0 || (out != q.data && out != k.data && out != v.data),
          "out shares its memory with q, k or v; give it its own");
  if (outputs.lse) Argument{"lse", *outputs.lse}.is_writable();
  const Implementation& backend = api::choose_backend(options.backend, inputs);

  Executor executor(q.device, context);
  const Setting setting = api::make_setting(executor, shape, q.shape[3], options);
  if (q.elements() == 0 || k.elements() == 0) return attend_to_nothing(executor, outputs, options.sinks);
  api::Staging staging(executor);
  backend.forward(executor, {setting, staging.input(q), staging.input(k), staging.input(v), staging.output(outputs.out),
                             View(outputs.lse)});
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
  const Implementation& backend = api::choose_backend(options.backend, inputs);

  Executor executor(q.device, context);
  const Setting setting = api::make_setting(executor, shape, q.shape[3], options);
  api::Staging staging(executor);
  const Tensor d_out = staging.input(d_outputs.out);
  const RowStatistics* statistics =
      measure_rows(executor, setting, {staging.input(outputs.out), outputs.lse}, {d_out, d_outputs.lse});
  if (gradients.sinks) sink_gradients(executor, setting, statistics, *gradients.sinks);
  const BiasGradient d_bias(executor, gradients.bias, shape, options.deterministic);
  if (q.elements() == 0 || k.elements() == 0) {
    for (const Tensor& gradient : {gradients.q, gradients.k, gradients.v}) fill(executor, gradient, 0);
    return;
  }
  backend.backward(executor, {setting, staging.input(q), staging.input(k), staging.input(v), d_out,
                              staging.output(gradients.q), staging.output(gradients.k), staging.output(gradients.v),
                              statistics, d_bias.target(), options.deterministic});
  staging.finish();
  d_bias.finish();
}

}  // namespace anymask
