// A variant is one row of a table in a variants.h. The tables drive instantiation, dispatch and tests, so only listed
// rows are built, and never the cross product of their fields.
#pragma once

#include <array>
#include <utility>

#include "attention/backend.h"

namespace anymask::gpu {

/// The shared memory that a CTA may have on sm_75; on sm_86, sm_89 and sm_120; and on sm_80.
inline constexpr int kSmallGpu = 64 << 10, kMiddleGpu = 99 << 10, kLargeGpu = 163 << 10;

inline constexpr ScoreModKind kIdentity = ScoreModKind::kIdentity, kRuntime = ScoreModKind::kRuntime,
                              kSoftcap = ScoreModKind::kSoftcap, kAlibi = ScoreModKind::kAlibi,
                              kKeyBias = ScoreModKind::kKeyBias, kRelativeBias = ScoreModKind::kRelativeBias,
                              kDenseBias = ScoreModKind::kDenseBias, kDropout = ScoreModKind::kDropout;

/// `Shape` has the head dims and the tuning. Smaller head dims are padded with zeros as they are loaded.
template <class Shape>
struct Variant {
  std::string_view name;
  Shape shape;
  ScoreModKind score_mod = kRuntime;
  uint32_t traits = 0;
  /// Only the variants for kSmallGpu are built for sm_75.
  int shared_bytes = kSmallGpu;
};

/// A variant as a kernel's template argument.
template <class ElementType, int kArchitecture, auto kTuning, ScoreModKind kScoreMod, uint32_t kNeeds, int kBytes>
struct Built {
  using Element = ElementType;
  using Mod = ScoreMod<kScoreMod>;
  using WithRuntimeScoreMod = Built<ElementType, kArchitecture, kTuning, kRuntime, kNeeds, kBytes>;
  static constexpr auto kShape = kTuning;
  static constexpr int kArch = kArchitecture, kSharedBytes = kBytes;
  static constexpr uint32_t kTraits = kNeeds;
};

template <class Shape>
constexpr int skips_together(const Shape& shape) {
  if constexpr (requires { shape.skips_together(); }) return shape.skips_together();
  return 1;
}

template <class Shape>
constexpr int q_mask_tiles(const Shape& shape) {
  if constexpr (requires { shape.q_mask_tiles; }) return shape.q_mask_tiles;
  return 1;
}

/// Builds a table's variants of a kernel, which has a static function `launch`, for one type and architecture.
template <template <class> class Code, const auto& kTable, class Element, int kArch>
void instantiate(std::vector<Kernel>& kernels, std::string_view family, DType dtype) {
  const auto add = [&]<size_t kRow>() {
    constexpr auto kOwn = kTable[kRow];
    if constexpr (kArch > 75 || kOwn.shared_bytes <= kSmallGpu) {
      using Row = Built<Element, kArch, kOwn.shape, kOwn.score_mod, kOwn.traits, kOwn.shared_bytes>;
      const Signature takes{dtype, kOwn.shape.dim, kOwn.shape.value_dim, kOwn.score_mod, kOwn.traits};
      kernels.push_back({text(family, "_", kOwn.name, "_", dtype), &Code<Row>::launch, takes, kArch, kOwn.shared_bytes,
                         skips_together(kOwn.shape), q_mask_tiles(kOwn.shape)});
    }
  };
  [&]<size_t... kRows>(std::index_sequence<kRows...>) {
    (add.template operator()<kRows>(), ...);
  }(std::make_index_sequence<std::size(kTable)>());
}

}  // namespace anymask::gpu
