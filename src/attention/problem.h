// What a back end is asked to do. All of it has been checked, and no size is 0.
#pragma once

#include "anymask/tensor.h"
#include "attention/dropout.h"
#include "attention/score_mod.h"
#include "core/divisor.h"
#include "core/portability.h"
#include "core/view.h"
#include "plan/lowering.h"
#include "plan/plan_view.h"

namespace anymask {

inline constexpr int kMaxHeadDim = 256;

/// The part of a problem that kernels take by value.
struct Setting {
  planning::Shape shape;
  planning::PlanView plan;
  score::Scoring scoring;
  score::Dropout dropout;
  Divisor heads_in_group = shape.heads / greater(shape.kv_heads, 1);

  ANYMASK_HD int group() const { return heads_in_group; }
  ANYMASK_HD int kv_head(int head) const { return head / heads_in_group; }
  ANYMASK_HD int unit(int batch, int head) const { return batch * shape.heads + head; }
  bool is_plain() const { return scoring.is_plain() && !dropout; }
};

/// What turns 8-bit elements into real ones, each float32 [B, Hkv]. An absent one is 1.
struct Scales {
  View q, k, v;

  ANYMASK_HD static float of(const View& scales, int batch, int kv_head) {
    return scales ? scales.as<float>()[scales.offset(batch, kv_head)] : 1;
  }
  ANYMASK_HD float of_products(int batch, int kv_head) const { return of(q, batch, kv_head) * of(k, batch, kv_head); }
  ANYMASK_HD float of_values(int batch, int kv_head) const { return of(v, batch, kv_head); }
};

struct ForwardProblem {
  Setting setting;
  Tensor q, k, v, out;
  View lse;
  Scales scales;
  /// The choice of kernel, which shows in the last bits, must not depend on the room that the batch has for keys.
  bool batch_invariant;
};

struct KeyWeightsProblem {
  Setting setting;
  Tensor q, k;
  View lse, totals;
};

/// A row's `lse`; or, if it sees nothing or is past the end, plus infinity, which makes its weights 0.
ANYMASK_HD float lse_or_infinity(const Setting& setting, const View& lse, int batch, int head, int query) {
  const float own = query < setting.shape.q_len ? lse.as<float>()[lse.offset(batch, head, query)] : -kInfinity;
  return own == -kInfinity ? kInfinity : own;
}

/// What the backward pass needs of one cell's queries. A row that sees nothing has an `lse` of plus infinity here,
/// which makes its weights 0.
struct alignas(16) RowStatistics {
  float lse_in_bits[planning::kCell];
  /// d_out·out - d_lse
  float delta[planning::kCell];
};

/// What the statistics are made from, and where they go. A back end calls `measure_rows` before it reads them.
struct RowMeasure {
  View out, lse, d_out, d_lse;
  int dim;
  /// [B, H, rows of cells]
  RowStatistics* statistics;
};

struct BackwardProblem {
  Setting setting;
  Tensor q, k, v, d_out, dq, dk, dv;
  RowMeasure rows;
  /// float32 zeros, to which the gradient of each score is added. Where it broadcasts, the order of sums varies.
  View d_bias;
  bool deterministic;
};

}  // namespace anymask
