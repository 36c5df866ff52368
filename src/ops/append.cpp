#include "attention/paged_kv.h"
#include "attention/problem.h"
#include "core/rows.h"

namespace anymask {
namespace {

/// One new token of one head, into both caches.
struct AppendToken {
  using Workers = Team<kWarp>;
  struct Side {
    View from, to, descales;
    int dim;
  };

  decode::Requests requests;
  decode::PageTable page_table;
  int heads;
  Side keys, values;

  /// The request whose rows hold this one, if any does.
  ANYMASK_HD decode::Request owner(int entry, int row) const {
    if (!requests.q_offsets) return requests.at(entry);
    const int found = first_above(requests.batch + 1, row, [&](int n) { return requests.q_offsets.index(n); }) - 1;
    return 0 <= found && found < requests.batch ? requests.at(found) : decode::Request{};
  }

  ANYMASK_HD void operator()(int64_t index) const {
    const Index4 at(index, requests.bands.q_len, heads);
    const auto row = static_cast<int>(at.b), head = static_cast<int>(at.c);
    const decode::Request request = owner(static_cast<int>(at.a), row);
    const int token = row - request.origin;
    if (token < 0 || token >= request.q_len || request.kv_len == 0) return;
    // The request's length has been cut to the room that it has. Tokens that do not fit are left out.
    const int64_t key = requests.bands.kv_lengths.index(request.batch) - (request.q_len - token);
    if (key < 0 || key >= request.kv_len) return;
    const decode::Slot slot = page_table.find(request.batch, static_cast<int>(key));
    if (!slot.exists()) return;
    const auto write = [&](const Side& side) {
      if (side.from.dtype == side.to.dtype) {
        return copy_row<Workers>(Row::of(side.to, 4, slot.page, head, slot.row), Row::of(side.from, 4, at.a, head, row),
                                 side.dim, side.to.dtype);
      }
      const float scale = Descales::of(side.descales, request.batch, head);
      for (int d = Workers::rank(); d < side.dim; d += Workers::size()) {
        side.to.as<Float8>()[side.to.offset(slot.page, head, slot.row, d)] =
            Float8::nearest(side.from.real(at.a, head, row, d) / scale);
      }
    };
    write(keys);
    if (values.from) write(values);
  }
};

/// On the CPU, nothing is written unless all of it can be.
void check_places(const decode::Requests& requests, const decode::PageTable& pages) {
  for (int n = 0; n < requests.batch; ++n) {
    const decode::Request request = requests.at(n);
    if (request.kv_len == 0) continue;
    require(request.kv_len >= request.q_len, "kv_lengths holds ", request.kv_len, " for a request with ", request.q_len,
            " new tokens; it must count them too");
    for (int key = request.kv_len - request.q_len; key < request.kv_len; ++key) {
      if (!pages.find(n, key).exists()) pages.refuse(n, key);
    }
  }
}

}  // namespace

void append_to_cache(const NewTokens& tokens, const PagedCache& cache, const Context& context) {
  const Tensor& k = tokens.k;
  const decode::Requests requests = decode::check_requests({"k", k}, cache);
  const int64_t heads = cache.k.shape[1];
  const auto side = [&](const Argument& from, const Argument& to, std::string_view scale_name,
                        const OptionalTensor& scale) {
    to.is_writable();
    const bool narrows = to.tensor.dtype == DType::kFloat8E4M3 && from.tensor.dtype != DType::kFloat8E4M3;
    (narrows ? from.is_real() : from.has_type(to.tensor.dtype))
        .is_on(k.device)
        .has_shape({k.shape[0], heads, k.shape[2], to.tensor.shape[3]});
    require(narrows || !scale, scale_name, " is for rounding wider tokens into an 8-bit cache, but ", from.name,
            " and ", to.name, " both have type ", to.tensor.dtype);
    return AppendToken::Side{View(from.tensor), View(to.tensor),
                             Descales::checked(scale_name, scale, requests.batch, heads, k.device),
                             static_cast<int>(to.tensor.shape[3])};
  };
  AppendToken pass{requests,
                   decode::page_table_of(cache),
                   static_cast<int>(heads),
                   side({"k", k}, {"k_cache", cache.k}, "k_scale", tokens.k_scale),
                   {}};
  if (tokens.v) {
    pass.values = side({"v", *tokens.v}, {"v_cache", cache.v}, "v_scale", tokens.v_scale);
  } else {
    require(cache.v.data == cache.k.data, "v is missing, but v_cache is not a view of k_cache");
    require(!tokens.v_scale, "v_scale is given without v");
  }
  if (k.device.is_cpu()) check_places(requests, pass.page_table);
  const Executor executor(k.device, context);
  for_each(executor, k.shape[0] * k.shape[2] * heads, pass);
}

}  // namespace anymask
