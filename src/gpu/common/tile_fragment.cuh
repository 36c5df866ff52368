// What the mask, the score options and dropout do to a thread's share of one cell, for every GPU back end.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "gpu/tile/fragment.cuh"

namespace anymask::gpu {

/// A thread's share of the cell at (row, column) of the plan. With Major::kKey it holds the transposed scores.
template <Major kMajor>
struct TileFragment {
  const AttentionParams& attn;
  const HeadMask& head;
  int row, column;
  int thread;  // of 128

  ANYMASK_DEVICE int query(int n) const { return row * kMaskTile + within(n, Major::kQuery); }
  ANYMASK_DEVICE int key(int n) const { return column * kMaskTile + within(n, Major::kKey); }

  /// A bit for each visible pair.
  ANYMASK_DEVICE uint32_t visible(int ref) const {
    return ANYMASK_RARELY(ref <= kUnstoredRef) ? computed(ref) : stored(ref);
  }

  ANYMASK_DEVICE uint32_t computed(int ref) const { return attn.plan.evaluate<kMajor>(head, row, column, ref, thread); }

  /// It gives 0 for the slots that are computed.
  ANYMASK_DEVICE uint32_t stored(int ref) const {
    const uint32_t* words = attn.plan.stored(ref);
    const uint32_t plain = ref == kFullRef ? kAllVisible : 0;
    if constexpr (kMajor == Major::kQuery) return ptx::load_if(words + thread, ref >= 0, plain);
    if (ref < 0) return plain;
    return tile::transposed_word(
        thread, [&](int word, int byte) { return __ldg(bits_as<const uint8_t*>(words + word) + byte); });
  }

  /// A bit for each pair that dropout keeps.
  ANYMASK_DEVICE uint32_t kept() const {
    const int batch_head = attn.batch_head(head.batch, head.head);
    if constexpr (kMajor == Major::kQuery) return attn.dropout.kept_word(batch_head, row, column, thread);
    return tile::transposed_word(
        thread, [&](int word, int byte) { return attn.dropout.kept_byte(batch_head, row, column, word, byte); });
  }

  /// Turns the products q·k of accumulators `first` and on into scores, and gives the softcap's derivatives.
  /// Bit 0 of `visible` is that of accumulator `first`.
  template <int kCount>
  ANYMASK_DEVICE void apply_options(float* values, int first, uint32_t visible, float (&derivatives)[kCount]) const {
    const ScoreOptions& score_options = attn.score_options;
    if (score_options.softcap != 0) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) values[n] = score_options.capped(values[n], derivatives[n], ptx::tanh);
    } else {
#pragma unroll
      for (int n = 0; n < kCount; ++n) values[n] *= score_options.scale, derivatives[n] = 1;
    }
    if (score_options.bias) {
      score_options.bias.dtype == DType::kFloat32 ? add_bias<float, kCount>(values, first, visible)
                                                  : add_bias<uint16_t, kCount>(values, first, visible);
    }
    if (score_options.alibi_slopes) {
      const float slope = score_options.alibi_slopes.real(head.batch, head.head);
      const auto corner = static_cast<float>(query(first) + head.shift - key(first));
      constexpr int kSign = kMajor == Major::kQuery ? 1 : -1;
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const float distance = corner + kSign * (fragment_row(0, n) - fragment_column(0, n));
        values[n] = ScoreOptions::with_alibi(values[n], slope, distance);
      }
    }
  }

 private:
  ANYMASK_DEVICE int within(int n, Major side) const {
    return side == kMajor ? fragment_row(thread, n) : fragment_column(thread, n);
  }

  /// Only visible pairs are read, and they all lie inside the tensor.
  template <class Raw, int kCount>
  ANYMASK_DEVICE void add_bias(float* values, int first, uint32_t visible) const {
    const View& bias = attn.score_options.bias;
    const int64_t down = bias.strides[kMajor == Major::kQuery ? 2 : 3],
                  across = bias.strides[kMajor == Major::kQuery ? 3 : 2];
    const Raw* at = bias.as<Raw>() + bias.offset(head.batch, head.head, query(first), key(first));
    const bool is_bfloat16 = bias.dtype == DType::kBFloat16;
#pragma unroll
    for (int n = 0; n < kCount; n += 4, at += 8 * across) {
      const Raw* places[] = {at, at + across, at + 8 * down, at + 8 * down + across};
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const Raw raw = ptx::load_if(places[corner], visible & 1U << (n + corner), Raw{});
        values[n + corner] = attn.score_options.biased(values[n + corner], widen(raw, is_bfloat16));
      }
    }
  }

  ANYMASK_DEVICE static float widen(float value, bool /*is_bfloat16*/) { return value; }
  ANYMASK_DEVICE static float widen(uint16_t bits, bool is_bfloat16) {
    const auto as_bfloat16 = static_cast<float>(BFloat16{bits}), as_float16 = static_cast<float>(Float16{bits});
    return is_bfloat16 ? as_bfloat16 : as_float16;
  }
};

/// A producer warp prefetches the stored bits of two mask tiles into L1, for the consumers that will apply them.
ANYMASK_DEVICE void prefetch_bits(const planning::PlanView& plan, const MaskRef (&refs)[2]) {
  const int lane = ptx::lane(), ref = refs[lane / 4 % 2];
  ptx::prefetch_if(plan.stored(ref) + 32 * (lane % 4), ref >= 0 && lane < 8);
}

}  // namespace anymask::gpu
