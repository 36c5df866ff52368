// The mask program as a plan keeps it. Each term is the tags that one mask kind gave the tokens, with a summary of them
// for each 64. That is linear in the length, and refers to none of the user's tensors once planning is over, so a
// kernel can still compute the mask tiles that did not fit in the bit pool.
#pragma once

#include "mask/kinds.h"
#include "plan/mask_program.h"
#include "plan/mask_tile.h"

#ifdef __CUDACC__
#include "gpu/ptx/basics.cuh"
#endif

namespace anymask::planning {

struct Term {
  /// A table's address; or, if `owned`, its place in the plan's storage, where it has one byte per entry.
  int64_t table;
  int64_t column_stride;
  /// 0 for a span kind.
  uint8_t element_bits;
  bool owned;
  Instruction instruction;
};

/// What a term says of a query.
union alignas(8) QueryTag {
  mask::Span span;
  int64_t row;
};

/// Of a mask tile's queries, the coordinates that some of them see and those that all of them see.
struct alignas(16) QuerySummary {
  uint32_t some_begin, some_end, all_begin, all_end;

  ANYMASK_HD static QuerySummary of_none() { return {mask::kNowhere, 0, 0, mask::kNowhere}; }

  ANYMASK_HD static QuerySummary of(mask::Span span) {
    const uint32_t end = span.first + span.count;
    return span.count == 0 ? QuerySummary{mask::kNowhere, 0, span.first, end}
                           : QuerySummary{span.first, end, span.first, end};
  }

  ANYMASK_HD void add(const QuerySummary& more) {
    some_begin = min(some_begin, more.some_begin), some_end = max(some_end, more.some_end);
    all_begin = max(all_begin, more.all_begin), all_end = min(all_end, more.all_end);
  }

  /// Of the queries of all a team's threads.
  template <class Team>
  ANYMASK_HD QuerySummary over() const {
    return {Team::min(some_begin), Team::max(some_end), Team::max(all_begin), Team::min(all_end)};
  }

  /// For a table term there is only this to say: whether all have the same row.
  ANYMASK_HD static QuerySummary of_rows(bool same) { return {0, 0, 0, same}; }
  ANYMASK_HD bool same_row() const { return all_end != 0; }
};

/// Of a mask tile's keys, the range of their coordinates, whether each has one, and whether it is the key's own index.
struct alignas(16) KeySummary {
  uint32_t least, most;
  bool complete, in_place;

  ANYMASK_HD static KeySummary of_none() { return {mask::kNowhere, 0, true, true}; }

  ANYMASK_HD void add(const KeySummary& more) {
    least = min(least, more.least), most = max(most, more.most);
    complete &= more.complete, in_place &= more.in_place;
  }

  /// Of the keys of all a team's threads.
  template <class Team>
  ANYMASK_HD KeySummary over() const {
    const uint32_t faults = Team::bit_or(uint32_t{!complete} | uint32_t{!in_place} << 1);
    return {Team::min(least), Team::max(most), (faults & 1) == 0, (faults & 2) == 0};
  }
};

/// The planner reads the user's tables in place. Kernels meet only tables that the plan owns. A mask whose supertiles
/// may be unstored has none.
enum class Tables { kAny, kOwned, kNone };

#ifdef __CUDA_ARCH__
/// A word from its thread's two rows of 64 contiguous, aligned flags. The four lanes that share the rows read 16 bytes
/// of each apiece, and trade the bits.
__device__ inline uint32_t word_of_bytes(const std::byte* top, const std::byte* bottom, int thread) {
  const auto four_bits = [](uint32_t bytes) {
    return ((((bytes & 0x7f7f7f7f) + 0x7f7f7f7f) | bytes) & 0x80808080) * 0x00204081 >> 28;
  };
  const auto sixteen_bits = [&](const std::byte* row) {
    // The hint fetches the next tile's flags too, which keeps enough bytes under way to use the memory's bandwidth.
    const uint4 bytes = ptx::load_and_prefetch_line(row + thread % 4 * 16);
    return four_bits(bytes.x) | four_bits(bytes.y) << 4 | four_bits(bytes.z) << 8 | four_bits(bytes.w) << 12;
  };
  const uint32_t read = sixteen_bits(top) | sixteen_bits(bottom) << 16;
  uint32_t word = 0;
#pragma unroll
  for (int n = 0; n < 4; ++n) word |= fragment_byte(__shfl_sync(ptx::kAllLanes, read, n, 4), thread) << 8 * n;
  return word;
}
#endif

struct TaggedMask {
  int terms;
  int rows, columns;  // in mask tiles
  std::byte* storage;
  Term* term;
  // [mask head, term, token] and [mask head, term, mask tile]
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

  /// Judges a mask tile from summaries alone, and says kPartial when unsure.
  template <Tables kTables>
  ANYMASK_HD TileState state(int mask_head, int row, int column) const {
    return run_program(term, terms, [&](const Term& own, int n) {
#ifdef __CUDA_ARCH__
      // Or the addresses would be worked out ahead, and kept in registers that producer warps do not have.
      if (kTables == Tables::kNone)
        ptx::fence_registers(mask_head), ptx::fence_registers(row), ptx::fence_registers(column);
#endif
      return term_state<kTables>(own, row_index(mask_head, n, row), column_index(mask_head, n, column));
    });
  }

  /// A thread's word of a mask tile, or of its transpose.
  template <Major kMajor, Tables kTables>
  ANYMASK_HD uint32_t word(int mask_head, int row, int column, int thread) const {
    return run_program(term, terms, [&](const Term& own, int n) {
      return term_word<kMajor, kTables>(own, row_index(mask_head, n, row), column_index(mask_head, n, column), thread);
    });
  }

  /// One pair, once planning is over.
  ANYMASK_HD bool shows(int mask_head, int query, int key) const {
    const auto of_term = [&](const Term& own, int n) {
      const QueryTag tag = query_tags[row_index(mask_head, n, 0) * kMaskTile + query];
      const uint32_t coordinate = key_tags[column_index(mask_head, n, 0) * kMaskTile + key];
      const bool visible =
          own.element_bits == 0 ? tag.span.contains(coordinate) : entry<Tables::kOwned>(own, tag.row, coordinate);
      return visible ? kFull : kEmpty;
    };
    return run_program(term, terms, of_term) == kFull;
  }

 private:
  template <Major kMajor, Tables kTables>
  ANYMASK_HD uint32_t term_word(const Term& own, int64_t row, int64_t column, int thread) const {
    const QueryTag* queries = query_tags + row * kMaskTile;
    const uint32_t* keys = key_tags + column * kMaskTile;
    if (own.element_bits == 0) {
      const TileState state = kTables == Tables::kAny ? term_state<kTables>(own, row, column) : kPartial;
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
      if (__all_sync(ptx::kAllLanes, aligned && summary.in_place)) {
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

  template <Tables kTables>
  ANYMASK_HD TileState term_state(const Term& own, int64_t row, int64_t column) const {
    const QuerySummary queries = query_summaries[row];
    const KeySummary keys = key_summaries[column];
    if (kTables != Tables::kNone && own.element_bits != 0) {
      if (!queries.same_row() || !keys.complete || keys.least != keys.most) return kPartial;
      return entry<kTables>(own, query_tags[row * kMaskTile].row, keys.least) ? kFull : kEmpty;
    }
    if (keys.most < queries.some_begin || keys.least >= queries.some_end) return kEmpty;
    return keys.complete && queries.all_begin <= keys.least && keys.most < queries.all_end ? kFull : kPartial;
  }
};

}  // namespace anymask::planning
