// What the mask, the score options and dropout do to a thread's share of one cell, for every GPU back end.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "gpu/tile/fragment.cuh"

namespace anymask::tile {

using planning::Major;

/// One head of one batch entry, with what the plan says of it.
struct alignas(16) Head {
  planning::Band band;
  int batch, head, plane;
  /// A query's position is its index plus this.
  int shift;

  ANYMASK_DEVICE static Head of(const Setting& setting, int batch, int head) {
    const planning::PlanView& plan = setting.plan;
    const int q_len = setting.shape.q_len, filled = plan.bands.filled(batch);
    return {plan.bands.of(batch, q_len, filled), batch, head, plan.plane(batch, head, setting.shape.heads),
            filled - q_len};
  }
};

/// A thread's share of the cell at (row, column) of the plan. With Major::kKey it holds the transposed scores.
template <Major kMajor>
struct CellShare {
  const Setting& setting;
  const Head& head;
  int row, column;
  int thread;  // of 128

  ANYMASK_DEVICE int query(int n) const { return row * planning::kCell + within(n, Major::kQuery); }
  ANYMASK_DEVICE int key(int n) const { return column * planning::kCell + within(n, Major::kKey); }

  /// A bit for each visible pair.
  ANYMASK_DEVICE uint32_t visible(int slot) const {
    return ANYMASK_RARELY(slot <= planning::kUnstoredSlot) ? computed(slot) : stored(slot);
  }

  ANYMASK_DEVICE uint32_t computed(int slot) const {
    if (planning::is_band_slot(slot)) return planning::Band::of_slot(slot).seen_from<kMajor>().word(thread);
    return setting.plan.evaluate<kMajor>(head.band, head.plane, row, column, thread);
  }

  /// It gives 0 for the slots that are computed.
  ANYMASK_DEVICE uint32_t stored(int slot) const {
    const uint32_t* words = setting.plan.stored(slot);
    const uint32_t plain = slot == planning::kFullSlot ? planning::kAllVisible : 0;
    if constexpr (kMajor == Major::kQuery) return ptx::load_if(words + thread, slot >= 0, plain);
    if (slot < 0) return plain;
    return transposed_word(thread,
                           [&](int word, int byte) { return __ldg(bits_as<const uint8_t*>(words + word) + byte); });
  }

  /// A bit for each pair that dropout keeps.
  ANYMASK_DEVICE uint32_t kept() const {
    const int unit = setting.unit(head.batch, head.head);
    if constexpr (kMajor == Major::kQuery) return setting.dropout.kept_word(unit, row, column, thread);
    return transposed_word(
        thread, [&](int word, int byte) { return setting.dropout.kept_byte(unit, row, column, word, byte); });
  }

  /// Turns the products q·k of accumulators `first` and on into scores, and gives the softcap's derivatives.
  /// Bit 0 of `visible` is that of accumulator `first`.
  template <int kCount>
  ANYMASK_DEVICE void apply_options(float* values, int first, uint32_t visible, float (&derivatives)[kCount]) const {
    const score::Scoring& scoring = setting.scoring;
    if (scoring.softcap != 0) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) values[n] = scoring.capped(values[n], derivatives[n], ptx::tanh);
    } else {
#pragma unroll
      for (int n = 0; n < kCount; ++n) values[n] *= scoring.scale, derivatives[n] = 1;
    }
    if (scoring.bias) {
      scoring.bias.dtype == DType::kFloat32 ? add_bias<float, kCount>(values, first, visible)
                                            : add_bias<uint16_t, kCount>(values, first, visible);
    }
    if (scoring.alibi_slopes) {
      const float slope = scoring.alibi_slopes.real(head.batch, head.head);
      const auto corner = static_cast<float>(query(first) + head.shift - key(first));
      constexpr int kSign = kMajor == Major::kQuery ? 1 : -1;
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const float distance = corner + kSign * (planning::cell_row(0, n) - planning::cell_column(0, n));
        values[n] = score::Scoring::with_alibi(values[n], slope, distance);
      }
    }
  }

 private:
  ANYMASK_DEVICE int within(int n, Major side) const {
    return side == kMajor ? planning::cell_row(thread, n) : planning::cell_column(thread, n);
  }

  /// Only visible pairs are read, and they all lie inside the tensor.
  template <class Raw, int kCount>
  ANYMASK_DEVICE void add_bias(float* values, int first, uint32_t visible) const {
    const View& bias = setting.scoring.bias;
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
        values[n + corner] = setting.scoring.biased(values[n + corner], widen(raw, is_bfloat16));
      }
    }
  }

  ANYMASK_DEVICE static float widen(float value, bool /*is_bfloat16*/) { return value; }
  ANYMASK_DEVICE static float widen(uint16_t bits, bool is_bfloat16) {
    const auto as_bfloat16 = static_cast<float>(BFloat16{bits}), as_float16 = static_cast<float>(Float16{bits});
    return is_bfloat16 ? as_bfloat16 : as_float16;
  }
};

}  // namespace anymask::tile
