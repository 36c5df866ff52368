// wgmma: four warps multiply a 64 x 16 matrix A by a 16 x N matrix B into float registers, while they do other work. B
// is in shared memory, and A there or in registers. A GEMM is bracketed like this:
//
//   wgmma_fence(d);  wgmma(d, ...); ...  wgmma_commit();  (other work)  wgmma_wait<0>(d);
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/ptx/basics.cuh"
#include "gpu/ptx/descriptor.h"

namespace anymask::ptx {

/// Orders earlier register writes before the wgmmas that follow.
template <int kCount>
ANYMASK_DEVICE void wgmma_fence(float (&d)[kCount]) {
  fence_registers(d);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

ANYMASK_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until only the last `kPending` committed groups are still running. `results` are those that are then ready.
template <int kPending, class... Results>
ANYMASK_DEVICE void wgmma_wait(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (fence_registers(results), ...);
}

// Inline assembly needs every accumulator spelled out, by number and by name.
#define ANYMASK_NUMBERS_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define ANYMASK_NUMBERS_24 ANYMASK_NUMBERS_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define ANYMASK_NUMBERS_32 ANYMASK_NUMBERS_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define ANYMASK_NUMBERS_40 ANYMASK_NUMBERS_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define ANYMASK_NUMBERS_48 ANYMASK_NUMBERS_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define ANYMASK_NUMBERS_64 ANYMASK_NUMBERS_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define ANYMASK_NAMES_4(n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3])
#define ANYMASK_NAMES_16(n) ANYMASK_NAMES_4(n), ANYMASK_NAMES_4(n + 4), ANYMASK_NAMES_4(n + 8), ANYMASK_NAMES_4(n + 12)
#define ANYMASK_NAMES_32(n) ANYMASK_NAMES_16(n), ANYMASK_NAMES_16(n + 16)
#define ANYMASK_NAMES_24(n) ANYMASK_NAMES_16(n), ANYMASK_NAMES_4(n + 16), ANYMASK_NAMES_4(n + 20)
#define ANYMASK_NAMES_40(n) ANYMASK_NAMES_24(n), ANYMASK_NAMES_16(n + 24)
#define ANYMASK_NAMES_48(n) ANYMASK_NAMES_32(n), ANYMASK_NAMES_16(n + 32)
#define ANYMASK_NAMES_64(n) ANYMASK_NAMES_32(n), ANYMASK_NAMES_32(n + 32)

// p0 to p6 are the numbers of the operands that follow the accumulators.
#define ANYMASK_WGMMA(N, count, type, p0, p1, p2, p3, p4, p5, p6)                                                  \
  if constexpr (std::is_same_v<A, Descriptor>) {                                                                   \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #p0 ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type \
                 "." type " {" ANYMASK_NUMBERS_##count "}, %" #p3 ", %" #p1 ", p, 1, 1, %" #p4 ", %" #p2 ";}"      \
                 : ANYMASK_NAMES_##count(0)                                                                        \
                 : "r"(add), "l"(b.bits()), "n"(int{kTransposeB}), "l"(a.bits()), "n"(int{kTransposeA}));          \
  } else {                                                                                                         \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #p0 ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type \
                 "." type " {" ANYMASK_NUMBERS_##count "}, {%" #p3 ", %" #p4 ", %" #p5 ", %" #p6 "}, %" #p1        \
                                                       ", p, 1, 1, %" #p2 ";}"                                     \
                 : ANYMASK_NAMES_##count(0)                                                                        \
                 : "r"(add), "l"(b.bits()), "n"(int{kTransposeB}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));    \
  }

#define ANYMASK_WGMMA_OF_TYPE(type)                          \
  if constexpr (kN == 32) {                                  \
    ANYMASK_WGMMA(32, 16, type, 16, 17, 18, 19, 20, 21, 22)  \
  } else if constexpr (kN == 48) {                           \
    ANYMASK_WGMMA(48, 24, type, 24, 25, 26, 27, 28, 29, 30)  \
  } else if constexpr (kN == 64) {                           \
    ANYMASK_WGMMA(64, 32, type, 32, 33, 34, 35, 36, 37, 38)  \
  } else if constexpr (kN == 80) {                           \
    ANYMASK_WGMMA(80, 40, type, 40, 41, 42, 43, 44, 45, 46)  \
  } else if constexpr (kN == 96) {                           \
    ANYMASK_WGMMA(96, 48, type, 48, 49, 50, 51, 52, 53, 54)  \
  } else {                                                   \
    ANYMASK_WGMMA(128, 64, type, 64, 65, 66, 67, 68, 69, 70) \
  }

// An FP8 wgmma is twice as deep, and has no transposes.
#define ANYMASK_WGMMA_FLOAT8(N, count, p0, p1, p2, p3, p4, p5)                                                      \
  if constexpr (std::is_same_v<A, Descriptor>) {                                                                    \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #p0 ", 0; wgmma.mma_async.sync.aligned.m64n" #N                  \
                 "k32.f32.e4m3.e4m3 {" ANYMASK_NUMBERS_##count "}, %" #p2 ", %" #p1 ", p, 1, 1;}"                   \
                 : ANYMASK_NAMES_##count(0)                                                                         \
                 : "r"(add), "l"(b.bits()), "l"(a.bits()));                                                         \
  } else {                                                                                                          \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #p0 ", 0; wgmma.mma_async.sync.aligned.m64n" #N                  \
                 "k32.f32.e4m3.e4m3 {" ANYMASK_NUMBERS_##count "}, {%" #p2 ", %" #p3 ", %" #p4 ", %" #p5 "}, %" #p1 \
                                                               ", p, 1, 1;}"                                        \
                 : ANYMASK_NAMES_##count(0)                                                                         \
                 : "r"(add), "l"(b.bits()), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                            \
  }

/// d = A B, plus d if `accumulate`. `a` is a Descriptor or points to four registers; `d` points to kN / 2.
template <class Element, int kN, bool kTransposeA, bool kTransposeB, class A>
ANYMASK_DEVICE void wgmma(float* d, A a, Descriptor b, bool accumulate) {
  static_assert(kN == 128 || (kN % 16 == 0 && 32 <= kN && kN <= 96));
  const int add = accumulate;
  if constexpr (std::is_same_v<Element, Float8>) {
    static_assert(kN % 64 == 0 && !kTransposeA && !kTransposeB);
    if constexpr (kN == 64) {
      ANYMASK_WGMMA_FLOAT8(64, 32, 32, 33, 34, 35, 36, 37)
    } else {
      ANYMASK_WGMMA_FLOAT8(128, 64, 64, 65, 66, 67, 68, 69)
    }
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    ANYMASK_WGMMA_OF_TYPE("bf16")
  } else {
    static_assert(std::is_same_v<Element, Float16>);
    ANYMASK_WGMMA_OF_TYPE("f16")
  }
}

}  // namespace anymask::ptx
