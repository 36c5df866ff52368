// The plain kernels that are built. They take every head dim, mask and option, and differ only in how they multiply.
#pragma once

#include "gpu/common/variant.h"

namespace anymask::generic {

using gpu::kRuntime, gpu::Variant;

/// The instruction of the GEMMs (math.cuh).
enum class Instruction { kMmaSync, kWmma, kTf32, kFma };

struct Shape {
  Instruction instruction;
  int dim = kMaxDim, value_dim = kMaxValueDim;
};

/// `hopper` and `portable` fall back on this one, for lists and wide heads that no tuned kernel takes.
inline constexpr Variant<Shape> kMmaSyncVariants[] = {{"any", {Instruction::kMmaSync}}};

inline constexpr Variant<Shape> kFloat16Variants[] = {{"wmma", {Instruction::kWmma}}};

inline constexpr Variant<Shape> kFloat32Variants[] = {
    {"tf32", {Instruction::kTf32}, kRuntime, kAllowsTf32},
    {"fma", {Instruction::kFma}},
};

}  // namespace anymask::generic
