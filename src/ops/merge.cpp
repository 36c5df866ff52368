#include "anymask/merge.h"

#include <cmath>

#include "core/check.h"
#include "core/for_each.h"
#include "core/view.h"

namespace anymask {
namespace {

struct Part {
  View out, lse;

  Part() = default;
  explicit Part(const AttentionOutputs& outputs) : out(outputs.out), lse(outputs.lse) {}
};

/// A part's share of a row. A part that saw nothing has none, even in a row that saw nothing.
ANYMASK_HD float share_of(float lse, float whole_lse) { return lse == -kInfinity ? 0 : expf(lse - whole_lse); }

struct MergeRow {
  using Workers = Team<kWarp>;
  static constexpr int kMostParts = 8;
  Part parts[kMostParts], merged;
  int count;
  int64_t heads, rows, dim;

  ANYMASK_HD void operator()(int64_t row) const {
    const Index4 at(row, heads, rows);
    float shares[kMostParts], top = -kInfinity, sum = 0;
    ANYMASK_UNROLL
    for (int n = 0; n < kMostParts; ++n) {
      shares[n] = n < count ? parts[n].lse.real(at.a, at.b, at.c) : -kInfinity;
      top = fmaxf(top, shares[n]);
    }
    ANYMASK_UNROLL
    for (float& share : shares) sum += share = share_of(share, top);
    for (int64_t d = Workers::rank(); d < dim; d += Workers::size()) {
      float total = 0;
      ANYMASK_UNROLL
      for (int n = 0; n < kMostParts; ++n) {
        if (shares[n] != 0) total += shares[n] * parts[n].out.real(at.a, at.b, at.c, d);
      }
      merged.out.store(merged.out.offset(at.a, at.b, at.c, d), sum == 0 ? 0 : total / sum);
    }
    const float lse = Workers::max(top) + logf(sum);  // also waits until all have read, should this be in place
    if (merged.lse && Workers::leads()) merged.lse.store(merged.lse.offset(at.a, at.b, at.c), lse);
  }
};

struct DifferentiateRow {
  using Workers = Team<kWarp>;
  Part part, merged, d_merged, d_part;
  int64_t heads, rows, dim;

  ANYMASK_HD void operator()(int64_t row) const {
    const Index4 at(row, heads, rows);
    const float share = share_of(part.lse.real(at.a, at.b, at.c), merged.lse.real(at.a, at.b, at.c));
    float pull = 0;
    for (int64_t d = Workers::rank(); d < dim; d += Workers::size()) {
      const float d_out = d_merged.out.real(at.a, at.b, at.c, d);
      pull += d_out * (part.out.real(at.a, at.b, at.c, d) - merged.out.real(at.a, at.b, at.c, d));
      d_part.out.store(d_part.out.offset(at.a, at.b, at.c, d), share == 0 ? 0 : share * d_out);
    }
    pull = Workers::sum(pull) + (d_merged.lse ? d_merged.lse.real(at.a, at.b, at.c) : 0);
    if (Workers::leads()) d_part.lse.store(d_part.lse.offset(at.a, at.b, at.c), share == 0 ? 0 : share * pull);
  }
};

enum class Lse { kNeeded, kOptional };

void check_part(const AttentionOutputs& part, const std::string& out_name, const std::string& lse_name,
                const Tensor& like, Lse lse) {
  Argument{out_name, part.out}.is_real().has_rank(4, "[batch, heads, length, dim]");
  Argument{out_name, part.out}.has_shape(like.sizes()).is_on(like.device);
  require(part.lse || lse == Lse::kOptional, lse_name, " is missing");
  if (!part.lse) return;
  Argument{lse_name, *part.lse}.has_type(DType::kFloat32).has_shape(like.sizes().first(3)).is_on(like.device);
}

void check_result(const AttentionOutputs& result, const std::string& name, const Tensor& like, Lse lse) {
  check_part(result, name + ".out", name + ".lse", like, lse);
  Argument{name + ".out", result.out}.is_writable();
  if (result.lse) Argument{name + ".lse", *result.lse}.is_writable();
}

}  // namespace

void merge(std::span<const AttentionOutputs> parts, const AttentionOutputs& merged, const Context& context) {
  require(!parts.empty(), "outs is empty, but there must be a part to merge");
  const Tensor& first = parts[0].out;
  for (size_t n = 0; n < parts.size(); ++n) {
    check_part(parts[n], text("outs[", n, "]"), text("lses[", n, "]"), first, Lse::kNeeded);
  }
  check_result(merged, "merged", first, Lse::kOptional);

  Executor executor(first.device, context);
  const int64_t batch = first.shape[0], heads = first.shape[1], rows = first.shape[2], dim = first.shape[3];
  MergeRow pass{{}, {}, 0, heads, rows, dim};
  Part so_far;
  for (const AttentionOutputs& part : parts) {
    if (pass.count == MergeRow::kMostParts) {  // these are joined in float32, and count as one
      if (!so_far.lse) {
        so_far = Part({executor.scratch_tensor(DType::kFloat32, {batch, heads, rows, dim}),
                       executor.scratch_tensor(DType::kFloat32, {batch, heads, rows})});
      }
      pass.merged = so_far;
      for_each(executor, batch * heads * rows, pass);
      pass.parts[0] = so_far;
      pass.count = 1;
    }
    pass.parts[pass.count++] = Part(part);
  }
  pass.merged = Part(merged);
  for_each(executor, batch * heads * rows, pass);
}

void merge_backward(const AttentionOutputs& part, const AttentionOutputs& merged, const AttentionOutputs& d_merged,
                    const AttentionOutputs& d_part, const Context& context) {
  const Tensor& like = part.out;
  check_part(part, "part.out", "part.lse", like, Lse::kNeeded);
  check_part(merged, "merged.out", "merged.lse", like, Lse::kNeeded);
  check_part(d_merged, "d_merged.out", "d_merged.lse", like, Lse::kOptional);
  check_result(d_part, "d_part", like, Lse::kNeeded);
  const Executor executor(like.device, context);
  for_each(executor, like.shape[0] * like.shape[1] * like.shape[2],
           DifferentiateRow{Part(part), Part(merged), Part(d_merged), Part(d_part), like.shape[1], like.shape[2],
                            like.shape[3]});
}

}  // namespace anymask
