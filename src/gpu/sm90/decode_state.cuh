// The serving kernel's parameters and shared memory. serving.cuh tells how they are used.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/common/decode.cuh"
#include "gpu/sm90/cta.cuh"
#include "gpu/sm90/variants.h"

namespace anymask::hopper {

inline constexpr int kLoaders = kCell / 32;

struct ServingParams {
  /// Their boxes have `job.run` rows. If that is 0, keys and values come by cp.async.
  HeadsMap k, v;
  serving::Job job;
  /// Keys are read again only if a key head has several tiles of rows.
  ptx::Reuse reuse;
};

/// What a warp that has scored a cell tells the one that has the same rows of the other columns.
struct Handover {
  uint4 weights[kCell / 16][32];
  /// For each lane's two rows, what O must first be multiplied by. At the end, what it must last be.
  float2 factors[8];
  tile::Pipeline<1> turns;
};

template <class ElementType, int kShapeIndex, serving::Call kCallKind>
struct ServingConfig {
  using Element = ElementType;
  static constexpr serving::Call kCall = kCallKind;
  static constexpr bool kUsual = kCall == serving::Call::kUsual;
  static constexpr ServingShape kShape = kServingShapes[kShapeIndex];
  static constexpr int kDim = kShape.dim, kValueDim = kShape.value_dim, kStages = kShape.stages;
  /// The values are the keys' first columns, and the warpgroups share their rows.
  static constexpr bool kLatent = kDim == serving::kLatentDim;
  /// Whether there are registers for Q, which frees its buffer for the next item's.
  static constexpr bool kHoldsQueries = kDim <= 128;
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
    /// One without rows ends the kernel.
    serving::Item item_ring[kItems];
    serving::StartFinder finder;
    ptx::Barrier found;
    tile::Pipeline<kItems> items;
    tile::Pipeline<1> queries;
    tile::Pipeline<kStages> cells;

    ANYMASK_DEVICE serving::Item& item(uint32_t turn) { return item_ring[items.stage(turn)]; }

    /// Calls `visit(item, turn)` for each item that the scheduler sends.
    template <class Visit>
    ANYMASK_DEVICE void for_each_item(Visit visit) {
      // With the test at the top, the compiler takes the loop for divergent, and keeps no descriptor in a uniform
      // register.
      items.wait(0);
      for (uint32_t turn = 0; !item(turn).tile.rows.empty(); items.wait(++turn)) {
        visit(item(turn), turn);
        items.release(turn);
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
