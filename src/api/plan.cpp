#include "anymask/plan.h"

#include <utility>

#include "api/validate.h"
#include "core/check.h"
#include "plan/planner.h"

namespace anymask {

size_t Plan::bytes() const { return layout_->bytes; }
int Plan::batch() const { return layout_->batch; }

Plan api::make_plan(Executor& executor, const planning::LoweredMask& lowered) {
  planning::check_device(lowered, executor.device());
  auto layout = std::make_shared<const planning::Layout>(planning::make_layout(lowered));
  std::shared_ptr<void> storage = executor.allocate(layout->bytes);
  planning::build(executor, lowered, *layout, storage.get());
  return {std::move(layout), std::move(storage), executor.device()};
}

Plan plan(const Mask& mask, const Tensor& q, const Tensor& k, const OptionalTensor& kv_lengths,
          const Context& context) {
  const planning::LoweredMask lowered =
      planning::lower_around_lists(mask, api::check_queries_and_keys(q, k), {kv_lengths});
  Executor executor(q.device, context);
  return api::make_plan(executor, lowered);
}

void to_dense(const Mask& mask, const Tensor& visible, const Context& context) {
  Argument{"visible", visible}.has_type(DType::kBool).has_rank(4, "[batch, heads, queries, keys]").is_writable();
  planning::Shape shape = api::check_queries_and_keys(visible, visible.transpose(2, 3));
  // There are no keys to say how many heads they have, so a mask with fewer heads is taken to have theirs.
  mask::any_of<mask::Call>(mask, [&](const mask::Call& call) {
    for (const mask::Operand& operand : call.tensors) {
      const bool grouped = 1 < operand.heads && operand.heads < shape.heads && shape.heads % operand.heads == 0;
      if (grouped) shape.kv_heads = static_cast<int>(operand.heads);
    }
    return false;
  });
  const planning::LoweredMask lowered = planning::lower_mask(mask, shape, {});
  planning::check_device(lowered, visible.device);
  Executor executor(visible.device, context);
  planning::expand(executor, planning::plan_for_call(executor, lowered), visible);
}

}  // namespace anymask
