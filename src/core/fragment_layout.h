// Which elements of a GEMM's result each thread holds. wgmma and mma.sync agree on this: a warp has 16 rows, and each
// thread has two of them, 8 apart, and two neighbouring columns in every 8.
//
// A word of mask or dropout bits is in the same order: its bit n is for its thread's accumulator n.
#pragma once

#include "core/portability.h"

namespace anymask {

inline constexpr int kWarpRows = 16, kWarpgroupRows = 64, kWordBits = 32;
inline constexpr uint32_t kAllVisible = 0xffffffff;
/// The bits of a word that lie in its thread's first row.
inline constexpr uint32_t kFirstRowBits = 0x33333333;

/// Which of its thread's two rows accumulator n is in.
ANYMASK_HD constexpr int half_of(int n) { return n / 2 % 2; }
ANYMASK_HD constexpr int fragment_row(int thread, int n) { return thread / 32 * 16 + thread % 32 / 4 + half_of(n) * 8; }
ANYMASK_HD constexpr int fragment_column(int thread, int n) { return n / 4 * 8 + thread % 4 * 2 + n % 2; }

/// The inverse: the thread that holds an element, and so its word; and its accumulator, and so its bit.
ANYMASK_HD constexpr int word_of(int row, int column) { return row / 16 * 32 + row % 8 * 4 + column % 8 / 2; }
ANYMASK_HD constexpr int bit_of(int row, int column) { return column / 8 * 4 + row / 8 % 2 * 2 + column % 2; }

/// A byte of a thread's word, from 16 columns of its first row in the low bits of `rows` and of its second in the high.
ANYMASK_HD constexpr uint32_t fragment_byte(uint32_t rows, int thread) {
  // The multiplication moves the thread's four pairs of bits into the top byte, in accumulator order.
  return (rows >> fragment_column(thread, 0) & 0x03030303) * 0x01100440 >> 24;
}

}  // namespace anymask
