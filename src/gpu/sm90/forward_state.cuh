// The forward kernel's parameters and shared memory. forward_consumer.cuh tells how they are used.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/common/forward.cuh"
#include "gpu/common/transposed_values.h"
#include "gpu/sm90/cta.cuh"
#include "gpu/sm90/score_mods.cuh"
#include "gpu/sm90/tile_counter.cuh"
#include "gpu/tile/long_sum.cuh"

namespace anymask::sm90 {

inline constexpr int kValueLoaders = 2;

struct alignas(16) QTile {
  int batch, head;
  int row;  // its first row of mask tiles
  int kv_head;
};

struct ForwardParams {
  TmaTensor q, k, v, out;
  BiasSource bias;
  /// What a PV GEMM in 8 bits reads (gpu/common/transposed_values.h).
  const std::byte* transposed_v;
  AttentionParams attn;
  View lse, max_score;
  Descales descales;
  gpu::RasterOrder order;
  TileCounter counter;
  /// Always 0, which the compiler cannot know.
  uint32_t zero;
  /// Computed on the host, so that an FMA takes it straight from the constant bank.
  float scale_log2;

  ANYMASK_DEVICE gpu::RowsOfQ rows_of(const QTile& tile, int warpgroup = 0) const {
    return {tile.batch, tile.head, {0, attn.shape.q_len}, tile.row + warpgroup};
  }
};

/// An iteration's descriptor: up to two mask tiles of keys, which need not be neighbours, for one Q tile.
struct ForwardIteration {
  /// kFirst and kLast are within a work tile, and kEnd ends the kernel. kPartial is for the first mask tile, and twice
  /// it for the second. kEndsPart and kEndsLongSum are for tile/long_sum.cuh.
  enum Flag {
    kFirst = 1,
    kLast = 2,
    kEnd = 4,
    kEndsTile = 8,
    kOddScale = 16,
    kPartial = 32,
    kAnyPartial = 3 * kPartial,
    kEndsPart = 128,
    kEndsLongSum = 256,
    /// The bits of some mask tile must be computed.
    kUnstored = 512
  };
  /// Where the flags hold a bit for each mask tile that a warpgroup skips, in this iteration and in the one before.
  static constexpr int kSkips = 10, kSkipped = 12;

  struct alignas(16) ForWarpgroup {
    /// Those of the mask tiles that are not skipped come first.
    int refs[2];
    int flags;
    /// With FP8 inputs, the scale times the descale factors. With kOddScale, softmax cannot fold it in.
    float scale;
  } warpgroups[2];
  int columns[2];
  Range valid_keys;
  HeadMask head;
  QTile queries;
  /// With kEndsTile: the Q tile whose last iteration came before this one.
  QTile ended;

  /// A warpgroup's part of the descriptor.
  template <class Config>
  ANYMASK_DEVICE static ForWarpgroup for_warpgroup(MaskRef first, MaskRef last, int flags, float scale = 1) {
    if (first != kFullRef) flags |= kPartial;
    if (Config::kKvMaskTiles > 1 && last != kFullRef) flags |= kPartial << 1;
    if (min(first, last) <= kUnstoredRef) flags |= kUnstored;
    return {{first, last}, flags, scale};
  }
};

template <class Variant>
struct ForwardConfig {
  using Params = ForwardParams;
  static constexpr ForwardShape kShape = Variant::kShape;
  /// Whether the rows are GQA-packed and the keys gathered (gather_forward.cuh).
  static constexpr bool kGathers = false;
  /// Whether the keys lie in pages, and the batch entries are requests (prefill.cuh).
  static constexpr bool kPaged = (Variant::kTraits & kPrefill) != 0;
  /// The type of Q and K. If it is FP8, that of O is bfloat16; and so is that of P and V, unless the call allows less.
  using QkElement = typename Variant::Element;
  static constexpr bool kFloat8 = sizeof(QkElement) == 1;
  using Element = std::conditional_t<kFloat8, BFloat16, QkElement>;
  static constexpr bool kFloat8Probs = (Variant::kTraits & anymask::kFloat8Probs) != 0;
  using Probability = std::conditional_t<kFloat8Probs, Float8, Element>;
  using Mod = typename Variant::Mod;
  static constexpr bool kFindsMax = (Variant::kTraits & kWantsMax) != 0;
  static constexpr int kWarpgroups = kShape.q_mask_tiles, kQTile = kWarpgroups * kMaskTile;
  static constexpr CtaShape kCta{kWarpgroups * kShape.ctas_per_sm == 2 ? 40 : 32, kWarpgroups, kShape.ctas_per_sm};
  static constexpr int kDim = round_up(kShape.dim, tile::kMmaK<QkElement>), kValueDim = kShape.value_dim,
                       kKvMaskTiles = kShape.kv_mask_tiles;
  static constexpr int kQueryStages = kShape.query_stages, kKeyStages = kShape.key_stages;
  static constexpr int kStagedColumns = kShape.staged_columns;
  static constexpr int kKvTile = kKvMaskTiles * kMaskTile;
  static constexpr bool kSkipPerWarpgroup = kShape.skip_per_warpgroup;
  /// The scheduler runs ahead of the loads to hide its own latency. Any further would unbalance the CTAs.
  static constexpr int kIterations = kKeyStages + kWarpgroups + 2;

  using Queries = tile::SharedTile<QkElement, kQTile, round_up(kDim, 128 / sizeof(QkElement))>;
  using Keys = tile::SharedTile<QkElement, kKvTile, Queries::kColumns>;
  using Values = std::conditional_t<kFloat8Probs, gpu::TransposedValues<kValueDim, kKvTile>,
                                    tile::SharedTile<Element, kKvTile, round_up(kValueDim, kSlabColumns)>>;
  using LongSum = tile::LongSum<Probability, kValueDim / 2>;

  ANYMASK_DEVICE static const AttentionParams& attn(const Params& params) { return params.attn; }

  struct Shared {
    Queries q[kQueryStages];
    Keys k[kKeyStages];
    Values v[kKeyStages];
    /// It comes with K.
    [[no_unique_address]] BiasStages<Mod, tile::SharedTile<Element, kQTile, kKvTile>, kKeyStages> bias;
    tile::SharedTile<Element, kQTile, kStagedColumns> out;
    /// One TMA box of the output, for the Q tiles that see nothing.
    uint4 zeros[kPaged ? 1 : kWarpRows * kSlabColumns * sizeof(Element) / 16];
    /// For each iteration, where every 16 of its keys are.
    decode::Slot slots[kPaged ? kIterations : 1][kPaged ? kKvTile / kWarpRows : 1];
    ForwardIteration ring[kIterations];
    tile::Pipeline<kIterations> iterations;
    tile::Pipeline<kQueryStages> queries;
    tile::Pipeline<kKeyStages> keys, values;
    ptx::Mbarrier values_landed[kValueLoaders], counter_open;

    ANYMASK_DEVICE ForwardIteration& iteration(uint32_t n) { return ring[iterations.stage(n)]; }
  };
};

}  // namespace anymask::sm90
