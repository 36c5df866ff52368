// The mask program as a plan keeps it. Each term is the tags that one mask kind gave the tokens, with a summary of them
// for each 64. That is linear in the length, and refers to none of the user's tensors once planning is over, so a
// kernel can still compute the mask tiles that did not fit in the bit pool.
#pragma once

#include "plan/band.h"
#include "plan/mask_program.h"
#include "plan/tags.h"

#ifdef __CUDACC__
#include "gpu/ptx/basics.cuh"
#endif

namespace anymask::planning {

struct alignas(8) Term {
  /// A window or a limit on the caller's own tokens is kept as a band, and has no tags.
  static constexpr int kBand = -1;
  /// Which of the terms with tags it is, or kBand.
  int tagged;
  /// 0 for a span kind.
  uint8_t element_bits;
  Instruction instruction;
  /// A table's address; or, if `owned`, its place in the plan's storage, where it has one byte per entry.
  int64_t table;
  int64_t column_stride;
  bool owned;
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
  int terms, tagged_terms;
  int rows, columns;  // in mask tiles
  std::byte* storage;
  Term* term;
  /// [mask head, term]
  Band* bands;
  // [mask head, term with tags, token or mask tile]
  QueryTag* query_tags;
  KeyTags* key_tags;
  // [mask head, term, mask tile]
  QuerySummary* query_summaries;
  KeySummary* key_summaries;

  ANYMASK_HD Band& band(int mask_head, int n) const { return bands[int64_t{mask_head} * terms + n]; }
  ANYMASK_HD QueryTag* queries(int mask_head, int tagged, int row) const {
    return query_tags + ((int64_t{mask_head} * tagged_terms + tagged) * rows + row) * kMaskTile;
  }
  ANYMASK_HD KeyTags& keys(int mask_head, int tagged, int column) const {
    return key_tags[(int64_t{mask_head} * tagged_terms + tagged) * columns + column];
  }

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
      const QuerySummary of_queries = query_summaries[row_index(mask_head, n, row)];
      const KeySummary of_keys = key_summaries[column_index(mask_head, n, column)];
      if (kTables == Tables::kNone || own.element_bits == 0) return state_of_spans(of_queries, of_keys);
      if (!of_queries.same_row() || !of_keys.complete || of_keys.least != of_keys.most) return kPartial;
      return entry<kTables>(own, queries(mask_head, own.tagged, row)->row, of_keys.least) ? kFull : kEmpty;
    });
  }

  /// A thread's word of a mask tile, or of its transpose.
  template <Major kMajor, Tables kTables>
  ANYMASK_HD uint32_t word(int mask_head, int row, int column, int thread) const {
    return run_program(term, terms, [&](const Term& own, int n) -> uint32_t {
      const KeySummary summary = key_summaries[column_index(mask_head, n, column)];
      const TileState state = state_of_spans(query_summaries[row_index(mask_head, n, row)], summary);
      if (own.element_bits == 0 && state != kPartial) return state == kFull ? kAllVisible : 0;
      if (own.tagged == Term::kBand) return band(mask_head, n).within(row, column).seen_from<kMajor>().word(thread);
      const Tile tile{queries(mask_head, own.tagged, row), keys(mask_head, own.tagged, column), summary, thread};
      return own.element_bits == 0 ? word_of_spans<kMajor>(tile) : word_of_table<kMajor, kTables>(own, tile);
    });
  }

  /// One pair, once planning is over.
  ANYMASK_HD bool shows(int mask_head, int query, int key) const {
    const auto visible = [&](const Term& own, int n) {
      if (own.tagged == Term::kBand) return band(mask_head, n).seen_by({query, query + 1}).contains(key);
      const QueryTag tag = queries(mask_head, own.tagged, 0)[query];
      const int column = key / kMaskTile;
      const uint32_t coordinate = keys(mask_head, own.tagged, column)
                                      .coordinate(key % kMaskTile, key_summaries[column_index(mask_head, n, column)]);
      return own.element_bits == 0 ? tag.span.contains(coordinate) : entry<Tables::kOwned>(own, tag.row, coordinate);
    };
    return run_program(term, terms, [&](const Term& own, int n) { return visible(own, n) ? kFull : kEmpty; }) == kFull;
  }

 private:
  /// One term's tags for a mask tile, and the thread that wants its word.
  struct Tile {
    const QueryTag* queries;
    const KeyTags& keys;
    KeySummary summary;
    int thread;

    ANYMASK_HD QueryTag query(int half) const { return queries[fragment_row(thread, 2 * half)]; }
    ANYMASK_HD KeyTags::Bytes bytes() const { return keys.of_threads[thread % 4]; }
  };

  ANYMASK_HD static TileState state_of_spans(const QuerySummary& queries, const KeySummary& keys) {
    if (keys.most < queries.some_begin || keys.least >= queries.some_end) return kEmpty;
    return keys.complete && queries.all_begin <= keys.least && keys.most < queries.all_end ? kFull : kPartial;
  }

  template <Major kMajor>
  ANYMASK_HD static uint32_t word_of_spans(const Tile& tile) {
    const auto visible = [](QueryTag query, uint32_t coordinate) { return query.span.contains(coordinate); };
    if constexpr (kMajor == Major::kKey) {
      return by_keys<16>(tile, visible);
    } else {
      if (!KeyTags::are_bytes(tile.summary))
        return by_queries<16>(tile, visible, [&](int j) { return tile.keys.wide[j]; });
      return tile.bytes().within(KeyTags::bytes_in(tile.query(0).span, tile.summary),
                                 KeyTags::bytes_in(tile.query(1).span, tile.summary));
    }
  }

  template <Major kMajor, Tables kTables>
  ANYMASK_HD uint32_t word_of_table(const Term& own, const Tile& tile) const {
    const auto visible = [&](QueryTag query, uint32_t column) { return entry<kTables>(own, query.row, column); };
    if constexpr (kMajor == Major::kKey) return by_keys<4>(tile, visible);
    const KeySummary& summary = tile.summary;
    const QueryTag top = tile.query(0), bottom = tile.query(1);
    // Blocks of keys share a column of the table, so it is read once for each block and not for each pair.
    if (constexpr uint32_t kFewColumns = 8;
        summary.most - summary.least <= kFewColumns && KeyTags::are_bytes(summary)) {
      const KeyTags::Bytes bytes = tile.bytes();
      uint32_t word = 0;
      ANYMASK_NO_UNROLL
      for (int byte = 0; byte <= static_cast<int>(summary.most - summary.least); ++byte) {
        const uint32_t column = summary.least + byte;
        const uint32_t rows =
            (visible(top, column) ? kFirstRowBits : 0) | (visible(bottom, column) ? ~kFirstRowBits : 0);
        word |= bytes.within({byte, byte + 1}, {byte, byte + 1}) & rows;
      }
      return word;
    }
#ifdef __CUDA_ARCH__
    if (kTables == Tables::kAny && own.element_bits == 8 && own.column_stride == 1 && !own.owned) {
      const bool aligned = top.row != mask::kNoRow && bottom.row != mask::kNoRow &&
                           ((own.table + top.row) | (own.table + bottom.row)) % 16 == 0;
      if (__all_sync(ptx::kAllLanes, aligned && summary.in_place)) {
        const auto* first = bits_as<const std::byte*>(own.table) + summary.least;
        return word_of_bytes(first + top.row, first + bottom.row, tile.thread);
      }
    }
#endif
    return by_queries<4>(tile, visible, [&](int j) { return tile.keys.coordinate(j, summary); });
  }

  // A word pair by pair, for a thread whose two rows are queries, or keys. The loads for `kAtOnce` pairs overlap;
  // kernels have few registers for them.

  template <int kAtOnce, class Visible, class CoordinateOf>
  ANYMASK_HD static uint32_t by_queries(const Tile& tile, Visible visible, CoordinateOf coordinate_of) {
    const QueryTag rows[2] = {tile.query(0), tile.query(1)};
    return by_pairs<kAtOnce>(tile.thread, [&](int half, int j) { return visible(rows[half], coordinate_of(j)); });
  }

  template <int kAtOnce, class Visible>
  ANYMASK_HD static uint32_t by_keys(const Tile& tile, Visible visible) {
    const int top = fragment_row(tile.thread, 0);
    const uint32_t rows[2] = {tile.keys.coordinate(top, tile.summary), tile.keys.coordinate(top + 8, tile.summary)};
    return by_pairs<kAtOnce>(tile.thread, [&](int half, int i) { return visible(tile.queries[i], rows[half]); });
  }

  template <int kAtOnce, class Visible>
  ANYMASK_HD static uint32_t by_pairs(int thread, Visible visible) {
    uint32_t bits = 0;
    ANYMASK_NO_UNROLL
    for (int first = 0; first < kWordBits; first += kAtOnce) {
      uint32_t some = 0;
      ANYMASK_UNROLL
      for (int n = 0; n < kAtOnce; ++n)
        some |= uint32_t{visible(half_of(n), 2 * first + fragment_column(thread, n))} << n;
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
};

}  // namespace anymask::planning
