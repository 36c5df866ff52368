// The decode kernel's parameters and shared memory. decode.cuh tells how they are used.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/common/transposed_values.h"
#include "gpu/sm90/cta.cuh"
#include "gpu/sm90/handover.cuh"

namespace anymask::sm90 {

inline constexpr int kLoaders = kMaskTile / 32;

struct DecodeKernelParams {
  /// Their boxes have `args.contiguous_keys` rows. If that is 0, K and V come by cp.async.
  TmaTensor k, v;
  decode::DecodeArgs args;
  /// Keys are read again only if a KV head has several Q tiles.
  ptx::Reuse reuse;
};

template <class Variant>
struct DecodeConfig {
  /// The type of Q and the cache. If it is FP8, that of O is bfloat16; and P and V are float16, unless the call allows
  /// less.
  using Stored = typename Variant::Element;
  static constexpr bool kFloat8 = sizeof(Stored) == 1, kFloat8Probs = (Variant::kTraits & anymask::kFloat8Probs) != 0;
  using Element = std::conditional_t<kFloat8, BFloat16, Stored>;
  using Probability = std::conditional_t<kFloat8 && !kFloat8Probs, Float16, Stored>;
  static constexpr int kProbabilityWords = 8 * sizeof(Probability);
  static constexpr DecodeShape kShape = Variant::kShape;
  static constexpr bool kFast = (Variant::kTraits & kFastDecode) != 0;
  static constexpr decode::Path kPath = kFast ? decode::Path::kFast : decode::Path::kGeneral;
  static constexpr int kDim = kShape.dim, kValueDim = kShape.value_dim, kStages = kShape.stages;
  /// V aliases K's first columns, and the warpgroups share their rows.
  static constexpr bool kMla = kDim == kMaxDim;
  /// Whether there are registers for Q, which frees its buffer for the next work tile's.
  static constexpr bool kHoldsQueries = kDim <= 128;
  static constexpr int kRows = kMla ? kMaskTile : 2 * kMaskTile;

  static_assert(kMla || !kFloat8);
  static constexpr int kTileColumns = round_up(kDim, 128 / sizeof(Stored));
  static constexpr int kKeyBytes = (kTileColumns + (kMla ? 0 : kValueDim)) * sizeof(Stored);
  static constexpr int kQueuedWork = 3;

  using Values = tile::SharedTile<Stored, kMaskTile, kValueDim>;
  struct Nothing {};
  /// What the PV GEMM reads in place of an FP8 V (float8_values.cuh).
  using Converted =
      std::conditional_t<kFloat8Probs, gpu::TransposedValues<kValueDim, kMaskTile>,
                         std::conditional_t<kFloat8, tile::SharedTile<Float16, kMaskTile, kValueDim>, Nothing>>;

  struct Shared {
    tile::SharedTile<Stored, kRows, kTileColumns> q;
    tile::SharedTile<Stored, kMaskTile, kTileColumns> k[kStages];
    [[no_unique_address]] Converted converted;
    std::conditional_t<kMla, Handover<kProbabilityWords>[4], Values[kStages]> more;
    /// For each of the tile's tokens.
    decode::KeyBits bits[kStages][kRows];
    /// One without rows ends the kernel.
    decode::WorkTile ring[kQueuedWork];
    decode::StartFinder finder;
    ptx::Mbarrier found;
    tile::Pipeline<kQueuedWork> work_tiles;
    tile::Pipeline<1> queries;
    tile::Pipeline<kStages> kv_tiles;

    ANYMASK_DEVICE decode::WorkTile& work(uint32_t n_work) { return ring[work_tiles.stage(n_work)]; }

    /// Calls `visit(work, its number)` for each work tile that the scheduler sends.
    template <class Visit>
    ANYMASK_DEVICE void for_each_work_tile(Visit visit) {
      // With the test at the top, the compiler takes the loop for divergent, and keeps no descriptor in a uniform
      // register.
      work_tiles.wait(0);
      for (uint32_t n_work = 0; !work(n_work).tile.rows.empty(); work_tiles.wait(++n_work)) {
        visit(work(n_work), n_work);
        work_tiles.release(n_work);
      }
    }

    ANYMASK_DEVICE Values& v(uint32_t stage) {
      if constexpr (kMla) {
        return reinterpret_cast<Values&>(k[stage]);
      } else {
        return more[stage];
      }
    }
  };
};

}  // namespace anymask::sm90
