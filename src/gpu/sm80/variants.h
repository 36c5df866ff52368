// The cp.async and mma.sync kernels that are built. A problem runs on the first row that it and the GPU fit.
#pragma once

#include "gpu/common/variant.h"

namespace anymask::sm80 {

using gpu::kIdentity, gpu::kRuntime, gpu::kMiddleGpu, gpu::kLargeGpu, gpu::Variant;

struct ForwardShape {
  int dim, value_dim;
  /// Mask tiles of queries in a CTA. Each of its four warps has 16 rows of each.
  int q_mask_tiles;
  /// How many must fit an SM's registers.
  int ctas_per_sm = 1;

  constexpr int skips_together() const { return q_mask_tiles; }
};

inline constexpr Variant<ForwardShape> kForwardVariants[] = {
    {"d64", {64, 64, 2, 3}, kIdentity},
    {"d64_score_mod", {64, 64, 2}, kRuntime},
    {"d128", {128, 128, 2}, kIdentity},
    {"d128_score_mod", {128, 128, 2}, kRuntime},
    {"d256", {256, 256, 1}, kIdentity, 0, kMiddleGpu},
    {"d256_score_mod", {256, 256, 1}, kRuntime, 0, kMiddleGpu},
};

struct BackwardShape {
  int dim, value_dim;
  /// Mask tiles of keys in a CTA, which has four warps for each share of the columns of dK and dV.
  int kv_mask_tiles, column_shares;
  /// V is loaded again in each iteration, into Q's buffer.
  bool compact = false;
};

inline constexpr BackwardShape kBackward64{64, 64, 1, 1};

inline constexpr Variant<BackwardShape> kBackwardVariants[] = {
    {"d64", {64, 64, 2, 1}, kIdentity, 0, kLargeGpu},
    {"d64_compact", kBackward64, kIdentity},
    {"d64_score_mod", kBackward64, kRuntime},
    {"d128", {128, 128, 2, 2}, kIdentity, 0, kLargeGpu},
    {"d128_score_mod", {128, 128, 2, 2}, kRuntime, 0, kLargeGpu},
    {"d128_compact", {128, 128, 1, 1, true}, kIdentity},
    {"d128_compact_score_mod", {128, 128, 1, 1, true}, kRuntime},
    {"d256", {256, 256, 1, 2}, kIdentity, 0, kLargeGpu},
    {"d256_score_mod", {256, 256, 1, 2}, kRuntime, 0, kLargeGpu},
    {"d256_compact", {256, 256, 1, 2, true}, kIdentity, 0, kMiddleGpu},
    {"d256_compact_score_mod", {256, 256, 1, 2, true}, kRuntime, 0, kMiddleGpu},
};

struct DecodeShape {
  int dim, value_dim;
  /// A Q tile's rows, a stage's keys, and the warps that divide O's columns.
  int rows, stage_keys, column_shares;
  /// The most that the registers leave room for.
  int ctas_per_sm;
};

inline constexpr Variant<DecodeShape> kDecodeVariants[] = {
    {"d64", {64, 64, 64, 64, 1, 3}},
    {"d128", {128, 128, 64, 64, 1, 2}},
    {"d256", {256, 256, 64, 32, 1, 2}, kRuntime, 0, kMiddleGpu},
    {"mla", {kMaxDim, kMaxValueDim, 16, 32, 2, 2}, kRuntime, 0, kMiddleGpu},
};

struct HeadDims {
  int dim, value_dim;
};

inline constexpr Variant<HeadDims> kScoresOnlyVariants[] = {{"d256", {kMaxTiledDim, kMaxTiledDim}}};

}  // namespace anymask::sm80
