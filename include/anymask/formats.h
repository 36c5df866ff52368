// Masks in the packed layouts of other libraries. docs/formats.md has the layouts.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "anymask/context.h"
#include "anymask/mask.h"
#include "anymask/tensor.h"

namespace anymask {
namespace formats {

enum class Format { kFmhaV1, kFmhaV1Volta, kTrtLlm, kFlashInfer };

std::string to_string(Format format);

/// uint8 for FlashInfer's, and int32 for the others.
DType word_type(Format format);

struct Packing {
  Format format;
  /// [B] each, on the device of the words.
  Tensor q_lengths, kv_lengths;
  /// (WM, WN), for the two fmha formats only.
  std::optional<std::array<int64_t, 2>> warps = {};
};

/// How many words `pack` writes for booleans of this shape. It waits for the GPU, to read the lengths.
int64_t word_count(const Tensor& visible, const Packing& packing, const Context& context = {});

/// Turns booleans [B, Lq, Lk] into flat words, leaving all padding 0. It waits for the GPU, to check their number.
void pack(const Tensor& visible, const Packing& packing, const Tensor& words, const Context& context = {});

}  // namespace formats

namespace masks {

/// The pair lies within the lengths and its bit is set. This call waits for the GPU, to check the number of words;
/// planning the mask does not.
Mask packed(const Tensor& words, const formats::Packing& packing, const Context& context = {});

}  // namespace masks
}  // namespace anymask
