// The rest of a mask, as a plan keeps it: a formula in & and | over terms, each of which is the numbers that one mask
// kind gave the tokens. It is linear in the length and refers to none of the user's tensors once planning is over, so
// a kernel can still work out the cells that did not fit in the pool.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portability.h"
#include "mask/kinds.h"
#include "plan/mask_tile.h"

namespace anymask::planning {

/// The deepest stack that a formula may need. It takes 2^(n - 1) terms to need n.
inline constexpr int kProgramDepth = 8;

struct Term {
  /// A table's address; or, if `owned`, its place in the plan's storage, where it has one byte per entry.
  int64_t table;
  int64_t column_stride;
  /// 0 for a span term.
  uint8_t element_bits;
  bool owned;
  bool negated;
  /// The formula is in postfix order. After this term come `joins` operators; bit n of `ands` says which the nth is.
  uint8_t joins, ands;
};

/// What a term says of a query.
union alignas(8) QueryTag {
  mask::Span span;
  int64_t row;
};

/// Of a cell's queries, the coordinates that some of them see and those that all of them see.
struct alignas(16) QuerySummary {
  uint32_t some_begin, some_end, all_begin, all_end;

  /// For a table term there is only this to say: whether all have the same row.
  ANYMASK_HD static QuerySummary of_rows(bool same) { return {0, 0, 0, same}; }
  ANYMASK_HD bool same_row() const { return all_end != 0; }
};

/// Of a cell's keys, the range of their coordinates, whether each has one, and whether it is the key's own index.
struct alignas(16) KeySummary {
  uint32_t least, most;
  bool complete, in_place;
};

/// The planner reads the user's tables in place. Kernels meet only tables that the plan owns.
enum class Tables { kAny, kOwned };

#ifdef __CUDA_ARCH__
/// A word from its thread's two rows of 64 contiguous, aligned flags. The four lanes that share the rows read 16 bytes
/// of each apiece, and trade the bits.
__device__ inline uint32_t word_of_bytes(const std::byte* top, const std::byte* bottom, int thread) {
  const auto four_bits = [](uint32_t bytes) {
    return ((((bytes & 0x7f7f7f7f) + 0x7f7f7f7f) | bytes) & 0x80808080) * 0x00204081 >> 28;
  };
  const auto sixteen_bits = [&](const std::byte* row) {
    // The hint fetches the next cell's flags too, which keeps enough bytes under way to use the memory's bandwidth.
    uint4 bytes;
    asm("ld.global.nc.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
        : "=r"(bytes.x), "=r"(bytes.y), "=r"(bytes.z), "=r"(bytes.w)
        : "l"(row + thread % 4 * 16));
    return four_bits(bytes.x) | four_bits(bytes.y) << 4 | four_bits(bytes.z) << 8 | four_bits(bytes.w) << 12;
  };
  const uint32_t read = sixteen_bits(top) | sixteen_bits(bottom) << 16;
  uint32_t word = 0;
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    const uint32_t pairs = __shfl_sync(kAllVisible, read, lane, 4) >> fragment_column(thread, 0) & 0x03030303;
    word |= pairs * 0x01100440 >> 24 << 8 * lane;  // the product gathers the four pairs, in accumulator order
  }
  return word;
}
#endif

struct MaskProgram {
  int terms;
  int rows, columns;  // in cells
  std::byte* storage;
  Term* term;
  // [plane, term, token] and [plane, term, cell]
  QueryTag* query_tags;
  uint32_t* key_tags;
  QuerySummary* query_summaries;
  KeySummary* key_summaries;

  ANYMASK_HD int64_t row_index(int mask_head, int n, int row) const {
    return (int64_t{mask_head} * terms + n) * rows + row;
  }
  ANYMASK_HD int64_t column_index(int mask_head, int n, int column) const {
    return (int64_t{mask_head} * terms + n) * columns + column;
  }

  /// Judges a cell from summaries alone, and says kSome when unsure.
  ANYMASK_HD TileState state(int mask_head, int row, int column) const {
    return static_cast<TileState>(fold(kFull, [&](const Term& own, int n) {
      const TileState state = term_state(own, row_index(mask_head, n, row), column_index(mask_head, n, column));
      return own.negated ? opposite(state) : state;
    }));
  }

  /// One word of a cell, or of its transpose.
  template <Major kMajor, Tables kTables>
  ANYMASK_HD uint32_t word(int mask_head, int row, int column, int thread) const {
    return fold(kAllVisible, [&](const Term& own, int n) {
      const uint32_t bits =
          term_word<kMajor, kTables>(own, row_index(mask_head, n, row), column_index(mask_head, n, column), thread);
      return own.negated ? ~bits : bits;
    });
  }

 private:
  /// The stack is shifted rather than indexed, which keeps it in registers.
  template <class Value>
  ANYMASK_HD uint32_t fold(uint32_t of_no_terms, Value value) const {
    uint32_t stack[kProgramDepth] = {of_no_terms};
    ANYMASK_NO_UNROLL
    for (int n = 0; n < terms; ++n) {
      const Term own = term[n];
      ANYMASK_UNROLL
      for (int level = kProgramDepth - 1; level > 0; --level) stack[level] = stack[level - 1];
      stack[0] = value(own, n);
      ANYMASK_NO_UNROLL
      for (int join = 0; join < own.joins; ++join) {
        stack[0] = (own.ands >> join & 1) != 0 ? stack[0] & stack[1] : stack[0] | stack[1];
        ANYMASK_UNROLL
        for (int level = 1; level < kProgramDepth - 1; ++level) stack[level] = stack[level + 1];
      }
    }
    return stack[0];
  }

  template <Major kMajor, Tables kTables>
  ANYMASK_HD uint32_t term_word(const Term& own, int64_t row, int64_t column, int thread) const {
    const QueryTag* queries = query_tags + row * kMaskTile;
    const uint32_t* keys = key_tags + column * kMaskTile;
    if (own.element_bits == 0) {
      const TileState state = kTables == Tables::kAny ? term_state(own, row, column) : kPartial;
      if (state != kPartial) return state == kFull ? kAllVisible : 0;
      constexpr int kAtOnce = kTables == Tables::kAny ? kWordBits : kMajor == Major::kQuery ? 16 : 4;
      return gather<kMajor, kAtOnce>(thread, [&](int i, int j) { return queries[i].span.contains(keys[j]); });
    }
#ifdef __CUDA_ARCH__
    if (kTables == Tables::kAny && own.element_bits == 8 && own.column_stride == 1 && !own.owned) {
      const int64_t top = queries[fragment_row(thread, 0)].row, bottom = queries[fragment_row(thread, 2)].row;
      const KeySummary summary = key_summaries[column];
      const bool aligned =
          top != mask::kNoRow && bottom != mask::kNoRow && ((own.table + top) | (own.table + bottom)) % 16 == 0;
      if (__all_sync(kAllVisible, aligned && summary.in_place)) {
        const auto* first = bits_as<const std::byte*>(own.table) + summary.least;
        return word_of_bytes(first + top, first + bottom, thread);
      }
    }
#endif
    return gather<kMajor, 4>(thread, [&](int i, int j) { return entry<kTables>(own, queries[i].row, keys[j]); });
  }

  /// The loads for `kAtOnce` pairs overlap. Kernels, and most of all the backward ones, have few registers for them.
  template <Major kMajor, int kAtOnce, class Visible>
  ANYMASK_HD static uint32_t gather(int thread, Visible visible) {
    uint32_t bits = 0;
    ANYMASK_NO_UNROLL
    for (int first = 0; first < kWordBits; first += kAtOnce) {
      uint32_t some = 0;
      ANYMASK_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        const int down = fragment_row(thread, n), across = 2 * first + fragment_column(thread, n);
        some |= uint32_t{kMajor == Major::kQuery ? visible(down, across) : visible(across, down)} << n;
      }
      bits |= some << first;
    }
    return bits;
  }

  template <Tables kTables>
  ANYMASK_HD bool entry(const Term& own, int64_t row, uint32_t column) const {
    if (row == mask::kNoRow || column == mask::kNowhere) return false;
    if (kTables == Tables::kOwned || own.owned) return storage[own.table + row + column] != std::byte{0};
    const int64_t at = row + column * own.column_stride;
    const auto* table = bits_as<const void*>(own.table);
    switch (own.element_bits) {
      case 1: return (static_cast<const uint8_t*>(table)[at >> 3] >> (at & 7) & 1) != 0;
      case 8: return static_cast<const uint8_t*>(table)[at] != 0;
      case 16: return static_cast<const uint16_t*>(table)[at] != 0;
      case 32: return static_cast<const uint32_t*>(table)[at] != 0;
      default: return static_cast<const uint64_t*>(table)[at] != 0;
    }
  }

  ANYMASK_HD TileState term_state(const Term& own, int64_t row, int64_t column) const {
    const QuerySummary queries = query_summaries[row];
    const KeySummary keys = key_summaries[column];
    if (own.element_bits != 0) {
      if (!queries.same_row() || !keys.complete || keys.least != keys.most) return kPartial;
      return entry<Tables::kAny>(own, query_tags[row * kMaskTile].row, keys.least) ? kFull : kEmpty;
    }
    if (keys.most < queries.some_begin || keys.least >= queries.some_end) return kEmpty;
    return keys.complete && queries.all_begin <= keys.least && keys.most < queries.all_end ? kFull : kPartial;
  }
};

}  // namespace anymask::planning
