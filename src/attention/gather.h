// Attention that follows lists, on any back end: it chooses a kernel, unites the lists for that kernel's Q tile, and
// runs it.
#pragma once

#include "attention/backend.h"
#include "attention/gather_passes.h"
#include "attention/unite_lists.h"

namespace anymask::gather {

/// A call whose arguments have been checked and staged, and in which no size is 0.
struct Call {
  AttentionParams attn;
  ListedMask mask;
  int mask_heads;
  decode::Requests requests;
  decode::PageTable pages;
  Descales descales;
  Tensor q, k, v;
  /// The rows of q that it is for.
  Range queries = {0, attn.shape.q_len};
};

void attend(Executor& executor, const Target& target, const Call& call, const Tensor& out, const View& lse,
            bool batch_invariant);

struct Gradients {
  Tensor d_out, dq, dk;
  /// If it is absent, `dk` gets dK + dV.
  OptionalTensor dv;
  BiasGradients d_biases;
  bool deterministic;
};

void attend_backward(Executor& executor, const Target& target, const Call& call, RowStatistics* statistics,
                     const Gradients& gradients);

/// Adds to `weights`, which has the shape of the lists.
void weigh_entries(Executor& executor, const Target& target, const Call& call, RowStatistics* statistics,
                   const View& weights);

/// Adds each key's sum of P to `totals`, [B, H, Lk].
void weigh_keys(Executor& executor, const Target& target, const Call& call, RowStatistics* statistics,
                const View& totals);

/// Writes each row's largest score.
void find_max_scores(Executor& executor, const Target& target, const Call& call, const View& max_score);

struct Forecast {
  const Kernel &forward, &backward;
  /// Over all heads.
  StepCounts counts;
};

/// It waits for the GPU.
Forecast forecast(Executor& executor, const Target& target, const Call& call);

}  // namespace anymask::gather
