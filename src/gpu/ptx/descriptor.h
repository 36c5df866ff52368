// How wgmma finds a matrix in shared memory. Nothing here needs a GPU.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace anymask::ptx {

/// A swizzle spreads a column's 16-byte chunks over the banks. Its value is the bytes in one row of the pattern.
enum class Swizzle { kNone = 16, k32 = 32, k64 = 64, k128 = 128 };

ANYMASK_HD constexpr int width_of(Swizzle swizzle) { return static_cast<int>(swizzle); }

/// Where TMA puts a byte, and wgmma looks for it: address bits 7 to 9 are XORed into bits 4 to 6.
ANYMASK_HD constexpr uint32_t swizzled(uint32_t address, Swizzle swizzle) {
  return address ^ (address / 128 % (width_of(swizzle) / 16) * 16);
}

/// Byte quantities are stored divided by 16:
///
///   bits  0-13  start address        bits 49-51  base offset
///   bits 16-29  leading byte offset  bits 62-63  swizzle: 0 none, 1 is 128 bytes, 2 is 64, 3 is 32
///   bits 32-45  stride byte offset
class Descriptor {
 public:
  /// `pattern_start` is where the swizzle pattern begins, and matters only if that is not a multiple of 8 rows.
  ANYMASK_HD constexpr Descriptor(uint32_t address, uint32_t leading_bytes, uint32_t stride_bytes, Swizzle swizzle,
                                  uint32_t pattern_start = 0)
      : low_(address / 16 + (field(leading_bytes) << 16)),
        high_(field(stride_bytes) | base_offset(pattern_start, swizzle) << 17 | code(swizzle) << 30) {}

  /// The same layout, further on. Shared memory is too small for the address to overflow its field.
  ANYMASK_HD constexpr Descriptor advanced(uint32_t bytes) const {
    Descriptor result = *this;
    result.low_ += bytes >> 4;
    return result;
  }

  ANYMASK_HD constexpr uint64_t bits() const { return uint64_t{high_} << 32 | low_; }

 private:
  ANYMASK_HD static constexpr uint32_t field(uint32_t bytes) { return bytes >> 4 & 0x3fff; }
  ANYMASK_HD static constexpr uint32_t code(Swizzle swizzle) {
    return swizzle == Swizzle::k128 ? 1 : swizzle == Swizzle::k64 ? 2 : swizzle == Swizzle::k32 ? 3 : 0;
  }
  ANYMASK_HD static constexpr uint32_t base_offset(uint32_t start, Swizzle swizzle) {
    return start % (8 * width_of(swizzle)) == 0 ? 0 : start / 128 % 8;
  }

  uint32_t low_, high_;
};

}  // namespace anymask::ptx
