// Tensor cores truncate as they accumulate, so a sum shrinks by about 6e-9 for each of its terms: 2.5% over 4M keys.
// A long sum is therefore taken in parts. After each, the accumulators are added to totals in local memory, with
// ordinary rounding, and start again from 0. Most sums have just one part, and never touch that memory.
#pragma once

#include <type_traits>

#include "gpu/tile/fragment.cuh"

namespace anymask::tile {

/// For accumulators of `kCount` floats in all, whose result is rounded to `Element`.
template <class Element, int kCount>
class LongSum {
 public:
  /// The mask tiles in a part, whose error then stays below half a unit in the result's last place. An 8-bit
  /// GEMM keeps fewer bits of its sums.
  static constexpr uint32_t kPart = std::is_same_v<Element, Float8>    ? 128
                                    : std::is_same_v<Element, Float16> ? 512
                                                                       : 2048;

  /// It must be a variable of its own, or it would take its neighbours to local memory with it.
  struct Totals {
    float4 at[kCount / 4];
  };

  /// A kernel that has no register to spare can make it anew, from the number of parts that it has ended.
  ANYMASK_DEVICE explicit LongSum(Totals& totals, uint32_t parts = 0) : totals_(totals), mask_tiles_(parts * kPart) {}

  ANYMASK_DEVICE bool is_long() const { return mask_tiles_ >= kPart; }

  /// No GEMM may be writing the accumulators. It is long, so the tuned kernels call it outside their inner loops.
  template <int... kCounts>
  ANYMASK_DEVICE void end_part(float (&... accumulators)[kCounts]) {
    count<kPart>(accumulators...);
  }

  /// Notes that the accumulators have had so many more mask tiles, and ends a part if one is full.
  template <uint32_t kMaskTiles = 1, int... kCounts>
  ANYMASK_DEVICE void count(float (&... accumulators)[kCounts]) {
    static_assert(kPart % kMaskTiles == 0 && (kCounts + ...) == kCount);
    mask_tiles_ += kMaskTiles;
    if (kMaskTiles < kPart && !ANYMASK_RARELY(mask_tiles_ % kPart == 0)) return;
    float4* next = totals();
#pragma unroll 1
    for (int n = 0; mask_tiles_ == kPart && n < kCount / 4; ++n) next[n] = {};
    (put_aside(next, accumulators), ...);
  }

  /// To be called beside each rescale of these accumulators.
  ANYMASK_DEVICE void scale_rows(const float (&factor)[2], Range which = {0, kCount}) const {
    if (!ANYMASK_RARELY(is_long())) return;
#pragma unroll 1
    for (float4 *total = totals() + which.begin / 4, *end = total + which.size() / 4; total != end; ++total)
      *total = {total->x * factor[0], total->y * factor[0], total->z * factor[1], total->w * factor[1]};
  }

  /// Adds the earlier parts back, which makes the sum whole, and starts the next sum.
  template <int... kCounts>
  ANYMASK_DEVICE void finish(float (&... accumulators)[kCounts]) {
    if (ANYMASK_RARELY(is_long())) {
      float4* next = totals();
      (add_back(next, accumulators), ...);
    }
    mask_tiles_ = 0;
  }

 private:
  /// An index that the compiler does not know keeps it from moving the totals into registers.
  ANYMASK_DEVICE float4* totals() const { return totals_.at + ptx::opaque_zero(); }

  template <int kOwn>
  ANYMASK_DEVICE static void put_aside(float4*& next, float (&values)[kOwn]) {
#pragma unroll
    for (int n = 0; n < kOwn; n += 4, ++next) {
      const float4 total = *next;
      *next = {total.x + values[n], total.y + values[n + 1], total.z + values[n + 2], total.w + values[n + 3]};
      __syncwarp();  // or all the loads would be hoisted, and spill
    }
    clear(values);
  }

  template <int kOwn>
  ANYMASK_DEVICE static void add_back(float4*& next, float (&values)[kOwn]) {
#pragma unroll
    for (int n = 0; n < kOwn; n += 4) {
      const float4 total = *next++;
      values[n] += total.x, values[n + 1] += total.y, values[n + 2] += total.z, values[n + 3] += total.w;
      __syncwarp();
    }
  }

  Totals& totals_;
  uint32_t mask_tiles_;
};

}  // namespace anymask::tile
