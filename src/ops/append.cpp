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
  /// If there are any, they say where the tokens go, and there is no table.
  View slots;
  int heads;
  Side keys, values;

  ANYMASK_HD decode::Slot slot_of(const decode::Request& request, int row) const {
    constexpr decode::Slot kNone{decode::Slot::kNoPage, 0};
    if (slots) {
      const int64_t slot = slots.index(request.entry, row), size = page_table.size;
      return 0 <= slot && slot < page_table.count * size
                 ? decode::Slot{static_cast<int>(slot / size), static_cast<int>(slot % size)}
                 : kNone;
    }
    if (request.kv_len == 0) return kNone;
    // The request's length has been cut to the room that it has. Tokens that do not fit are left out.
    const int64_t key = requests.bands.kv_lengths.index(request.batch) - (request.origin + request.q_len - row);
    return 0 <= key && key < request.kv_len ? page_table.find(request.batch, static_cast<int>(key)) : kNone;
  }

  ANYMASK_HD void operator()(int64_t index) const {
    const Index4 at(index, requests.bands.q_len, heads);
    const auto row = static_cast<int>(at.b), head = static_cast<int>(at.c);
    const decode::Request request = requests.owner(static_cast<int>(at.a), row);
    const decode::Slot slot = slot_of(request, row);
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

/// Checks the tokens against the caches.
AppendToken make_pass(const NewTokens& tokens, const Tensor& k_cache, const Tensor& v_cache,
                      const decode::Requests& requests, const decode::PageTable& pages) {
  const Tensor& k = tokens.k;
  const int64_t heads = k_cache.shape[1];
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
  AppendToken pass{
      requests, pages, {}, static_cast<int>(heads), side({"k", k}, {"k_cache", k_cache}, "k_scale", tokens.k_scale),
      {}};
  if (tokens.v) {
    pass.values = side({"v", *tokens.v}, {"v_cache", v_cache}, "v_scale", tokens.v_scale);
  } else {
    require(v_cache.data == k_cache.data, "v is missing, but v_cache is not a view of k_cache");
    require(!tokens.v_scale, "v_scale is given without v");
  }
  return pass;
}

}  // namespace

void append_to_cache(const NewTokens& tokens, const PagedCache& cache, const Context& context) {
  const Tensor& k = tokens.k;
  Executor executor(k.device, context);
  const decode::CheckedCache checked = decode::check_cache(executor, {"k", k}, cache);
  const AppendToken pass = make_pass(tokens, cache.k, cache.v, checked.requests, checked.page_table);
  if (k.device.is_cpu()) check_places(checked.requests, checked.page_table);
  for_each(executor, k.shape[0] * k.shape[2] * pass.heads, pass);
}

void append_to_slots(const NewTokens& tokens, const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots,
                     const Context& context) {
  const Tensor& k = tokens.k;
  decode::check_caches({"k", k}, k_cache, v_cache);
  require(k.shape[0] <= kMaxLength, "k has batch size ", k.shape[0], ", but the most is ", kMaxLength);
  Argument{"slots", slots}
      .is_index()
      .has_shape({k.shape[0], k.shape[2]})
      .is_on(k.device)
      .has_values_in(-1, k_cache.shape[0] * k_cache.shape[2] - 1);
  AppendToken pass =
      make_pass(tokens, k_cache, v_cache, {static_cast<int>(k.shape[0]), {static_cast<int>(k.shape[2]), 0}, {}},
                {{}, static_cast<int>(k_cache.shape[0]), static_cast<int>(k_cache.shape[2])});
  pass.slots = View(slots);
  for_each(Executor(k.device, context), k.shape[0] * k.shape[2] * pass.heads, pass);
}

}  // namespace anymask
