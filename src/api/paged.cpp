// A paged call runs on the decode kernels if they can work its mask out as they go, with long prefill on the forward
// kernel beside them. Any other mask runs on the gather kernels, which load only the visible keys;
// but a large tree hides no pages, and runs on the forward kernel too.
#include <algorithm>

#include "api/staging.h"
#include "api/validate.h"
#include "attention/shared_prefix.h"
#include "core/copy.h"
#include "plan/planner.h"

namespace anymask {
namespace {

planning::Shape check_queries(const Tensor& q, const PagedCache& cache, const decode::Requests& requests) {
  api::check_types(q, {"k_cache", cache.k}, {"v_cache", cache.v}, true);
  require(cache.k.shape[3] == q.shape[3], "k_cache has head dim ", cache.k.shape[3], ", but must have q's, ",
          q.shape[3]);
  api::check_head_dims(q, {"v_cache", cache.v});
  const int64_t heads = q.shape[1], kv_heads = cache.k.shape[1];
  require(heads * std::max<int64_t>(q.shape[0] * q.shape[2], requests.batch) <= decode::kMaxRows, "q has ", heads,
          " heads for ", q.shape[2], " tokens and ", requests.batch, " requests, which is too many for one call");
  return {requests.batch, static_cast<int>(heads), static_cast<int>(kv_heads), requests.bands.q_len,
          requests.bands.kv_len};
}

class PagedCall {
 public:
  /// Checks all but the mask.
  PagedCall(Executor& executor, const Tensor& q, const PagedCache& cache, const AttentionOptions& options)
      : executor_(executor), options_(options), cache_(decode::check_cache(executor, {"q", q}, cache)) {
    const planning::Shape shape = check_queries(q, cache, cache_.requests);
    require(!options.kv_lengths, "kv_lengths is in the options, but belongs to the cache");
    require(options.dropout_p == 0, "dropout_p is ", options.dropout_p, ", but paged_attention has no dropout");
    require(!options.q_positions, "q_positions is given, but in paged_attention a position is a place in the request");
    params_.attn = api::make_unmasked_params(shape, q, options), params_.group = params_.attn.group();
    params_.requests = cache_.requests, params_.page_table = cache_.page_table;
    params_.descales = api::check_descales({q, cache.k, cache.v}, shape, options);
  }

  const decode::DecodeParams& params() const { return params_; }
  bool gathers() const { return lists_.has_value(); }
  planning::LoweredMask lower(const Mask& mask) const {
    return planning::lower_around_lists(mask, params_.attn.shape, cache_.lengths);
  }

  void set_mask(const Mask& mask) {
    const planning::LoweredMask lowered = lower(mask);
    const std::optional<mask::Blocks> flags = has_few_tokens() ? decode::only_flags(lowered) : std::nullopt;
    if (!flags && !decode::DirectMask::takes(lowered)) {
      api::PlannedCall planned{params_.attn};
      planned.plan(executor_, lowered);
      return follow(planned, planning::make_layout(lowered));
    }
    planning::check_device(lowered, executor_.device());
    params_.requests.bands = lowered.lists ? lowered.lists->within.bands : lowered.bands;
    mask_heads_ = lowered.heads;
    if (flags) {
      lists_ = planning::without_lists(gather::DirectPart{lowered.bands, {}, *flags}, params_.attn.shape.kv_len);
    } else if (!lowered.terms.empty()) {
      params_.direct_mask = decode::DirectMask(lowered);
    }
    if (lowered.lists) {
      lists_ = lowered.lists->map(
          [](const planning::LoweredMask& part) { return gather::DirectPart{part.bands, decode::DirectMask(part)}; });
    }
  }

  void set_mask(const Plan& plan) {
    require(plan.layout().has_kv_lengths && plan.layout().has_q_offsets == cache_.lengths.q_offsets.has_value(),
            "mask is a plan that was not made for these requests; make it with plan_paged");
    api::PlannedCall planned{params_.attn};
    planned.use(plan, executor_.device());
    if (planned.lists || planned.attn.plan.is_planned()) return follow(planned, plan.layout());
    take_band(params_.requests, planned.attn.plan);
  }

  /// Makes it the call in which all tokens, as one request, see the first request's first keys.
  void look_at_prefix(int tokens, int keys) {
    planning::Shape& shape = params_.attn.shape;
    shape.batch = 1, shape.q_len = tokens, shape.kv_len = keys;
    params_.requests = {1, {tokens, keys}, {}}, params_.direct_mask = {}, params_.attn.score_options.sinks = {};
    lists_.reset(), without_gaps_.reset(), mask_heads_ = 1;
  }

  /// The inputs have been staged.
  void attend(const Target& target, const AttentionInputs& inputs, const Tensor& out, const View& lse) const {
    const int64_t dim = inputs.k.shape[3], value_dim = inputs.v.shape[3];
    const bool is_mla = dim == kMaxDim && value_dim == kMaxValueDim;
    decode::Problem problem{params_,           inputs.q, inputs.k, inputs.v, out, lse, options_.batch_invariant,
                            options_.fp8_probs};
    const bool must_gather = target.only_gathers() || (api::must_gather(target, inputs, params_.attn) && !is_mla);
    if (without_gaps_ && !must_gather && !params_.requests.q_offsets && prefill_in_tiles(target, problem)) return;
    if (lists_ || must_gather)
      return gather::attend(executor_, target, gathered(inputs), out, lse, options_.batch_invariant);
    if (const Kernel* prefill = choose_prefill(target, problem)) {
      run(executor_, target, *prefill, problem);
      if (!problem.call.requests.q_offsets) return;
    }
    run(executor_, target, problem);
  }

  gather::Call gathered(const AttentionInputs& inputs) const {
    const auto whole = [&] {
      return planning::without_lists(gather::DirectPart{params_.requests.bands, params_.direct_mask},
                                     params_.attn.shape.kv_len);
    };
    return {params_.attn,
            lists_ ? *lists_ : whole(),
            mask_heads_,
            params_.requests,
            params_.page_table,
            params_.descales,
            inputs.q,
            inputs.k,
            inputs.v};
  }

 private:
  /// Whether it is quicker for each token to read a mask's flags than to plan them once for all.
  bool has_few_tokens() const {
    constexpr int64_t kFew = 8;
    return params_.attn.shape.q_len <= kFew * (params_.requests.q_offsets ? params_.requests.batch : 1);
  }

  static void take_band(decode::Requests& requests, const planning::PlanView& plan) {
    requests.bands.window = plan.bands.window, requests.bands.limits = plan.bands.limits;
  }

  /// Returns whether the requests are long enough for that.
  bool prefill_in_tiles(const Target& target, decode::Problem problem) const {
    take_band(problem.call.requests, without_gaps_.value());
    const Kernel* prefill = choose_prefill(target, problem);
    problem.call.attn.plan = without_gaps_.value();
    if (prefill != nullptr) run(executor_, target, *prefill, problem);
    return prefill != nullptr;
  }

  void follow(const api::PlannedCall& planned, const planning::Layout& layout) {
    if (layout.has_no_gaps) without_gaps_ = planned.attn.plan;
    lists_ = planned.lists ? *planned.lists : planning::without_lists(planned.attn.plan, params_.attn.shape.kv_len);
    mask_heads_ = planned.mask_heads;
  }

  Executor& executor_;
  const AttentionOptions& options_;
  decode::CheckedCache cache_;
  decode::DecodeParams params_{};
  /// If there are any, it runs on the gather kernels.
  std::optional<gather::ListedMask> lists_;
  std::optional<planning::PlanView> without_gaps_;
  int mask_heads_ = 1;
};

/// The mask among the keys after a shared prefix.
Mask after_prefix(const PagedCall& call, int64_t keys, const AttentionOutputs& outputs,
                  const AttentionOptions& options) {
  const decode::DecodeParams& params = call.params();
  require(0 < keys && keys <= params.attn.shape.kv_len, "shared_prefix is ", keys, ", but must be from 0 to the ",
          params.attn.shape.kv_len, " keys that the table has room for");
  const Mask* mask = std::get_if<Mask>(&options.mask);
  require(mask != nullptr, "shared_prefix is given with a plan; give the mask itself");
  const planning::LoweredMask lowered = call.lower(*mask);
  const planning::Bands& band = lowered.bands;
  const auto is_tree = [](const planning::LoweredTerm& term) {
    return std::holds_alternative<mask::Tree>(term.kind) && !term.instruction.negated;
  };
  require(!lowered.lists && lowered.spaces.empty() && std::ranges::all_of(lowered.terms, is_tree) &&
              band.window.left == mask::Window::kUnbounded && !band.window.top_left && band.limits.keys >= keys &&
              !band.limits.keys_by_entry,
          "shared_prefix is given, but mask is ", *mask,
          ", which may hide some of it; it takes causal, a tree, or no mask");
  require(!params.attn.uses_positions() && !outputs.max_score,
          "shared_prefix cannot be given with a bias, alibi_slopes or the largest scores");
  for (const View& scale : {params.descales.q, params.descales.k, params.descales.v})
    require(scale.strides[0] == 0, "shared_prefix is given, but a scale differs between requests; give one for all");
  for (int n = 0; lowered.operands[0].tensor.device.is_cpu() && n < params.requests.batch; ++n) {
    const decode::Request own = params.requests.at(n);
    require(own.kv_len == 0 || own.kv_len - own.q_len >= keys, "shared_prefix is ", keys, ", but request ", n,
            " has only ", own.kv_len - own.q_len, " keys before its new tokens");
  }
  return *mask & ~masks::prefix(keys);
}

}  // namespace

Plan plan_paged(const Mask& mask, const Tensor& q, const PagedCache& cache, const Context& context) {
  Executor executor(q.device, context);
  const AttentionOptions options;
  return api::make_plan(executor, PagedCall(executor, q, cache, options).lower(mask));
}

void api::check_paged_attention(const Tensor& q, const PagedCache& cache, const AttentionOptions& options,
                                const Context& context) {
  Executor executor(q.device, context);
  PagedCall call(executor, q, cache, options);
  choose_backend(options.backend, {q, cache.k, cache.v});
  std::visit([&](const auto& mask) { call.set_mask(mask); }, options.mask);
  const decode::DecodeParams& params = call.params();
  for (int n = 0; q.device.is_cpu() && !call.gathers() && q.elements() > 0 && n < params.requests.batch; ++n) {
    const decode::Request request = params.requests.at(n);
    if (request.q_len == 0) continue;
    const decode::KeyBounds bounds = params.bounds({request, 0, {0, request.q_len * params.group}});
    for (int key = bounds.outer.begin; key < bounds.outer.end; ++key) {
      if (bounds.contains(key) && !params.page_table.find(n, key).exists()) params.page_table.refuse(n, key);
    }
  }
}

void paged_attention(const Tensor& q, const PagedCache& cache, const AttentionOutputs& outputs,
                     const AttentionOptions& options, const Context& context) {
  Executor executor(q.device, context);
  PagedCall call(executor, q, cache, options);
  api::check_results({q, cache.k, cache.v}, outputs);
  const Target target = api::choose_backend(options.backend, {q, cache.k, cache.v});
  if (cache.shared_prefix != 0) {
    call.set_mask(after_prefix(call, cache.shared_prefix, outputs, options));
  } else {
    std::visit([&](const auto& mask) { call.set_mask(mask); }, options.mask);
  }
  const decode::Requests requests = call.params().requests;
  if (q.elements() == 0 || requests.batch == 0 || requests.bands.kv_len == 0)
    return api::attend_to_nothing(executor, outputs, options.sinks);

  api::Staging staging(executor, target, options);
  const AttentionInputs staged{staging.input(q), staging.input(cache.k), staging.input(cache.v)};
  const Tensor out = staging.output(outputs.out);
  if (cache.shared_prefix != 0) {
    const decode::SharedPrefix parts(executor, staged.q, out, outputs.lse);
    call.attend(target, staged, out, View(parts.own_lse));
    call.look_at_prefix(static_cast<int>(parts.q.shape[2]), static_cast<int>(cache.shared_prefix));
    call.attend(target, {parts.q, staged.k, staged.v}, parts.out, View(parts.lse));
    parts.merge_into(executor, requests, out);
  } else {
    call.attend(target, staged, out, View(outputs.lse));
  }
  if (outputs.max_score) {
    fill(executor, outputs.max_score->unsqueeze(3), -kInfinity);
    gather::find_max_scores(executor, target, call.gathered(staged), View(outputs.max_score));
  }
  staging.finish();
}

}  // namespace anymask
