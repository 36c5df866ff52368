// Where each packed format keeps the bit of a pair. In all four, its place is a sum of three parts: one for the batch
// entry, one for the query and one for the key. So each is a table, which the planner reads as it lies.
#pragma once

#include <cstdint>

#include "anymask/formats.h"
#include "core/portability.h"
#include "core/view.h"

namespace anymask::mask {

using formats::Format;

/// One batch entry's bits.
struct PackedEntry {
  int64_t first_bit;
  int q_len, kv_len;
  /// The keys that a row has room for.
  int row_keys;
};

struct PackedLayout {
  Format format;
  int warps_m, warps_n;
  /// The side of the fmha formats' squares.
  int side;
  int batch;
  View q_lengths, kv_lengths;
  /// The keys that a trtllm row has room for. If it is 0, the number of words tells.
  int row_keys = 0;

  /// The most keys, chosen so that a key's part fits 32 bits.
  static constexpr int kMaxKeys = 1 << 25;
  /// A trtllm row holds a multiple of so many keys.
  static constexpr int kRowStep = 256;

  ANYMASK_HD bool is_square() const { return format == Format::kFmhaV1 || format == Format::kFmhaV1Volta; }

  ANYMASK_HD int length(const View& lengths, int entry) const {
    return static_cast<int>(clamp<int64_t>(lengths.index(entry), 0, is_square() ? side : kMaxKeys));
  }

  /// An entry but for its first bit, given the width of a trtllm row.
  ANYMASK_HD PackedEntry entry(int index, int width) const {
    const int keys = length(kv_lengths, index);
    return {0, length(q_lengths, index), keys, format == Format::kTrtLlm ? width : keys};
  }

  ANYMASK_HD int64_t bits(const PackedEntry& entry) const {
    if (is_square()) return int64_t{side} * 64 * warps_n;
    if (format == Format::kTrtLlm) return round_up<int64_t>(entry.q_len, 128) * entry.row_keys;
    return round_up(int64_t{entry.q_len} * entry.kv_len, 8);
  }

  ANYMASK_HD int64_t query_part(const PackedEntry& entry, int64_t r) const {
    const auto at = [](int64_t word, int64_t bit) { return 32 * word + bit; };
    const int64_t block = r / 16, warp = 32 * (block / warps_m * warps_m * warps_n + block % warps_m);
    switch (format) {
      case Format::kFmhaV1: return at(warp + 4 * (r % 8), 2 * (r / 8 % 2));
      case Format::kFmhaV1Volta: return at(warp + 16 * (r / 8 % 2) + r % 8, 0);
      case Format::kTrtLlm: return at(r / 64 * 2 * entry.row_keys + 32 * (block % 4) + 4 * (r % 8), 2 * (r / 8 % 2));
      default: return r * entry.row_keys;
    }
  }

  ANYMASK_HD uint32_t key_part(uint32_t c) const {
    const auto at = [](uint32_t word, uint32_t bit) { return 32 * word + bit; };
    const uint32_t warp = 32 * warps_m * (c / 16 % warps_n), eighth = 8 * (c / 16 / warps_n) + 4 * (c / 8 % 2);
    switch (format) {
      case Format::kFmhaV1: return at(warp + c % 8 / 2, eighth + c % 2);
      case Format::kFmhaV1Volta: return at(warp + 8 * (c / 4 % 2), eighth + c % 4);
      case Format::kTrtLlm: return at(128 * (c / 64) + c % 8 / 2, 4 * (c / 8 % 8) + c % 2);
      default: return c;
    }
  }
};

/// Checks what can be checked without reading the lengths.
PackedLayout make_packed_layout(const formats::Packing& packing);

/// Why an fmha square cannot have this side, or nothing.
std::string why_not_a_side(const PackedLayout& layout, int64_t side);

/// masks::packed, but for the check that reads the lengths.
Mask packed_without_waiting(const Tensor& words, const formats::Packing& packing);

}  // namespace anymask::mask
