// The compiler's vector types, as wide as the instruction set that this file is compiled for.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/portability.h"

namespace anymask::cpu::ANYMASK_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16, kVectorRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8, kVectorRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4, kVectorRegisters = 32;
#else
inline constexpr int kLanes = 4, kVectorRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector = Floats>
Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

inline void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof(vector)); }

/// Replaces each vector of a row by `change(vector, its first column)`.
template <class Change>
void update_row(float* row, int width, Change change) {
  for (int column = 0; column < width; column += kLanes) store(row + column, change(load(row + column), column));
}

inline Floats splat(float value) { return value - Floats{}; }

inline float sum_of_lanes(Floats vector) {
  float lanes[kLanes];
  store(lanes, vector);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

inline float greatest_lane(Floats vector) {
  float top = vector[0];
  for (int lane = 1; lane < kLanes; ++lane) top = max(top, float{vector[lane]});
  return top;
}

/// 0, 1, 2, ...
inline Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

/// 2^x for x up to 127. What would be nearly subnormal, and so slow, is exactly 0.
inline Floats exp2(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x + kRounder, fraction = x - (shifted - kRounder);
  // The Taylor series of e^(fraction * ln 2), whose eighth term is below float's precision.
  Floats series = splat(1.5252734e-5F);
  for (const float next : {1.5403530e-4F, 1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F, 2.4022651e-1F, kLn2, 1.0F}) {
    series = series * fraction + next;
  }
  const Ints exponent = ((bits_as<Ints>(shifted) + 127) & 0xff) << 23;
  return x < -110.0F ? Floats{} : series * bits_as<Floats>(exponent);
}

inline Floats tanh(Floats x) {
  const Floats size = x < 0.0F ? -x : x, square = x * x;
  const Floats decay = exp2(size * (-2 * kLog2E)), far = (1.0F - decay) / (1.0F + decay);
  // Near 0 that difference cancels, and the series takes over.
  Floats series = splat(62.0F / 2835);
  for (const float next : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F}) series = series * square + next;
  return size < 0.25F ? x * series : x < 0.0F ? -far : far;
}

}  // namespace anymask::cpu::ANYMASK_ISA
