// What code that runs on both the host and the GPU needs.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>

#ifdef __CUDACC__
#define ANYMASK_HD __host__ __device__ __forceinline__
#else
#define ANYMASK_HD inline
#endif

#ifdef __CUDA_ARCH__
#define ANYMASK_UNROLL _Pragma("unroll")
#define ANYMASK_NO_UNROLL _Pragma("unroll 1")
#else
#define ANYMASK_UNROLL
#define ANYMASK_NO_UNROLL
#endif

#define ANYMASK_RARELY(condition) __builtin_expect(static_cast<bool>(condition), 0)

namespace anymask {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

// By value, unlike the standard ones, so that device code may pass them constants.
template <class T>
ANYMASK_HD constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ANYMASK_HD constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
ANYMASK_HD constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <class T, class U>
ANYMASK_HD constexpr T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
ANYMASK_HD constexpr T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

template <class To, class From>
ANYMASK_HD To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

ANYMASK_HD int count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return std::popcount(word);
#endif
}

/// The index of the highest set bit of a word that is not 0.
ANYMASK_HD int highest_bit(uint32_t word) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(static_cast<int>(word));
#else
  return 31 - std::countl_zero(word | 1);
#endif
}

ANYMASK_HD int lowest_bit(uint32_t word) { return count_bits(~word & (word - 1)); }

/// A word whose lowest `count` bits are set, for a count from 0 to 32.
ANYMASK_HD constexpr uint32_t low_bits(int count) { return static_cast<uint32_t>((uint64_t{1} << count) - 1); }

/// The first of `count` ascending values that is above `limit`, or `count`. If they are out of order, any of those.
template <class ValueAt>
ANYMASK_HD int first_above(int count, int64_t limit, ValueAt value_at) {
  int low = 0, high = count;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    value_at(middle) <= limit ? low = middle + 1 : high = middle;
  }
  return low;
}

/// The integers from `begin` up to, but not including, `end`.
struct Range {
  int begin = 0, end = 0;

  ANYMASK_HD bool empty() const { return end <= begin; }
  ANYMASK_HD int size() const { return empty() ? 0 : end - begin; }
  ANYMASK_HD bool contains(int index) const { return begin <= index && index < end; }
  ANYMASK_HD Range operator&(Range other) const { return {max(begin, other.begin), min(end, other.end)}; }
  ANYMASK_HD Range operator+(int origin) const { return {begin + origin, end + origin}; }
  ANYMASK_HD Range operator-(int origin) const { return {begin - origin, end - origin}; }

  /// One of `splits` nearly equal ranges.
  ANYMASK_HD Range split(int index, int splits) const {
    if (splits == 1) return *this;
    const int each = size() / splits, longer = size() % splits;
    return {begin + index * each + min(index, longer), begin + (index + 1) * each + min(index + 1, longer)};
  }
};

}  // namespace anymask
