#include "attention/shared_prefix.h"

#include "core/copy.h"
#include "core/for_each.h"
#include "core/softmax_state.h"

namespace anymask::decode {
namespace {

struct AddPrefix {
  using Workers = Team<kWarp>;
  Requests requests;
  View out, lse, prefix_out, prefix_lse;
  int heads, dim;

  ANYMASK_HD void operator()(int64_t index) const {
    const Index4 at(index, requests.bands.q_len, heads);
    const int64_t entry = at.a, row = at.b, head = at.c, token = index / heads;
    if (requests.owner(static_cast<int>(entry), static_cast<int>(row)).kv_len == 0) return;
    const SoftmaxState own{lse.real(entry, head, row), 1}, shared{prefix_lse.real(0, head, token), 1};
    const float top = Workers::max(fmaxf(own.max, shared.max));  // also waits until all have read
    const float total = own.rescale(top) + shared.rescale(top);
    for (int d = Workers::rank(); d < dim; d += Workers::size()) {
      const float sum =
          out.real(entry, head, row, d) * own.rescale(top) + prefix_out.real(0, head, token, d) * shared.rescale(top);
      out.store(out.offset(entry, head, row, d), sum / total);
    }
    if (Workers::leads()) lse.store(lse.offset(entry, head, row), top + logf(total));
  }
};

/// The tokens of all batch entries as one sequence; in a copy, unless they are evenly spaced.
Tensor as_one_request(Executor& executor, Tensor q) {
  const auto [batch, heads, length, dim, unused] = q.shape;
  if (length == 1) q.strides[2] = q.strides[0];
  if (batch > 1 && (q.strides[0] != length * q.strides[2] || q.strides[2] <= 0)) {
    const Tensor packed = executor.scratch_tensor(q.dtype, {batch, length, heads, dim}).transpose(1, 2);
    copy(executor, packed, q);
    q = packed;
  }
  q.shape[0] = 1, q.shape[2] = batch * length;
  return q;
}

}  // namespace

SharedPrefix::SharedPrefix(Executor& executor, const Tensor& queries, const Tensor& own_out,
                           const OptionalTensor& wanted_lse)
    : q(as_one_request(executor, queries)),
      out(executor.scratch_tensor(own_out.dtype, {1, q.shape[1], q.shape[2], own_out.shape[3]})),
      lse(executor.scratch_tensor(DType::kFloat32, {1, q.shape[1], q.shape[2]})),
      own_lse(wanted_lse
                  ? *wanted_lse
                  : executor.scratch_tensor(DType::kFloat32, {queries.shape[0], queries.shape[1], queries.shape[2]})) {}

void SharedPrefix::merge_into(const Executor& executor, const Requests& requests, const Tensor& own_out) const {
  for_each(executor, lse.elements(),
           AddPrefix{requests, View(own_out), View(own_lse), View(out), View(lse), static_cast<int>(q.shape[1]),
                     static_cast<int>(out.shape[3])});
}

}  // namespace anymask::decode
