// The backward kernel's parameters and shared memory. backward.cuh tells how they are used.
#pragma once

#include <cstdint>

#include "backends/gpu/backward_work.cuh"
#include "backends/hopper/block.cuh"
#include "backends/hopper/variants.h"

namespace anymask::hopper {

/// Warps that wait for turns at dQ in deterministic mode, each for every second step.
inline constexpr int kTurnWarps = 2;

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
  static constexpr int kKeyStages = kShape.key_stages, kQueryStages = kShape.query_stages;
  static constexpr int kKeys = kKeyCells * kCell;
  static_assert(kQueryStages % kTurnWarps == 0);

  struct Shared {
    tile::SharedTile<Element, kKeys, kDim> k[kKeyStages];
    tile::SharedTile<Element, kKeys, kValueDim> v[kKeyStages];
    tile::SharedTile<Element, kCell, kDim> q[kQueryStages];
    tile::SharedTile<Element, kCell, kValueDim> d_out[kQueryStages];
    /// For even and odd steps: dSᵀ, and with one cell of keys also Pᵀ.
    tile::SharedTile<Element, kKeys, kCell> exchange[2][2 / kKeyCells];
    RowStatistics statistics[kQueryStages];
    BackwardStep steps[kQueryStages];
    BackwardItem items[kKeyStages];
    tile::Pipeline<kKeyStages> keys;
    tile::Pipeline<kQueryStages> queries;
    tile::Pipeline<kTurnWarps> turns;
    ptx::Barrier landed;
  };
};

}  // namespace anymask::hopper
