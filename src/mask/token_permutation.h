#pragma once

#include "core/divisor.h"
#include "core/portability.h"

namespace anymask::mask {

/// An order for the tokens of a row-major grid in which each run of 64 is a square of 8 x 8. A neighbourhood touches
/// far fewer of those than it does runs of a row.
class TokenPermutation {
 public:
  static constexpr int kSide = 8;

  struct Place {
    int y, x;
  };

  /// A width of 0 stands for the tokens' own order: "squares" of 1 x 64, in one endless row.
  TokenPermutation() = default;
  explicit TokenPermutation(int width) {
    if (width > 0) width_ = width, side_bits_ = 3, per_row_ = width / kSide;
  }

  ANYMASK_HD explicit operator bool() const { return width_ != 0; }
  ANYMASK_HD int width() const { return width_; }

  ANYMASK_HD Place place(int index) const {
    const int square = index >> kSquareBits, within = index & ((1 << kSquareBits) - 1);
    return {square / per_row_ * kSide + (within >> side_bits_),
            (square % per_row_ << side_bits_) + (within & ((1 << side_bits_) - 1))};
  }

  /// The token that comes at an index.
  ANYMASK_HD int token(int index) const {
    const auto [y, x] = place(index);
    return y * width_ + x;
  }

 private:
  static constexpr int kSquareBits = 6;
  int width_ = 0, side_bits_ = kSquareBits;
  Divisor per_row_ = 1 << 30;
};

}  // namespace anymask::mask
