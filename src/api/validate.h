// Every check of attention's arguments, for all back ends and both languages.
#pragma once

#include "anymask/attention.h"
#include "attention/gather.h"

namespace anymask::api {

/// Checks what a plan depends on: the first three axes, and the device.
planning::Shape check_queries_and_keys(const Tensor& q, const Tensor& k);
planning::Shape check_inputs(const AttentionInputs& inputs);

/// All three have one type; or, if `float8_cache` allows it, `k` and `v` are FP8 under a `q` of 16 bits.
void check_types(const Tensor& q, const Argument& k, const Argument& v, bool float8_cache);
void check_head_dims(const Tensor& q, const Argument& v);

Descales check_descales(const AttentionInputs& inputs, const planning::Shape& shape, const AttentionOptions& options);

/// `prefix` is "" for results and "d_" for their gradients.
void check_outputs(const AttentionInputs& inputs, const AttentionOutputs& outputs, std::string_view prefix);
/// Outputs that are about to be written.
void check_results(const AttentionInputs& inputs, const AttentionOutputs& outputs);
void check_gradients(const AttentionInputs& inputs, const AttentionGradients& gradients,
                     const AttentionOptions& options);

/// Checks the options but for the mask, and gives parameters that have no plan.
AttentionParams make_unmasked_params(const planning::Shape& shape, const Tensor& q, const AttentionOptions& options);
/// A call's options and planned mask. If it has `lists`, it runs on the gather kernels.
struct PlannedCall {
  AttentionParams attn;
  std::optional<planning::PlannedLists> lists;
  int mask_heads;

  /// Takes a plan, once it is checked; or makes one.
  void use(const Plan& given, Device device, planning::TokenOrder order = planning::TokenOrder::kGiven);
  void plan(Executor& executor, const planning::LoweredMask& lowered,
            planning::TokenOrder order = planning::TokenOrder::kGiven);

  /// The inputs have been staged. A mask without lists can be gathered too.
  gather::Call gathered(const AttentionInputs& inputs, const Descales& descales = {}) const;

  /// For the kernels that take mask tiles. It needs no more memory than `q` has.
  void extend_pool(Executor& executor, const Tensor& q);

  /// Plans the lists in mask tiles, for the other kernels.
  void plan_in_tiles(Executor& executor);

 private:
  void follow(const planning::PlannedLists& planned);
};

/// Whether only the gather kernels take this call, whatever its mask.
bool must_gather(const Target& target, const AttentionInputs& inputs, const AttentionParams& attn);

/// Checks the options, and only then plans the mask, if it is not yet a plan. Options that depend on positions keep the
/// tokens in their given order.
PlannedCall plan_call(Executor& executor, const planning::Shape& shape, const AttentionInputs& inputs,
                      const AttentionOptions& options, const Target& target, bool may_permute = false);

/// Whether the lists name whole mask tiles, for whole rows of them. The KV-major backward pass then wastes nothing, and
/// adds half as much to memory as the Q-major one.
bool fills_mask_tiles(const planning::PlannedLists& planned);

/// Throws for whatever `paged_attention` would, so that a caller can know before it appends to the cache.
void check_paged_attention(const Tensor& q, const PagedCache& cache, const AttentionOptions& options,
                           const Context& context);

/// The layout and contents of a new plan.
Plan make_plan(Executor& executor, const planning::LoweredMask& lowered);

/// The named back end, or the fastest that fits. Throws, with each one's reason, if there is none.
Target choose_backend(Backend wanted, const AttentionInputs& inputs);

/// Writes the results of a problem that has no pairs.
void attend_to_nothing(const Executor& executor, const AttentionOutputs& outputs, const OptionalTensor& sinks);

}  // namespace anymask::api
