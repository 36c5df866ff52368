// The backward kernel's parameters and shared memory. backward.cuh tells how they are used.
#pragma once

#include <cstdint>

#include "backends/gpu/backward_work.cuh"
#include "backends/hopper/block.cuh"
#include "backends/hopper/variants.h"

namespace anymask::hopper {

/// Warps that see dQ into global memory, each for every second step.
inline constexpr int kDqWarps = 2;

struct BackwardParams {
  HeadsMap q, k, v, d_out, dk, dv;
  Setting setting;
  gpu::BackwardWork work;
  const RowStatistics* statistics;
  View d_bias;
};

/// The keys that a block owns for a while. One that does not exist ends the kernel.
struct BackwardItem {
  gpu::KeyWork work;
  bool has_steps;
};

/// One cell of queries of one head.
struct alignas(16) BackwardStep {
  static constexpr int kEnd = -1;
  int slots[2];
  /// unit * rows + row; or kEnd.
  int cell;
  int last;
  int row, column;
  tile::Head head;
};

template <class ElementType, int kShapeIndex, bool kOptions>
struct BackwardConfig {
  using Element = ElementType;
  static constexpr bool kWithOptions = kOptions;
  static constexpr BackwardShape kShape = kBackwardShapes[kShapeIndex];
  static constexpr int kDim = kShape.dim, kValueDim = kShape.value_dim, kKeyCells = kShape.key_cells;
  static constexpr int kKeyStages = kShape.key_stages, kValueStages = kShape.value_stages;
  static constexpr int kQueryStages = kShape.query_stages;
  static constexpr int kKeys = kKeyCells * kCell;
  /// The warpgroups share one cell of keys.
  static constexpr bool kSharesKeys = kKeyCells == 1;
  /// dQ goes through shared memory and TMA, if there is room. Otherwise the math warps add it themselves.
  static constexpr bool kStagesDq = !kSharesKeys;

  ANYMASK_DEVICE static bool uses_dq_warps(const BackwardParams& params) {
    return kStagesDq || params.work.deterministic;
  }

  struct Shared {
    tile::SharedTile<Element, kKeys, kDim> k[kKeyStages];
    tile::SharedTile<Element, kKeys, kValueDim> v[kValueStages];
    tile::SharedTile<Element, kCell, kDim> q[kQueryStages];
    tile::SharedTile<Element, kCell, kValueDim> d_out[kQueryStages];
    /// A slab each for dSᵀ of even and of odd steps; with shared keys, the same for Pᵀ. At the end, dV.
    tile::SharedTile<Element, kKeys, (kSharesKeys ? 4 : 2) * kCell> exchange;
    float4 dq[kStagesDq ? kCell * kDim / 4 : 1];
    RowStatistics statistics[kQueryStages];
    BackwardStep steps[kQueryStages];
    BackwardItem items[kKeyStages];
    tile::Pipeline<kKeyStages> keys;
    tile::Pipeline<kValueStages> values;
    tile::Pipeline<kQueryStages> queries;
    /// Published when the math warps may put a step's dQ; released when they have.
    tile::Pipeline<kDqWarps> dq_turns;
    /// A phase for each step: every math warp has offered its dS, and is done reading that of the step before.
    ptx::Barrier exchanged;
    ptx::Barrier landed;
  };
};

}  // namespace anymask::hopper
