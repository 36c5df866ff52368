// The forward kernel's parameters and shared memory. forward.cuh tells how they are used.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/common/raster_order.h"
#include "gpu/common/tile_fragment.cuh"
#include "gpu/sm90/cta.cuh"
#include "gpu/sm90/tile_counter.cuh"
#include "gpu/sm90/variants.h"

namespace anymask::hopper {

inline constexpr int kValueLoaders = 2;

struct ForwardParams {
  HeadsMap q, k, v, out;
  Setting setting;
  View lse;
  Scales scales;
  gpu::WorkOrder order;
  TicketCounter tickets;
  /// Always 0, which the compiler cannot know.
  uint32_t zero;
  /// Worked out here, so that an FMA takes it straight from the constants.
  float scale_in_bits = setting.scoring.scale * kLog2E;
};

/// One tile of queries of one head.
struct alignas(16) QueryTile {
  int batch, head;
  int row;  // its first cell
  int kv_head;
};

/// Up to two cells of keys, which need not be neighbours, for one tile of queries.
struct ForwardStep {
  /// kMixed is for the first cell, and twice it for the second.
  enum Flag { kFirst = 1, kLast = 2, kEnd = 4, kEndsTile = 8, kOddScale = 16, kMixed = 32 };
  /// Where the flags hold a bit for each cell that a warpgroup skips, in this step and in the one before.
  static constexpr int kSkips = 8, kSkipped = 10;

  struct alignas(16) ForGroup {
    /// Those of the cells that are not skipped come first.
    int slots[2];
    int flags;
    /// With 8-bit inputs, all that q·k is multiplied by. With kOddScale, softmax cannot take it as it is.
    float scale;
  } groups[2];
  int columns[2];
  Range live_keys;
  tile::Head head;
  QueryTile queries;
  /// With kEndsTile: the tile whose last step came before this one.
  QueryTile ended;
};

template <class ElementType, ForwardShape kShape, bool kOptions>
struct ForwardConfig {
  /// The type of Q and K. If it has 8 bits, that of P, V and O is bfloat16.
  using Scored = ElementType;
  static constexpr bool kFloat8 = sizeof(Scored) == 1;
  using Element = std::conditional_t<kFloat8, BFloat16, Scored>;
  static constexpr bool kWithOptions = kOptions;
  static constexpr int kGroups = kShape.query_cells, kQueryRows = kGroups * kCell;
  static constexpr BlockShape kBlock = kGroups == 2
                                           ? BlockShape{.producer_registers = 40}
                                           : BlockShape{.producer_registers = 32, .math_groups = 1, .neighbours = 3};
  static constexpr int kDim = round_up(kShape.dim, 128 / int{sizeof(Scored)}), kValueDim = kShape.value_dim,
                       kStepCells = kShape.step_cells;
  static constexpr int kQueryStages = kShape.query_stages, kKeyStages = kShape.key_stages;
  static constexpr int kStagedColumns = kShape.staged_columns;
  static constexpr int kStepKeys = kStepCells * kCell;
  static constexpr bool kSkipsCells = kShape.skips_cells;
  /// The scheduler runs ahead of the loads to hide its own latency. Any further would unbalance the blocks.
  static constexpr int kSteps = kKeyStages + kGroups + 2;

  struct Shared {
    tile::SharedTile<Scored, kQueryRows, kDim> q[kQueryStages];
    tile::SharedTile<Scored, kStepKeys, kDim> k[kKeyStages];
    tile::SharedTile<Element, kStepKeys, kValueDim> v[kKeyStages];
    tile::SharedTile<Element, kQueryRows, kStagedColumns> out;
    /// One box of the output, for the tiles that see nothing.
    uint4 zeros[tile::kWarpRows * kSlabColumns * sizeof(Element) / 16];
    ForwardStep step_ring[kSteps];
    tile::Pipeline<kSteps> steps;
    tile::Pipeline<kQueryStages> queries;
    tile::Pipeline<kKeyStages> keys, values;
    ptx::Barrier values_landed[kValueLoaders], tickets_open;

    ANYMASK_DEVICE ForwardStep& step(uint32_t n) { return step_ring[steps.stage(n)]; }
  };
};

}  // namespace anymask::hopper
