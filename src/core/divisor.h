#pragma once

#include <bit>
#include <cstdint>

#include "core/portability.h"

namespace anymask {

/// A positive number to divide by many times. On a GPU a division is some thirty instructions, and this is two.
/// (Granlund and Montgomery, "Division by invariant integers using multiplication".)
class Divisor {
 public:
  Divisor(int value = 1)  // NOLINT: it stands in for the number
      : value_(value),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<uint32_t>(max(value, 1) - 1)))),
        factor_(static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, max(value, 1)))) {}

  ANYMASK_HD operator int() const { return value_; }  // NOLINT: likewise

  // For numbers that are not negative.
  ANYMASK_HD friend int operator/(int n, const Divisor& by) {
    return static_cast<int>(static_cast<uint32_t>(n) * uint64_t{by.factor_} >> by.shift_);
  }
  ANYMASK_HD friend int operator%(int n, const Divisor& by) { return n - n / by * by.value_; }

 private:
  int value_, shift_;
  uint32_t factor_;
};

}  // namespace anymask
