#include <array>

#include "core/check.h"
#include "mask/node.h"
#include "mask/packed_layout.h"

namespace anymask {
namespace formats {
namespace {
constexpr std::array kNames = {"fmha_v1", "fmha_v1_volta", "trtllm", "flashinfer"};
}

std::string to_string(Format format) { return kNames.at(static_cast<size_t>(format)); }

DType word_type(Format format) { return format == Format::kFlashInfer ? DType::kUInt8 : DType::kInt32; }

}  // namespace formats

namespace mask {

PackedLayout make_packed_layout(const formats::Packing& packing) {
  Argument{"q_lengths", packing.q_lengths}.is_index().has_rank(1, "[batch]");
  Argument{"kv_lengths", packing.kv_lengths}.is_index().has_shape(packing.q_lengths.sizes());
  const auto batch = static_cast<int>(packing.q_lengths.shape[0]);
  PackedLayout layout{packing.format, 1, 1, 0, batch, View(packing.q_lengths), View(packing.kv_lengths)};
  require(packing.warps.has_value() == layout.is_square(), "warps ",
          layout.is_square() ? "must be given as (WM, WN)" : "has no meaning", " for the format ", packing.format);
  if (packing.warps) {
    const auto [m, n] = *packing.warps;
    require(1 <= m && m <= 32 && 1 <= n && n <= 32, "warps is ", *packing.warps, ", but each must be from 1 to 32");
    layout.warps_m = static_cast<int>(m), layout.warps_n = static_cast<int>(n);
  }
  return layout;
}

std::string why_not_a_side(const PackedLayout& layout, int64_t side) {
  const int64_t down = 16 * layout.warps_m, across = 16 * layout.warps_n;
  if (side % down == 0 && side % across == 0 && side <= 4 * across) return {};
  return text("with warps (", layout.warps_m, ", ", layout.warps_n, ") the side must be a multiple of ", down, " and ",
              across, ", and at most ", 4 * across);
}

Mask packed_without_waiting(const Tensor& words, const formats::Packing& packing) {
  PackedLayout layout = make_packed_layout(packing);
  Argument{"words", words}.has_type(formats::word_type(packing.format)).has_rank(1, "flat");
  require(words.shape[0] <= 1 || words.strides[0] == 1, "words must be contiguous");
  const int64_t words_per_side = int64_t{2} * layout.warps_n * layout.batch;
  if (layout.is_square() && layout.batch > 0) {
    layout.side = static_cast<int>(min(words.shape[0] / words_per_side, kMaxLength));
  }
  const auto check = [=](const Lengths& lengths) {
    require(!layout.is_square() || layout.batch == 0 || (lengths.queries == layout.side && lengths.keys == layout.side),
            "the mask's words are for squares of side ", layout.side, ", but there are ", lengths.queries,
            " queries and ", lengths.keys, " keys; a side of ", lengths.queries, " takes ",
            lengths.queries * words_per_side, " words");
    Argument{"the mask's q_lengths", packing.q_lengths}.has_values_in(0, lengths.queries);
    Argument{"the mask's kv_lengths", packing.kv_lengths}.has_values_in(0, lengths.keys);
  };
  const Packed kind{layout, words.data, words.shape[0] * size_of(words.dtype) * 8, nullptr};
  return make_mask(
      Call{make_mask(kind),
           text("packed(", words, ", \"", packing.format, "\")"),
           {{"words", words}, {"q_lengths", packing.q_lengths, layout.batch}, {"kv_lengths", packing.kv_lengths}},
           check});
}

}  // namespace mask
}  // namespace anymask
