// Attention over a paged cache, and what goes with it.
#pragma once

#include "anymask/attention.h"

namespace anymask {

/// A cache, and the requests of one step.
struct PagedCache {
  /// [pages, Hkv, page size, dim] with any strides. For latent attention, `v` is a view of `k`'s first columns.
  Tensor k, v;
  /// [B, most pages]
  Tensor page_table;
  /// [B]: each request's keys, its new tokens included.
  Tensor kv_lengths;
  /// [B + 1]: where each request's new tokens are, in tensors that are then [1, heads, all tokens, dim].
  OptionalTensor q_offsets = {};
  /// [B + 1]. If it is given, the table is in CSR form: `page_table` lists the pages of all requests, these say where
  /// each one's begin, and `kv_lengths` counts only the keys in each last page.
  OptionalTensor page_offsets = {};
  /// In CSR form, the most pages that a request has. By default it is all that are listed.
  std::optional<int64_t> max_pages = {};
  /// So many keys begin every request, and lie in the first request's pages. They are then read once for all. The mask
  /// must show them to every query: it may be causal or a tree.
  int64_t shared_prefix = 0;
};

/// The result is that of `attention` with `kv_lengths` on the gathered pages, so a mask's tensors for keys cover all
/// the table's room. With `q_offsets`, those for queries have a row for each of q's. There is no dropout.
void paged_attention(const Tensor& q, const PagedCache& cache, const AttentionOutputs& outputs,
                     const AttentionOptions& options = {}, const Context& context = {});

/// Plans a mask once for all the layers of a step. The data of `q` and of the caches is not read.
Plan plan_paged(const Mask& mask, const Tensor& q, const PagedCache& cache, const Context& context = {});

/// New tokens, [B, Hkv, Lq, dim]. `v` is left out where the values are a view of the keys.
struct NewTokens {
  Tensor k;
  OptionalTensor v = {};
  /// For an 8-bit cache, which stores each element divided by its scale. They broadcast to [B, Hkv].
  OptionalTensor k_scale = {}, v_scale = {};
};

/// Writes the tokens to the last places of each request. One with a length of 0 is left out.
void append_to_cache(const NewTokens& tokens, const PagedCache& cache, const Context& context = {});

/// Writes each token to its place in `slots`, [B, Lq]: its page times the page size, plus its row; or -1 to leave it
/// out.
void append_to_slots(const NewTokens& tokens, const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots,
                     const Context& context = {});

/// Writes each key's sum of weights over all queries into `totals`, float32 [B, H, Lk]. `lse` and `options` are those
/// of the attention call.
void key_weights(const Tensor& q, const Tensor& k, const Tensor& lse, const Tensor& totals,
                 const AttentionOptions& options = {}, const Context& context = {});

/// For a mask with one `indices`, writes into `sums`, float32 in the shape of `chosen`, the sum of the weights of all
/// pairs that each entry lists. An ignored entry gets 0, and so do all but the first of several equal entries.
void index_weights(const Tensor& q, const Tensor& k, const Tensor& lse, const Tensor& sums,
                   const AttentionOptions& options = {}, const Context& context = {});

}  // namespace anymask
