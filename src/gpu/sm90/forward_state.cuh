// The forward kernel's parameters and shared memory. forward.cuh tells how they are used.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/common/forward.cuh"
#include "gpu/sm90/cta.cuh"
#include "gpu/sm90/tile_counter.cuh"
#include "gpu/tile/long_sum.cuh"

namespace anymask::sm90 {

inline constexpr int kValueLoaders = 2;

struct ForwardParams {
  TmaTensor q, k, v, out;
  AttentionParams attn;
  View lse;
  Descales descales;
  gpu::RasterOrder order;
  TileCounter counter;
  /// Always 0, which the compiler cannot know.
  uint32_t zero;
  /// Computed on the host, so that an FMA takes it straight from the constant bank.
  float scale_log2 = attn.score_options.scale * kLog2E;
};

struct alignas(16) QTile {
  int batch, head;
  int row;  // its first row of mask tiles
  int kv_head;
};

/// An iteration's descriptor: up to two mask tiles of keys, which need not be neighbours, for one Q tile.
struct ForwardIteration {
  /// kFirst and kLast are within a work tile, and kEnd ends the kernel. kPartial is for the first mask tile, and twice
  /// it for the second. The last two are for tile/long_sum.cuh.
  enum Flag {
    kFirst = 1,
    kLast = 2,
    kEnd = 4,
    kEndsTile = 8,
    kOddScale = 16,
    kPartial = 32,
    kEndsPart = 128,
    kEndsLongSum = 256
  };
  /// Where the flags hold a bit for each mask tile that a warpgroup skips, in this iteration and in the one before.
  static constexpr int kSkips = 9, kSkipped = 11;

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

  /// A warpgroup's part of the descriptor. `skipped` is what it skipped in the iteration before, and is updated.
  template <class Config>
  ANYMASK_DEVICE static ForWarpgroup for_warpgroup(MaskRef first, MaskRef last, int flags, float scale, int& skipped) {
    if constexpr (Config::kSkipPerWarpgroup) {
      int skips = (first == kEmptyRef ? 1 : 0) | (last == kEmptyRef ? 2 : 0);
      // A Q tile's first iteration keeps one mask tile, since its PV GEMM is what overwrites the old O.
      if (skips == 3 && (flags & kFirst)) skips = 2;
      if (skips == 1) first = last;
      flags |= skips << kSkips | skipped << kSkipped;
      skipped = skips;
    }
    if (first != kFullRef) flags |= kPartial;
    if (Config::kKvMaskTiles > 1 && last != kFullRef) flags |= kPartial << 1;
    return {{first, last}, flags, scale};
  }
};

template <class Variant>
struct ForwardConfig {
  using Params = ForwardParams;
  static constexpr ForwardShape kShape = Variant::kShape;
  /// Whether the rows are GQA-packed and the keys gathered (gather_forward.cuh).
  static constexpr bool kGathers = false;
  /// The type of Q and K. If it is FP8, that of P, V and O is bfloat16, which keeps long rows accurate.
  using QkElement = typename Variant::Element;
  static constexpr bool kFloat8 = sizeof(QkElement) == 1;
  using Element = std::conditional_t<kFloat8, BFloat16, QkElement>;
  using Mod = typename Variant::Mod;
  static constexpr bool kHasScoreMod = !Mod::kIsIdentity;
  static constexpr int kWarpgroups = kShape.q_mask_tiles, kQTile = kWarpgroups * kMaskTile;
  static constexpr CtaShape kCta = kWarpgroups == 2
                                       ? CtaShape{.producer_registers = 40}
                                       : CtaShape{.producer_registers = 32, .consumer_warpgroups = 1, .ctas_per_sm = 3};
  static constexpr int kDim = round_up(kShape.dim, 128 / int{sizeof(QkElement)}), kValueDim = kShape.value_dim,
                       kKvMaskTiles = kShape.kv_mask_tiles;
  static constexpr int kQueryStages = kShape.query_stages, kKeyStages = kShape.key_stages;
  static constexpr int kStagedColumns = kShape.staged_columns;
  static constexpr int kKvTile = kKvMaskTiles * kMaskTile;
  static constexpr bool kSkipPerWarpgroup = kShape.skip_per_warpgroup;
  /// The scheduler runs ahead of the loads to hide its own latency. Any further would unbalance the CTAs.
  static constexpr int kIterations = kKeyStages + kWarpgroups + 2;

  using Queries = tile::SharedTile<QkElement, kQTile, kDim>;
  using Keys = tile::SharedTile<QkElement, kKvTile, kDim>;
  using Values = tile::SharedTile<Element, kKvTile, kValueDim>;
  using LongSum = tile::LongSum<Element, kValueDim / 2>;
  using KeySource = DenseSource<Keys>;
  using ValueSource = DenseSource<Values>;

  ANYMASK_DEVICE static const AttentionParams& attn(const Params& params) { return params.attn; }

  struct Shared {
    Queries q[kQueryStages];
    Keys k[kKeyStages];
    Values v[kKeyStages];
    tile::SharedTile<Element, kQTile, kStagedColumns> out;
    /// One TMA box of the output, for the Q tiles that see nothing.
    uint4 zeros[kWarpRows * kSlabColumns * sizeof(Element) / 16];
    ForwardIteration ring[kIterations];
    tile::Pipeline<kIterations> iterations;
    tile::Pipeline<kQueryStages> queries;
    tile::Pipeline<kKeyStages> keys, values;
    ptx::Mbarrier values_landed[kValueLoaders], counter_open;

    ANYMASK_DEVICE ForwardIteration& iteration(uint32_t n) { return ring[iterations.stage(n)]; }
  };
};

}  // namespace anymask::sm90
