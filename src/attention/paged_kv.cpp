#include "attention/paged_kv.h"

#include <algorithm>

namespace anymask::decode {

Requests check_requests(const Argument& tokens, const PagedCache& cache) {
  constexpr std::string_view kCacheAxes = "[pages, heads, page size, dim]";
  const auto& [k, v, table, lengths, offsets] = cache;
  const Tensor& q = tokens.has_rank(4, "[batch, heads, length, dim]").is_on(tokens.tensor.device).tensor;
  Argument{"k_cache", k}.has_rank(4, kCacheAxes).is_on(q.device);
  Argument{"v_cache", v}.has_rank(4, kCacheAxes).is_on(q.device).has_type(k.dtype);
  require(std::equal(k.shape.begin(), k.shape.begin() + 3, v.shape.begin()), "v_cache has shape ", v.sizes(),
          ", but must have the pages, heads and page size of k_cache, which has shape ", k.sizes());
  require(k.shape[0] <= INT32_MAX && 1 <= k.shape[2] && k.shape[2] <= kMaxLength, "k_cache has shape ", k.sizes(),
          ", but must have fewer than 2^31 pages of 1 to ", kMaxLength, " tokens");
  const int64_t heads = q.shape[1], kv_heads = k.shape[1];
  require(kv_heads == 0 ? heads == 0 : heads % kv_heads == 0, "k_cache has ", kv_heads, " heads, which must divide ",
          tokens.name, "'s ", heads, "; caches are ", kCacheAxes, ", so transpose one that has the other layout");
  Argument{"page_table", table}.is_index().has_rank(2, "[requests, most pages]").is_on(q.device);
  const int64_t batch = table.shape[0],
                capacity = std::min(std::min(table.shape[1], kMaxLength) * k.shape[2], kMaxLength);
  require(batch <= kMaxLength && q.shape[2] <= kMaxLength, "there are ", batch, " requests and ", q.shape[2],
          " tokens, but the most is ", kMaxLength);
  Argument{"kv_lengths", lengths}.is_index().has_shape({batch}).is_on(q.device).has_values_in(0, capacity);
  if (offsets) {
    require(q.shape[0] == 1, tokens.name, " has shape ", q.sizes(),
            ", but with q_offsets must be [1, heads, all tokens, dim]");
    Argument{"q_offsets", *offsets}.is_index().has_shape({batch + 1}).is_on(q.device).holds_offsets(q.shape[2]);
  } else {
    require(q.shape[0] == batch, tokens.name, " has batch size ", q.shape[0], ", but page_table has ", batch,
            " requests");
  }
  return {static_cast<int>(batch),
          {static_cast<int>(q.shape[2]), static_cast<int>(capacity), View(lengths)},
          View(offsets)};
}

PageTable page_table_of(const PagedCache& cache) {
  return {View(cache.page_table), static_cast<int>(cache.k.shape[0]), static_cast<int>(cache.k.shape[2])};
}

void PageTable::refuse(int batch, int key) const {
  throw ValueError(text("page_table holds ", table.index(batch, key / size), " for key ", key, " of request ", batch,
                        ", but the cache has ", count, " pages"));
}

}  // namespace anymask::decode
