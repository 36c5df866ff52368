// mma.sync: one warp adds the product of a 16 x 16 and a 16 x 8 matrix, all in registers, to four floats per thread.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/ptx/basics.cuh"

namespace anymask::ptx {

#define ANYMASK_MMA(type)                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "         \
      "{%0,%1,%2,%3};"                                       \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <class Element>
ANYMASK_DEVICE void mma(float* d, const uint32_t* a, const uint32_t* b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Element, BFloat16>) {
    ANYMASK_MMA("bf16");
  } else {
    ANYMASK_MMA("f16");
  }
#else
  // sm_75 has half the depth, and no bfloat16.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
  }
#endif
}

/// The same with a depth of 8, for floats that it rounds to TF32. It needs sm_80.
ANYMASK_DEVICE void mma_tf32(float* d, const float (&a)[4], const float (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  // The instruction ignores the low 13 bits, so adding half of that unit rounds to nearest.
  const auto rounded = [](float x) { return bits_as<uint32_t>(x) + (fabsf(x) < kInfinity ? 0x1000 : 0); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(rounded(a[0])), "r"(rounded(a[1])), "r"(rounded(a[2])), "r"(rounded(a[3])), "r"(rounded(b[0])),
        "r"(rounded(b[1])));
#endif
}

}  // namespace anymask::ptx
