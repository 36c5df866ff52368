#include <algorithm>

#include "api/staging.h"
#include "api/validate.h"
#include "plan/planner.h"

namespace anymask {
namespace {

planning::Shape check_queries(const Tensor& q, const PagedCache& cache, const decode::Requests& requests) {
  const auto& [k, v, table, lengths, offsets] = cache;
  api::check_types(q, {"k_cache", k}, {"v_cache", v}, true);
  require(k.shape[3] == q.shape[3], "k_cache has head dim ", k.shape[3], ", but must have q's, ", q.shape[3]);
  if (q.shape[3] != decode::kMlaDim || v.shape[3] != decode::kMlaValueDim) {
    constexpr std::string_view kHint = "latent attention has 576 with 512";
    api::check_head_dim({"q", q}, kHint), api::check_head_dim({"v_cache", v}, kHint);
  }
  const int64_t heads = q.shape[1], kv_heads = k.shape[1];
  require(heads * std::max<int64_t>(q.shape[2], requests.batch) <= decode::kMaxRows, "q has ", heads, " heads for ",
          q.shape[2], " tokens and ", requests.batch, " requests, which is too many for one call");
  return {requests.batch, static_cast<int>(heads), static_cast<int>(kv_heads), requests.bands.q_len,
          requests.bands.kv_len};
}

decode::DecodeParams check_call(const Tensor& q, const PagedCache& cache, const AttentionOptions& options) {
  decode::Requests requests = decode::check_requests({"q", q}, cache);
  const planning::Shape shape = check_queries(q, cache, requests);

  require(!options.kv_lengths, "kv_lengths is in the options, but belongs to the cache");
  require(options.dropout_p == 0, "dropout_p is ", options.dropout_p, ", but paged_attention has no dropout");
  const auto* mask = std::get_if<Mask>(&options.mask);
  require(mask != nullptr, "mask is a plan, which is for one pair of lengths; give paged_attention the mask itself");
  decode::DirectMask::check(*mask);
  const planning::LoweredMask lowered = planning::lower_mask(*mask, shape, cache.kv_lengths);
  planning::check_device(lowered, q.device);
  requests.bands = lowered.bands;
  return {api::make_unmasked_params(shape, q, options),
          shape.heads / std::max(shape.kv_heads, 1),
          requests,
          decode::page_table_of(cache),
          api::check_descales({q, cache.k, cache.v}, shape, options),
          decode::DirectMask(lowered)};
}

}  // namespace

void api::check_paged_attention(const Tensor& q, const PagedCache& cache, const AttentionOptions& options) {
  const decode::DecodeParams call = check_call(q, cache, options);
  choose_backend(options.backend, {q, cache.k, cache.v});
  for (int n = 0; q.device.is_cpu() && q.elements() > 0 && n < call.requests.batch; ++n) {
    const decode::Request request = call.requests.at(n);
    if (request.q_len == 0) continue;
    const decode::KeyBounds bounds = call.bounds({request, 0, {0, request.q_len * call.group}});
    for (int key = bounds.outer.begin; key < bounds.outer.end; ++key) {
      if (bounds.contains(key) && !call.page_table.find(n, key).exists()) call.page_table.refuse(n, key);
    }
  }
}

void paged_attention(const Tensor& q, const PagedCache& cache, const AttentionOutputs& outputs,
                     const AttentionOptions& options, const Context& context) {
  const decode::DecodeParams call = check_call(q, cache, options);
  const planning::Shape& shape = call.attn.shape;
  const AttentionInputs inputs{q, cache.k, cache.v};
  api::check_results(inputs, outputs);
  const Target target = api::choose_backend(options.backend, inputs);

  Executor executor(q.device, context);
  if (q.elements() == 0 || shape.batch == 0 || shape.kv_len == 0)
    return api::attend_to_nothing(executor, outputs, options.sinks);
  api::Staging staging(executor, options.bias);
  run(executor, target,
      decode::Problem{call, staging.input(q), staging.input(cache.k), staging.input(cache.v),
                      staging.output(outputs.out), View(outputs.lse), options.batch_invariant});
  staging.finish();
}

}  // namespace anymask
