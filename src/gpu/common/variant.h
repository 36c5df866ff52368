// What the GPU back ends say and do alike when they choose a kernel.
#pragma once

#include <string>
#include <string_view>

#include "core/check.h"
#include "core/elements.h"
#include "core/gpu.h"

namespace anymask::gpu {

inline std::string lacks_capability(const Properties& card, std::string_view needed) {
  return text("it needs compute capability ", needed, ", and the ", card.name, " has ", card.capability / 10, ".",
              card.capability % 10);
}

inline void check_element_type(DType dtype) {
  require<TypeError>(size_of(dtype) <= 2, "q has type ", dtype,
                     ", but on a GPU it must be bfloat16 or float16; convert q, k and v, or use autocast");
}

/// Calls `launch.operator()<Element>()` for a 16-bit type.
template <class Launch>
void with_element(DType dtype, Launch launch) {
  dtype == DType::kBFloat16 ? launch.template operator()<BFloat16>() : launch.template operator()<Float16>();
}

}  // namespace anymask::gpu
