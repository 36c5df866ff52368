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
  api::check_head_dims(q, {"v_cache", v});
  const int64_t heads = q.shape[1], kv_heads = k.shape[1];
  require(heads * std::max<int64_t>(q.shape[2], requests.batch) <= decode::kMaxRows, "q has ", heads, " heads for ",
          q.shape[2], " tokens and ", requests.batch, " requests, which is too many for one call");
  return {requests.batch, static_cast<int>(heads), static_cast<int>(kv_heads), requests.bands.q_len,
          requests.bands.kv_len};
}

struct PagedCall {
  decode::DecodeParams params;
  /// If there are any, it runs on the gather kernels.
  std::optional<planning::AroundLists<gather::DirectPart>> lists;
  int mask_heads;
};

PagedCall check_call(const Tensor& q, const PagedCache& cache, const AttentionOptions& options) {
  decode::Requests requests = decode::check_requests({"q", q}, cache);
  const planning::Shape shape = check_queries(q, cache, requests);

  require(!options.kv_lengths, "kv_lengths is in the options, but belongs to the cache");
  require(options.dropout_p == 0, "dropout_p is ", options.dropout_p, ", but paged_attention has no dropout");
  const auto* mask = std::get_if<Mask>(&options.mask);
  require(mask != nullptr, "mask is a plan, which is for one pair of lengths; give paged_attention the mask itself");
  decode::DirectMask::check(*mask);
  const planning::LoweredMask lowered = planning::lower_around_lists(*mask, shape, {cache.kv_lengths});
  planning::check_device(lowered, q.device);
  requests.bands = lowered.lists ? lowered.lists->within.bands : lowered.bands;
  PagedCall call{{api::make_unmasked_params(shape, q, options), shape.heads / std::max(shape.kv_heads, 1), requests,
                  decode::page_table_of(cache), api::check_descales({q, cache.k, cache.v}, shape, options),
                  decode::DirectMask(lowered)},
                 {},
                 lowered.heads};
  const auto as_direct = [](const planning::LoweredMask& part) {
    return gather::DirectPart{part.bands, decode::DirectMask(part)};
  };
  const int64_t dim = q.shape[3], value_dim = cache.v.shape[3];
  if (lowered.lists) {
    call.lists = lowered.lists->map(as_direct);
  } else if (max(dim, value_dim) > kMaxTiledDim && (dim != kMaxDim || value_dim != kMaxValueDim)) {
    call.lists = planning::without_lists(as_direct(lowered), shape.kv_len);
  }
  return call;
}

}  // namespace

void api::check_paged_attention(const Tensor& q, const PagedCache& cache, const AttentionOptions& options) {
  const decode::DecodeParams call = check_call(q, cache, options).params;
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
  const auto [call, lists, mask_heads] = check_call(q, cache, options);
  const planning::Shape& shape = call.attn.shape;
  const AttentionInputs inputs{q, cache.k, cache.v};
  api::check_results(inputs, outputs);
  const Target target = api::choose_backend(options.backend, inputs);

  Executor executor(q.device, context);
  if (q.elements() == 0 || shape.batch == 0 || shape.kv_len == 0)
    return api::attend_to_nothing(executor, outputs, options.sinks);
  api::Staging staging(executor, options.bias);
  const Tensor queries = staging.input(q), keys = staging.input(cache.k), values = staging.input(cache.v);
  const Tensor out = staging.output(outputs.out);
  if (lists) {
    gather::attend(
        executor, target,
        {call.attn, *lists, mask_heads, call.requests, call.page_table, call.descales, queries, keys, values}, out,
        View(outputs.lse), options.batch_invariant);
  } else {
    run(executor, target,
        decode::Problem{call, queries, keys, values, out, View(outputs.lse), options.batch_invariant});
  }
  staging.finish();
}

}  // namespace anymask
