#include "attention/gather_parts.h"

namespace anymask::gather {
namespace {

/// A part of a call takes about so much memory; but it has enough unions to fill a GPU.
constexpr int64_t kPartBytes = int64_t{1} << 29, kFewestUnions = 256;

/// The type of the GEMMs.
DType compute_type(const Tensor& q) { return q.dtype == DType::kFloat8E4M3 ? DType::kBFloat16 : q.dtype; }

}  // namespace

Signature signature_of(const Target& target, const Call& call) {
  const UnionBounds bounds = bounds_of_token(call);
  uint32_t traits = 0;
  if (size_of(call.k.dtype) == 2 && bounds.visible_keys <= longest_sum(call)) traits |= kPlainGather;
  if (bounds.lists_tiles) traits |= kFineMask;
  if (aliases(call.v, call.k)) traits |= kVAliasesK;
  if (call.attn.allows_tf32 && target.has_tf32) traits |= kAllowsTf32;
  const ScoreModKind score_mod = call.attn.has_score_mod() ? ScoreModKind::kRuntime : ScoreModKind::kIdentity;
  const auto dim = static_cast<int>(call.k.shape[3]), value_dim = static_cast<int>(call.v.shape[3]);
  return {compute_type(call.q), dim, value_dim, score_mod, traits};
}

const Kernel& choose_backward(const Target& target, const Call& call, bool one_sum, bool deterministic) {
  constexpr int kMostSteps = 1 << 15;  // so that the tokens of a part's inverted lists can be counted in an int
  const UnionBounds bounds = bounds_of_token(call);
  const bool is_invertible = bounds.lists_tiles && bounds.steps <= kMostSteps && !deterministic;
  return choose_kernel<BackwardProblem>(target, call,
                                        (one_sum ? kAddsDvToDk : 0U) | (is_invertible ? kInvertible : 0U));
}

const mask::Grid* grid_of(const Call& call) {
  const auto* planned = std::get_if<planning::PlannedLists>(&call.mask);
  return planned != nullptr && planned->grid ? &*planned->grid : nullptr;
}

std::vector<Call> sections_of(const Call& call) {
  std::vector<Call> sections{call};
  const mask::Grid* grid = grid_of(call);
  if (grid == nullptr) return sections;
  const int length = call.attn.shape.q_len, end = length - grid->after;
  sections[0].queries = {grid->before, end};
  for (const Range queries : {Range{0, grid->before}, Range{end, length}}) {
    if (queries.empty()) continue;
    Call& own = sections.emplace_back(call);
    own.mask = planning::without_lists(std::get<planning::PlannedLists>(call.mask).within, length),
    own.queries = queries;
  }
  return sections;
}

Parts::Parts(Executor& executor, const Call& call, const Kernel& kernel, Rows rows, bool sums)
    : executor_(executor),
      call_(call),
      heads_(rows == Rows::kPackedHeads ? call.attn.shape.heads / max(call.attn.shape.kv_heads, call.mask_heads) : 1),
      head_sets_((rows == Rows::kKeys ? call.attn.shape.kv_heads : call.attn.shape.heads / heads_) / call.mask_heads),
      tokens_(
          clamp(rows == Rows::kKeys ? kMaxTokens : kernel.q_mask_tiles * kMaskTile / heads_, 1, call.queries.size())),
      bounds_(call.mask, tokens_, call.attn.shape.kv_len),
      grouping_{call.requests, call.mask_heads, tokens_, call.queries, bounds_.patches} {
  require(grouping_.count() < INT32_MAX / 2, "the problem has ", grouping_.count(),
          " tiles, which is too many for one call");
  const int64_t of_sums =
      int64_t{bounds_.lists} * bounds_.steps * (bounds_.lists_tiles ? 1 : kMaskTile) * int{sizeof(float)};
  const int64_t of_inverse = int64_t{grouping_.tokens} * bounds_of_token(call).steps * int{sizeof(ListingToken)};
  const int64_t more = sums ? of_sums : inverts_lists(kernel) ? of_inverse : 0;
  const int64_t most =
      max(kPartBytes / (union_bytes(bounds_, grouping_.tokens) + more), kFewestUnions / (sums ? 8 : 1));
  const auto each = static_cast<int>(ceil_div(grouping_.count(), ceil_div(grouping_.count(), most)));
  unions_ = allocate_unions(executor, bounds_, grouping_.tokens, each);
  if (inverts_lists(kernel)) inverter_.emplace(executor, grouping_, unions_, heads_, bounds_of_token(call).steps);
}

int Parts::grid_width() const {
  const mask::Grid* grid = grid_of(call_);
  return grid != nullptr && grid->before == 0 && !call_.pages.table ? grid->axes[2].size : 0;
}

int Parts::splits_for(const Target& target, const Kernel& kernel) const {
  constexpr int kShortestSplit = 2, kMostSplits = 64;
  const int64_t room = int64_t{target.sm_count} * (kernel.arch == 90 && (kernel.takes.traits & kFewRows) == 0 ? 1 : 2);
  const int64_t work_tiles = grouping_.count() * head_sets_ * ceil_div(heads_, kernel.q_mask_tiles * kMaskTile);
  return static_cast<int>(
      clamp<int64_t>(min<int64_t>(room / work_tiles, bounds_.steps / kShortestSplit), 1, kMostSplits));
}

void renormalise(Executor& executor, const Target& target, const Call& call, const Inputs& inputs,
                 RowStatistics* statistics, int* any_huge) {
  run(executor, target, choose_kernel<RenormaliseProblem>(target, call),
      RenormaliseProblem{inputs, statistics, any_huge});
}

}  // namespace anymask::gather
