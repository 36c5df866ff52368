// The serving kernel's parameters and shared memory. serving.cuh tells how they are used.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/hopper/block.cuh"
#include "backends/hopper/variants.h"
#include "backends/serving/block.cuh"

namespace anymask::hopper {

inline constexpr int kLoaders = kCell / 32;

struct ServingParams {
  HeadsMap k, v;
  /// The rows of their boxes: 16, 32 or 64. It is 0 if pages are too small for TMA.
  int box_rows;
  serving::Job job;

  /// Whether a cell comes by cp.async. TMA knows nothing of lengths, so it takes only those with no key to be zeroed.
  ANYMASK_DEVICE bool copies(const serving::Item& item, int cell) const { return box_rows == 0 || !item.reach.contains_all(planning::tokens_of(cell)); }
};

/// One cell of keys.
struct alignas(16) ServingStep {
  int cell;
  planning::Cover cover;
  /// It came by cp.async, not by TMA.
  bool copied;
};

/// What a warp that has scored a cell tells the one that has the same rows of the other columns.
struct Handover {
  uint4 weights[kCell / 16][32];
  /// For each lane's two rows, what O must first be multiplied by. At the end, what it must last be.
  float2 factors[8];
  tile::Pipeline<1> turns;
};

template <class ElementType, int kShapeIndex>
struct ServingConfig {
  using Element = ElementType;
  static constexpr ServingShape kShape = kServingShapes[kShapeIndex];
  static constexpr int kDim = kShape.dim, kValueDim = kShape.value_dim, kStages = kShape.stages;
  /// The values are the keys' first columns, and the warpgroups share their rows.
  static constexpr bool kLatent = kDim == serving::kLatentDim;
  static constexpr int kRows = kLatent ? kCell : 2 * kCell;

  static constexpr int kKeyBytes = (kDim + (kLatent ? 0 : kValueDim)) * sizeof(Element);
  static constexpr int kItems = 3;

  using Values = tile::SharedTile<Element, kCell, kValueDim>;

  struct Shared {
    tile::SharedTile<Element, kRows, kDim> q;
    tile::SharedTile<Element, kCell, kDim> k[kStages];
    std::conditional_t<kLatent, Handover[4], Values[kStages]> more;
    /// For each of the tile's tokens.
    serving::KeyBits bits[kStages][kRows];
    ServingStep steps[kStages];
    /// One without rows ends the kernel.
    serving::Item item_ring[kItems];
    serving::StartFinder finder;
    tile::Pipeline<kItems> items;
    tile::Pipeline<1> queries;
    tile::Pipeline<kStages> cells;

    ANYMASK_DEVICE serving::Item& item(uint32_t turn) { return item_ring[items.stage(turn)]; }

    /// Calls `visit(item, turn)` for each item that the scheduler sends.
    template <class Visit>
    ANYMASK_DEVICE void for_each_item(Visit visit) {
      for (uint32_t turn = 0;; items.release(turn++)) {
        items.wait(turn);
        if (item(turn).tile.rows.empty()) return;
        visit(item(turn), turn);
      }
    }

    ANYMASK_DEVICE Values& v(uint32_t stage) {
      if constexpr (kLatent) {
        return reinterpret_cast<Values&>(k[stage]);
      } else {
        return more[stage];
      }
    }
  };
};

}  // namespace anymask::hopper
