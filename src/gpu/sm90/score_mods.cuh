// A score modifier for each option alone. Unlike the one for any mixture, these are short enough for the tight loops of
// the kernels. One is made for each mask tile while its QK GEMM runs, and does its loads then; `apply` costs about one
// FMA for each score. As in attention/score_mod.h, it leaves out the factor `softmax_scale`.
//
// The backward pass calls `add_gradient` with dS, if the bias's gradient is wanted.
#pragma once

#include "attention/bias_tables.h"
#include "gpu/common/tile_fragment.cuh"
#include "gpu/sm90/tma_tensor.cuh"
#include "gpu/tile/warp_gemm.cuh"

namespace anymask::sm90 {

/// Where a kernel reads its bias: a table, or a tensor whose boxes are the kernel's queries by 64 keys.
struct BiasSource {
  TmaTensor dense;
  BiasTable table;

  static BiasSource make(ScoreModKind kind, Executor& executor, const AttentionParams& attn, int queries) {
    if (kind == ScoreModKind::kDenseBias) return {{aligned_bias(executor, attn), queries}, {}};
    if (kind == ScoreModKind::kKeyBias) return {{}, tabulate_key_bias(executor, attn)};
    return {{}, kind == ScoreModKind::kRelativeBias ? tabulate_relative_bias(executor, attn) : BiasTable{}};
  }

  /// One lane starts loading a dense bias from a row of mask tiles on, one slab for each of some columns.
  template <class Tile>
  ANYMASK_DEVICE void load(Tile& tile, const HeadMask& head, int row, const int* columns, ptx::Mbarrier& full) const {
#pragma unroll
    for (int n = 0; n < Tile::kSlabs; ++n)
      dense.load_slab(tile, n * kMaskTile, dense.row_box(head.batch, head.head, row * kMaskTile),
                      columns[n] * kMaskTile, full);
  }
};

/// The stages of a dense bias, which take no room in other kernels.
template <class Mod, class Tile, int kStages>
struct BiasStages {
  static constexpr int kBytes = 0;
  ANYMASK_DEVICE std::nullptr_t operator[](int /*stage*/) const { return nullptr; }
};

template <class Tile, int kStages>
struct BiasStages<ScoreMod<ScoreModKind::kDenseBias>, Tile, kStages> {
  static constexpr int kBytes = sizeof(Tile);
  Tile tiles[kStages];

  ANYMASK_DEVICE Tile* operator[](int stage) { return tiles + stage; }
};

/// A thread's 32 pairs lie on just 18 diagonals, since its second row is its first, moved by 8 both ways.
template <Major kMajor>
struct Diagonals {
  static constexpr int kCount = 18;

  ANYMASK_DEVICE static constexpr int of(int n) { return (n / 4 + 1 - half_of(n)) * 2 + n % 2; }

  /// What its distance has over that of the thread's first pair.
  ANYMASK_DEVICE static constexpr int distance(int diagonal) {
    return (kMajor == Major::kQuery ? -1 : 1) * (diagonal / 2 * 8 - 8 + diagonal % 2);
  }
};

using TileScores = tile::Accumulator<kMaskTile>;

/// Two for each of a thread's rows.
ANYMASK_DEVICE float4 four_sums(const TileScores& terms) {
  float sums[4] = {terms[0], terms[1], terms[2], terms[3]};
#pragma unroll
  for (int n = 4; n < 32; ++n) sums[n % 4] += terms[n];
  return {sums[0], sums[1], sums[2], sums[3]};
}

/// Far from the diagonal, all pairs add to one element of a relative bias's gradient. A thread sums those in a register
/// for as long as that element stays the same.
struct FarSum {
  /// (batch * heads + head) * 2, plus 1 for the table's first column; or -1.
  int place = -1;
  float sum = 0;

  /// The whole warp calls these.
  ANYMASK_DEVICE void add(const BiasGradients& to, const AttentionParams& attn, int at, float term) {
    if (ANYMASK_RARELY(at != place)) flush(to, attn), *this = {at, 0};
    sum += term;
  }

  ANYMASK_DEVICE void flush(const BiasGradients& to, const AttentionParams& attn) const {
    if (place < 0) return;
    const int heads = attn.shape.heads, column = place % 2 == 1 ? 0 : to.relative.last;
    ptx::red_add_if(own_copy(to, place / 2 / heads, place / 2 % heads) + column * to.relative.strides[3],
                    ptx::lane() == 0, Team<kWarp>::sum(sum));
  }

  /// The row of the gradient that this CTA adds to.
  ANYMASK_DEVICE static float* own_copy(const BiasGradients& to, int batch, int head) {
    return to.relative.as<float>() + to.relative.offset(batch, head) +
           (blockIdx.x & (to.relative_copies - 1)) * to.copy_elements;
  }
};

/// `stage` is that of a dense bias, in which the warp's rows start at `row` and the mask tile's keys at `column`.
template <ScoreModKind kKind, class Element, Major kMajor>
struct OwnScoreMod {
  using Fragment = gpu::TileFragment<kMajor>;

  ANYMASK_DEVICE void prepare(const Fragment&, const BiasSource&, auto /*stage*/, int /*row*/, int /*column*/) {}

  template <int kCount>
  ANYMASK_DEVICE void apply(float (&scores)[kCount], const ScoreOptions& options) const {
    if constexpr (kKind == ScoreModKind::kSoftcap) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) scores[n] = ptx::tanh(scores[n] * options.scale_over_softcap);
    }
  }
};

template <class Element, Major kMajor>
struct OwnScoreMod<ScoreModKind::kAlibi, Element, kMajor> {
  float slope, distance;

  ANYMASK_DEVICE void prepare(const gpu::TileFragment<kMajor>& fragment, const BiasSource&, auto, int, int) {
    const ScoreOptions& options = fragment.attn.score_options;
    slope = options.alibi_slopes.real(fragment.head.batch, fragment.head.head) / options.scale;
    distance = fragment.pair(0).distance;
  }

  ANYMASK_DEVICE void apply(TileScores& scores, const ScoreOptions&) const {
#pragma unroll
    for (int n = 0; n < 32; ++n)
      scores[n] -= slope * fabsf(distance + Diagonals<kMajor>::distance(Diagonals<kMajor>::of(n)));
  }
};

template <class Element, Major kMajor>
struct OwnScoreMod<ScoreModKind::kKeyBias, Element, kMajor> {
  static constexpr bool kByQuery = kMajor == Major::kQuery;
  float bias[kByQuery ? 16 : 2];

  ANYMASK_DEVICE void prepare(const gpu::TileFragment<kMajor>& fragment, const BiasSource& source, auto, int, int) {
    const float* keys = source.table.of(fragment.head) + fragment.column * kMaskTile;
    if constexpr (kByQuery) {
#pragma unroll
      for (int n = 0; n < 16; n += 4) {
        const float4 four = __ldg(reinterpret_cast<const float4*>(keys + fragment.thread % 4 * 16 + n));
        bias[n] = four.x, bias[n + 1] = four.y, bias[n + 2] = four.z, bias[n + 3] = four.w;
      }
    } else {
      keys += BiasTable::place(fragment_row(fragment.thread, 0));
      bias[0] = __ldg(keys), bias[1] = __ldg(keys + BiasTable::place(8));
    }
  }

  ANYMASK_DEVICE void apply(TileScores& scores, const ScoreOptions& options) const {
#pragma unroll
    for (int n = 0; n < 32; ++n)
      scores[n] = fmaf(scores[n], options.scale, bias[kByQuery ? n / 4 * 2 + n % 2 : half_of(n)]);
  }

  ANYMASK_DEVICE static void add_gradient(const BiasGradients& to, const gpu::TileFragment<kMajor>& fragment, uint32_t,
                                          const TileScores& ds, FarSum&) {
    const float4 sums = four_sums(ds);
    // Two of the four lanes that share the rows add one each.
    const float top = tile::row_sum(sums.x + sums.y), bottom = tile::row_sum(sums.z + sums.w);
    const int half = fragment.thread % 4, key = fragment.pair(0).key + 8 * half;
    ptx::red_add_if(to.dense.as<float>() + to.dense.offset(fragment.head.batch, fragment.head.head, 0, key),
                    half < 2 && key < fragment.attn.shape.kv_len, half == 0 ? top : bottom);
  }
};

template <class Element, Major kMajor>
struct OwnScoreMod<ScoreModKind::kRelativeBias, Element, kMajor> {
  using Own = Diagonals<kMajor>;
  /// That of the thread's first pair.
  const float* entry;
  float first;
  bool is_far, is_behind;

  /// Whether all of a warp's pairs lie beyond one end of the table.
  ANYMASK_DEVICE static bool lies_far(const RelativeBias& bias, int distance) {
    return __all_sync(ptx::kAllLanes,
                      distance >= bias.origin + kMaskTile || distance <= bias.origin - bias.last - kMaskTile);
  }

  ANYMASK_DEVICE void prepare(const gpu::TileFragment<kMajor>& fragment, const BiasSource& source, auto, int, int) {
    const RelativeBias& bias = fragment.attn.score_options.relative_bias;
    const int distance = fragment.pair(0).distance;
    const int column = bias.origin - clamp(distance, bias.origin - bias.last - kMaskTile, bias.origin + kMaskTile);
    entry = source.table.of(fragment.head) + BiasTable::kPadding + column;
    first = __ldg(entry), is_far = lies_far(bias, distance), is_behind = distance >= bias.origin;
  }

  ANYMASK_DEVICE void apply(TileScores& scores, const ScoreOptions& options) const {
    if (is_far) {
#pragma unroll
      for (int n = 0; n < 32; ++n) scores[n] = fmaf(scores[n], options.scale, first);
    } else {
#pragma unroll
      for (int n = 0; n < 32; ++n) scores[n] = fmaf(scores[n], options.scale, __ldg(entry - Own::distance(Own::of(n))));
    }
  }

  ANYMASK_DEVICE void add_gradient(const BiasGradients& to, const gpu::TileFragment<kMajor>& fragment, uint32_t,
                                   const TileScores& ds, FarSum& far) const {
    const HeadMask& head = fragment.head;
    if (is_far) {
      const float4 sums = four_sums(ds);
      const int place = 2 * fragment.attn.batch_head(head.batch, head.head) + (is_behind ? 1 : 0);
      return far.add(to, fragment.attn, place, sums.x + sums.y + (sums.z + sums.w));
    }
    float sums[Own::kCount];
#pragma unroll
    for (int n = 0; n < 32; ++n) sums[Own::of(n)] = half_of(n) == 0 || n < 4 ? ds[n] : sums[Own::of(n)] + ds[n];
    const int distance = fragment.pair(0).distance;
    float* row = FarSum::own_copy(to, head.batch, head.head);
    // A lane has the same diagonals as the one that is two rows and two columns on, and takes over its sums.
    const int lane = ptx::lane();
    const bool has_next = lane % 4 < 3 && lane < 24, has_third = lane % 4 < 2 && lane < 16,
               leads = lane % 4 == 0 || lane < 8;
#pragma unroll
    for (int n = 0; n < Own::kCount; ++n) {
      const float next = __shfl_down_sync(ptx::kAllLanes, sums[n], 9), two = sums[n] + (has_next ? next : 0);
      const float third = __shfl_down_sync(ptx::kAllLanes, two, 18), all = two + (has_third ? third : 0);
      ptx::red_add_if(row + to.relative.column(distance + Own::distance(n)) * to.relative.strides[3], leads && all != 0,
                      all);
    }
  }
};

template <class Element, Major kMajor>
struct OwnScoreMod<ScoreModKind::kDenseBias, Element, kMajor> {
  tile::Packed<kMaskTile> pairs;

  template <class Tile>
  ANYMASK_DEVICE void prepare(const gpu::TileFragment<kMajor>&, const BiasSource&, Tile* stage, int row, int column) {
    constexpr bool kTransposed = kMajor == Major::kKey;
    const auto operand =
        tile::operand_a<kTransposed>(*stage, kTransposed ? column + row : row, kTransposed ? 0 : column);
#pragma unroll
    for (int n = 0; n < 16; n += 4) operand.load(reinterpret_cast<uint32_t(&)[4]>(pairs[n]), 0, 4 * n);
#pragma unroll
    for (int n = 0; n < 16; ++n) pairs[n] = ptx::lowest_to_infinity<Element>(pairs[n]);
  }

  ANYMASK_DEVICE void apply(TileScores& scores, const ScoreOptions& options) const {
#pragma unroll
    for (int n = 0; n < 32; n += 2) {
      const float2 bias = ptx::unpack<Element>(pairs[n / 2]);
      scores[n] = fmaf(scores[n], options.scale, bias.x), scores[n + 1] = fmaf(scores[n + 1], options.scale, bias.y);
    }
  }

  /// The eight lanes of a column have neighbouring keys, so each add fills whole sectors of L2.
  ANYMASK_DEVICE static void add_gradient(const BiasGradients& to, const gpu::TileFragment<kMajor>& fragment,
                                          uint32_t visible, const TileScores& ds, FarSum&) {
    float* column = to.dense.as<float>() + offset_in(to.dense, fragment.pair(0));
    const int64_t stride = to.dense.strides[2];
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      ptx::red_add_if(column + n % 2 * stride + 8 * half_of(n), visible & 1U << n, ds[n]);
      if (n % 4 == 3) column += 8 * stride;
    }
  }
};

}  // namespace anymask::sm90
