#include "attention/paged_kv.h"

#include <algorithm>

#include "core/for_each.h"

namespace anymask::decode {
namespace {

/// Finds a request's start and length from a table in CSR form. Offsets that fall give it no keys.
struct MeasureRequest {
  using Workers = Team<1>;
  View offsets, last_lengths;
  int listed, page_size, room;
  int *starts, *lengths;

  ANYMASK_HD void operator()(int64_t n) const {
    const int64_t begin = clamp<int64_t>(offsets.index(n), 0, listed),
                  pages = clamp<int64_t>(offsets.index(n + 1), begin, listed) - begin;
    starts[n] = static_cast<int>(begin);
    lengths[n] = static_cast<int>(
        clamp<int64_t>((pages - 1) * page_size + clamp<int64_t>(last_lengths.index(n), 0, page_size), 0, room));
  }
};

int room_for(int64_t pages, int64_t page_size) {
  return static_cast<int>(std::min(std::min(pages, kMaxLength) * page_size, kMaxLength));
}

// Each of these fills in the table and the lengths, and gives the room for keys.

int check_rows_of_pages(CheckedCache& checked, const PagedCache& cache) {
  const Device device = cache.k.device;
  const Tensor& table =
      Argument{"page_table", cache.page_table}.is_index().has_rank(2, "[requests, most pages]").is_on(device).tensor;
  require(!cache.max_pages, "max_pages is given, but is only for a table in CSR form");
  const int room = room_for(table.shape[1], cache.k.shape[2]);
  Argument{"kv_lengths", cache.kv_lengths}.is_index().has_shape({table.shape[0]}).is_on(device).has_values_in(0, room);
  checked.page_table.table = View(table), checked.lengths.kv_lengths = cache.kv_lengths;
  return room;
}

int check_csr(Executor& executor, CheckedCache& checked, const PagedCache& cache, const Tensor& offsets) {
  const Device device = cache.k.device;
  const Tensor& pages =
      Argument{"pages", cache.page_table}.is_index().has_rank(1, "[pages of all requests]").is_on(device).tensor;
  const int64_t listed = pages.shape[0], page_size = cache.k.shape[2], most = cache.max_pages.value_or(listed);
  require(listed <= kMaxLength, "pages has ", listed, " entries, but the most is ", kMaxLength);
  require(most >= 0, "max_pages is ", most, ", but must not be negative");
  Argument{"offsets", offsets}.is_index().has_rank(1, "[requests + 1]").is_on(device).holds_offsets(listed);
  const int64_t batch = offsets.shape[0] - 1;
  require(batch >= 0, "offsets is empty, but must have one entry more than there are requests");
  Argument{"last_page_lengths", cache.kv_lengths}.is_index().has_shape({batch}).is_on(device).has_values_in(0,
                                                                                                            page_size);
  for (int64_t n = 0; device.is_cpu() && n < batch; ++n) {
    const int64_t own = View(offsets).index(n + 1) - View(offsets).index(n);
    require(own <= most, "max_pages is ", most, ", but request ", n, " has ", own, " pages");
  }
  const int room = room_for(listed == 0 ? 0 : most, page_size);
  int* starts = executor.scratch<int>(2 * batch);
  for_each(executor, batch,
           MeasureRequest{View(offsets), View(cache.kv_lengths), static_cast<int>(listed), static_cast<int>(page_size),
                          room, starts, starts + batch});
  checked.page_table.table = View(pages.unsqueeze(0)), checked.page_table.starts = starts,
  checked.page_table.listed = static_cast<int>(listed);
  checked.lengths.kv_lengths = Tensor(starts + batch, DType::kInt32, device, {batch});
  return room;
}

}  // namespace

void check_caches(const Argument& tokens, const Tensor& k, const Tensor& v) {
  constexpr std::string_view kCacheAxes = "[pages, heads, page size, dim]";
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
  require(q.shape[2] <= kMaxLength, tokens.name, " has ", q.shape[2], " tokens, but the most is ", kMaxLength);
}

CheckedCache check_cache(Executor& executor, const Argument& tokens, const PagedCache& cache) {
  check_caches(tokens, cache.k, cache.v);
  const Tensor& q = tokens.tensor;
  CheckedCache checked{
      {}, {{}, static_cast<int>(cache.k.shape[0]), static_cast<int>(cache.k.shape[2])}, {{}, cache.q_offsets}};
  const int room = cache.page_offsets ? check_csr(executor, checked, cache, *cache.page_offsets)
                                      : check_rows_of_pages(checked, cache);
  const int64_t batch = cache.kv_lengths.shape[0];
  require(batch <= kMaxLength, "there are ", batch, " requests, but the most is ", kMaxLength);
  if (cache.q_offsets) {
    require(q.shape[0] == 1, tokens.name, " has shape ", q.sizes(),
            ", but with q_offsets must be [1, heads, all tokens, dim]");
    Argument{"q_offsets", *cache.q_offsets}.is_index().has_shape({batch + 1}).is_on(q.device).holds_offsets(q.shape[2]);
  } else {
    require(q.shape[0] == batch, tokens.name, " has batch size ", q.shape[0], ", but page_table has ", batch,
            " requests");
  }
  checked.requests = {static_cast<int>(batch),
                      {static_cast<int>(q.shape[2]), room, View(checked.lengths.kv_lengths)},
                      View(cache.q_offsets)};
  return checked;
}

void PageTable::refuse(int batch, int key) const {
  throw ValueError(text("page_table holds ", table.index(batch, entry(batch, key)), " for key ", key, " of request ",
                        batch, ", but the cache has ", count, " pages"));
}

}  // namespace anymask::decode
