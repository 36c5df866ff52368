// What a back end is asked to do. All of it has been checked, and no size is 0.
#pragma once

#include "attention/bias_gradients.h"
#include "attention/dropout.h"
#include "attention/row_statistics.h"
#include "attention/score_mod.h"
#include "core/check.h"
#include "core/divisor.h"
#include "plan/lowering.h"
#include "plan/tile_iterator.h"

namespace anymask {

using planning::HeadMask;
using planning::TileIterator;

/// The largest head dims of q and k, and of v, which are those of multi-head latent attention (MLA).
inline constexpr int kMaxDim = 576, kMaxValueDim = 512;

/// The largest that the kernels for mask tiles take. Wider heads run on the gather kernels, under any mask.
inline constexpr int kMaxTiledDim = 256;

/// Whether the values are the keys' first columns.
inline bool aliases(const Tensor& v, const Tensor& k) {
  return v.data == k.data && v.shape[3] <= k.shape[3] && View(v) == View(k);
}

/// What kernels take by value.
struct AttentionParams {
  planning::Shape shape;
  planning::PlanView plan;
  ScoreOptions score_options;
  Dropout dropout;
  /// Whether float32 GEMMs may round their operands to TF32.
  bool allows_tf32 = false;
  Divisor heads_in_group = shape.heads / max(shape.kv_heads, 1);

  ANYMASK_HD int group() const { return heads_in_group; }
  ANYMASK_HD int kv_head(int head) const { return head / heads_in_group; }
  ANYMASK_HD HeadMask head_mask(int batch, int head) const { return plan.head_mask(batch, head, shape.heads); }
  ANYMASK_HD int batch_head(int batch, int head) const { return batch * shape.heads + head; }
  /// The rows of mask tiles in all heads, and the place of one among them.
  int64_t q_tile_count() const { return int64_t{shape.batch} * shape.heads * plan.rows; }
  ANYMASK_HD int q_tile_index(int batch, int head, int row) const { return batch_head(batch, head) * plan.rows + row; }
  ANYMASK_HD static Pair pair(const HeadMask& head, int query, int key) {
    return {head.batch, head.batch, head.head, query, key, query + head.shift - key};
  }

  /// Whether a score depends on where its pair is.
  bool uses_positions() const {
    return score_options.bias || score_options.relative_bias || score_options.alibi_slopes || dropout;
  }
  bool has_score_mod() const {
    return uses_positions() || score_options.softcap != 0 || !is_foldable(score_options.scale);
  }
};

/// The factors that dequantise FP8 inputs, each float32 [B, Hkv]. An absent one is 1.
struct Descales {
  View q, k, v;

  static View checked(std::string_view name, const OptionalTensor& given, int64_t batch, int64_t heads, Device device) {
    if (!given) return {};
    const Argument argument{name, *given};
    return View(argument.has_type(DType::kFloat32).is_on(device).broadcast_to({batch, heads}, "[batch, key heads]"));
  }

  ANYMASK_HD static float of(const View& descales, int batch, int kv_head) {
    return descales ? descales.as<float>()[descales.offset(batch, kv_head)] : 1;
  }
  ANYMASK_HD float of_qk(int batch, int kv_head) const { return of(q, batch, kv_head) * of(k, batch, kv_head); }
  ANYMASK_HD float of_v(int batch, int kv_head) const { return of(v, batch, kv_head); }
};

struct ForwardProblem {
  AttentionParams attn;
  Tensor q, k, v, out;
  View lse;
  Descales descales;
  /// The choice of kernel, which shows in the last bits, must not depend on the room that the batch has for keys.
  bool batch_invariant;
  /// Only a kernel that takes kWantsMax writes it.
  View max_score = {};
  /// Whether P may be rounded to FP8.
  bool float8_probs = false;
};

struct KeyWeightsProblem {
  AttentionParams attn;
  Tensor q, k;
  const RowStatistics* statistics;
  View totals;
};

/// Mends the statistics of rows whose LSE is huge. If there is one, a GPU sets `any_huge`, which may be null.
struct RenormaliseProblem {
  AttentionParams attn;
  Tensor q, k;
  RowStatistics* statistics;
  int* any_huge;
};

/// What the statistics are made from, and where they go. A back end runs the preprocess before it reads them.
struct BackwardPreprocess {
  View out, lse, d_out, d_lse;
  int dim;
  /// [B, H, rows of mask tiles]
  RowStatistics* statistics;
};

struct BackwardProblem {
  AttentionParams attn;
  Tensor q, k, v, d_out, dq, dk, dv;
  BackwardPreprocess preprocess;
  BiasGradients d_biases;
  bool deterministic;
};

}  // namespace anymask
