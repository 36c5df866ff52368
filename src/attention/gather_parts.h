// What the forward and backward passes over lists share: choosing a kernel, and uniting the lists for its Q tile.
#pragma once

#include "attention/gather.h"
#include "attention/invert_lists.h"

namespace anymask::gather {

/// The most terms that a kernel may add up with no long sum (gpu/tile/long_sum.cuh).
inline int64_t longest_sum(const Call& call) { return call.q.dtype == DType::kFloat16 ? 1 << 15 : 1 << 17; }

inline UnionBounds bounds_of_token(const Call& call) { return {call.mask, 1, call.attn.shape.kv_len}; }
inline bool inverts_lists(const Kernel& kernel) { return (kernel.takes.traits & kInvertible) != 0; }

Signature signature_of(const Target& target, const Call& call);

template <class Problem>
const Kernel& choose_kernel(const Target& target, const Call& call, uint32_t traits = 0, uint32_t without = 0) {
  Signature signature = signature_of(target, call);
  signature.traits = (signature.traits | traits) & ~without;
  return choose_variant<Problem>(target, signature);
}

const Kernel& choose_backward(const Target& target, const Call& call, bool one_sum, bool deterministic);

/// The KV-major backward kernel for a grid, if the call has one and a kernel fits.
const Kernel* choose_by_patches(const Target& target, const Call& call);

/// It is null if the mask has none.
const mask::Grid* grid_of(const Call& call);

/// A grid's global queries see every key. They are calls of their own, so that no patch needs room for as many.
std::vector<Call> sections_of(const Call& call);

/// What the rows of a kernel's Q tile are.
enum class Rows {
  /// Neighbouring tokens, with all their heads that share keys and a mask.
  kPackedHeads,
  kOneHead,
  /// The keys of one KV head, under a transposed grid.
  kKeys,
};

/// Unions are sized for the worst case, so a large call goes in parts, which bounds their memory.
class Parts {
 public:
  /// With `sums`, each union also needs a row of ListSums for each of its lists.
  Parts(Executor& executor, const Call& call, const Kernel& kernel, Rows rows = Rows::kPackedHeads, bool sums = false);

  const UnionBounds& bounds() const { return bounds_; }
  const Unions& unions() const { return unions_; }
  int head_sets() const { return head_sets_; }

  /// Where there are too few work tiles for the GPU, each is split along its keys.
  int splits_for(const Target& target, const Kernel& kernel) const;

  /// Calls `visit(inputs)` with each part, once its lists are united.
  template <class Visit>
  void for_each(Visit visit) {
    for (int first = 0; first < grouping_.count(); first += unions_.count) {
      Unions own = unions_;
      own.count = static_cast<int>(min<int64_t>(own.count, grouping_.count() - first));
      if (first != united_) unite_lists(executor_, call_.mask, grouping_, heads_, united_ = first, own);
      visit(Inputs{
          {call_.attn, own, call_.pages, call_.descales, heads_, head_sets_}, call_.q, call_.k, call_.v, grid_width()});
    }
  }

  /// The inverse of the part that is being visited, if the kernel follows one.
  InvertedLists invert(const Inputs& part) const {
    return inverter_ ? inverter_->invert(part.call.unions, united_) : InvertedLists{};
  }

 private:
  int grid_width() const;

  const Executor& executor_;
  const Call& call_;
  int heads_, head_sets_, tokens_;
  UnionBounds bounds_;
  Grouping grouping_;
  Unions unions_{};
  int united_ = -1;
  std::optional<Inverter> inverter_;
};

void renormalise(Executor& executor, const Target& target, const Call& call, const Inputs& inputs,
                 RowStatistics* statistics, int* any_huge = nullptr);

}  // namespace anymask::gather
