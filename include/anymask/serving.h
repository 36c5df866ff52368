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
};

/// The mask may combine causal, the windows, chunked, prefix, tree and one indices. There is no dropout.
void paged_attention(const Tensor& q, const PagedCache& cache, const AttentionOutputs& outputs,
                     const AttentionOptions& options = {}, const Context& context = {});

/// New tokens, [B, Hkv, Lq, dim]. `v` is left out where the values are a view of the keys.
struct NewTokens {
  Tensor k;
  OptionalTensor v = {};
  /// For an 8-bit cache, which stores each element divided by its scale. They broadcast to [B, Hkv].
  OptionalTensor k_scale = {}, v_scale = {};
};

/// Writes the tokens to the last places of each request. One with a length of 0 is left out.
void append_to_cache(const NewTokens& tokens, const PagedCache& cache, const Context& context = {});

/// Writes each key's sum of weights over all queries into `totals`, float32 [B, H, Lk]. `lse` and `options` are those
/// of the attention call.
void key_weights(const Tensor& q, const Tensor& k, const Tensor& lse, const Tensor& totals,
                 const AttentionOptions& options = {}, const Context& context = {});

/// For a mask with one `indices`, writes into `sums`, float32 in the shape of `chosen`, the sum of the weights of all
/// pairs that each entry lists. An ignored entry gets 0, and so do all but the first of several equal entries.
void index_weights(const Tensor& q, const Tensor& k, const Tensor& lse, const Tensor& sums,
                   const AttentionOptions& options = {}, const Context& context = {});

}  // namespace anymask
