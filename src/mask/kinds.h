// The kinds of mask. Each is defined here, once, by what it says of single tokens:
//
//   a span kind gives each key a coordinate, and each query the span of coordinates that it sees;
//   a table kind gives each query a row and each key a column of a table of flags.
//
// That is all the planner asks. Whole rectangles are judged from the least and greatest of these numbers, and
// kernels never meet a kind at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "anymask/mask.h"
#include "core/portability.h"
#include "core/view.h"
#include "mask/grid.h"
#include "mask/packed_layout.h"
#include "mask/tree.h"

namespace anymask::mask {

/// The coordinate of a key that no query sees.
inline constexpr uint32_t kNowhere = 0xffffffff;
/// The row of a query that sees nothing.
inline constexpr int64_t kNoRow = INT64_MIN;

struct Span {
  uint32_t first = 0, count = 0;

  /// The coordinates from `begin` up to `end`, which may be any numbers.
  ANYMASK_HD static Span between(int64_t begin, int64_t end) {
    begin = clamp<int64_t>(begin, 0, kNowhere);
    return {static_cast<uint32_t>(begin), static_cast<uint32_t>(clamp<int64_t>(end, begin, kNowhere) - begin)};
  }

  ANYMASK_HD bool contains(uint32_t coordinate) const { return coordinate - first < count; }
};

/// A query or a key, in the sequence that the kind speaks of.
struct Token {
  int batch, head, heads;
  int index, q_len, kv_len;
  /// Where requests share the rows of q, the row of this one's first query.
  int origin = 0;

  /// A query's place in the tensors that have an entry for each row of q.
  ANYMASK_HD int row() const { return origin + index; }
  ANYMASK_HD int position() const { return index + kv_len - q_len; }
  /// The query that has this position.
  ANYMASK_HD Token moved_to(int position) const { return {batch, head, heads, position, kv_len, kv_len}; }
  /// This token's head in a tensor that has `count` of them.
  ANYMASK_HD int head_of(int count) const { return head / (heads / count); }
};

/// For the kinds whose spans are ranges of keys.
struct KeysByIndex {
  ANYMASK_HD uint32_t coordinate(Token key) const { return key.index; }
};

struct Window : KeysByIndex {
  static constexpr int64_t kUnbounded = int64_t{1} << 40;
  int64_t left = kUnbounded, right = kUnbounded;
  bool top_left = false;

  /// Whether a node of a tree fares the same by its place as by its depth, among its ancestors.
  bool ignores_depth() const { return left == kUnbounded && (right == 0 || right == kUnbounded); }

  /// The values of j - i that are visible.
  ANYMASK_HD Range diagonals(int q_len, int kv_len) const {
    const int64_t centre = top_left ? 0 : kv_len - q_len;
    return {static_cast<int>(max<int64_t>(centre - left, -q_len)),
            static_cast<int>(min<int64_t>(centre + right, kv_len)) + 1};
  }

  ANYMASK_HD Span span(Token query) const {
    const int64_t centre = top_left ? query.index : query.position();
    return Span::between(centre - left, min<int64_t>(centre + right + 1, query.kv_len));
  }
};

struct Chunks : KeysByIndex {
  int64_t size;

  ANYMASK_HD Span span(Token query) const {
    if (query.position() < 0) return {};
    const int64_t begin = query.position() / size * size;
    return Span::between(begin, begin + size);
  }
};

/// The keys before one limit, for the queries before another. An absent tensor sets no limit.
struct Limits : KeysByIndex {
  int64_t keys;
  View keys_by_entry, queries_by_entry;

  ANYMASK_HD int key_limit(int batch, int kv_len) const {
    return static_cast<int>(clamp<int64_t>(keys_by_entry.index_or(batch, keys), 0, kv_len));
  }
  ANYMASK_HD int query_limit(int batch, int q_len) const {
    return static_cast<int>(clamp<int64_t>(queries_by_entry.index_or(batch, q_len), 0, q_len));
  }

  ANYMASK_HD Span span(Token query) const {
    const bool valid = query.index < query_limit(query.batch, query.q_len);
    return Span::between(0, valid ? key_limit(query.batch, query.kv_len) : 0);
  }
};

struct ValidKeys {
  View valid;

  ANYMASK_HD uint32_t coordinate(Token key) const { return valid.flag(key.batch, key.index) ? 0 : kNowhere; }
  ANYMASK_HD Span span(Token /*query*/) const { return {0, 1}; }
};

/// Compares one digit of the ids, in base 2^32 - 1. An int32 has one digit and an int64 has two.
struct SameId {
  View ids, kv_ids;
  bool queries_by_position;
  bool high_digit;

  ANYMASK_HD uint32_t digit(int64_t id) const {
    if (id < 0) return kNowhere;
    return static_cast<uint32_t>(high_digit ? id / kNowhere : id % kNowhere);
  }

  ANYMASK_HD uint32_t coordinate(Token key) const { return digit(kv_ids.index(key.batch, key.index)); }

  ANYMASK_HD Span span(Token query) const {
    const int at = queries_by_position ? query.position() : query.row();
    const uint32_t own = at < 0 ? kNowhere : digit(ids.index(query.batch, at));
    return {own, own == kNowhere ? 0U : 1U};
  }
};

/// Segments given by offsets. Offsets out of order give some segment or none, and are never read out of bounds.
struct Segments : KeysByIndex {
  View q_offsets, kv_offsets;
  int count;

  /// The segment that holds a token, or -1.
  ANYMASK_HD int find(const View& offsets, Token token) const {
    const int next = first_above(count + 1, token.index, [&](int n) { return offsets.index(token.batch, n); });
    return next > count ? -1 : next - 1;
  }

  ANYMASK_HD static Range tokens(const View& offsets, int batch, int segment, int length) {
    const auto begin = static_cast<int>(clamp<int64_t>(offsets.index(batch, segment), 0, length));
    return {begin, static_cast<int>(clamp<int64_t>(offsets.index(batch, segment + 1), begin, length))};
  }

  ANYMASK_HD Span span(Token query) const {
    const int segment = find(q_offsets, query);
    if (segment < 0) return {};
    const Range keys = tokens(kv_offsets, query.batch, segment, query.kv_len);
    return Span::between(keys.begin, keys.end);
  }
};

struct Interval : KeysByIndex {
  View starts, ends;
  int heads, which;

  ANYMASK_HD Span span(Token query) const {
    const int head = query.head_of(heads);
    return Span::between(starts.index(query.batch, head, query.row(), which),
                         ends.index(query.batch, head, query.row(), which));
  }
};

/// A window along one axis of a grid. Coordinates run through one line after the other.
struct GridAxis : GridWindow {
  ANYMASK_HD int along(Token token) const { return token.index / stride % size; }
  ANYMASK_HD int64_t line_start(Token token) const { return int64_t{along(token) % dilation} * line_length(0); }

  ANYMASK_HD uint32_t coordinate(Token key) const { return line_start(key) + along(key) / dilation; }
  ANYMASK_HD Span span(Token query) const {
    const Range places = around(along(query) / dilation, line_length(along(query) % dilation));
    return Span::between(line_start(query) + places.begin, line_start(query) + places.end);
  }
};

/// The pairs in which either token is among the first or the last few.
struct GlobalTokens {
  int before, after;

  ANYMASK_HD bool has(int index, int length) const { return index < before || index >= length - after; }
  ANYMASK_HD uint32_t coordinate(Token key) const { return has(key.index, key.kv_len) ? 0 : 1; }
  ANYMASK_HD Span span(Token query) const { return {0, has(query.index, query.q_len) ? 2U : 1U}; }
};

/// What the planner needs to read a table: entry (row, column) is element `row + column * column_stride`.
struct Table {
  const void* data;
  int64_t column_stride;
  int element_bits;
};

/// A tensor [B, H, rows, columns] of flags, each of which covers a block of pairs.
struct Blocks {
  View flags;
  int shape[4];
  int q_size, kv_size;

  Table table() const { return {flags.data, flags.strides[3], 8 * size_of(flags.dtype)}; }
  ANYMASK_HD int64_t row(Token query) const {
    return flags.offset(query.batch, query.head_of(shape[1]), query.row() / q_size);
  }
  ANYMASK_HD uint32_t coordinate(Token key) const { return key.index / kv_size; }
};

/// Bytes [B, H, Lq, Lk / 8] that hold one bit per pair.
struct BitRows : KeysByIndex {
  View bytes;
  int heads;

  Table table() const { return {bytes.data, 1, 1}; }
  ANYMASK_HD int64_t row(Token query) const { return 8 * bytes.offset(query.batch, query.head_of(heads), query.index); }
};

/// Words in another library's format. The planner first finds where each batch entry lies in them.
struct Packed {
  PackedLayout layout;
  const void* words;
  int64_t bits;
  const PackedEntry* entries;

  Table table() const { return {words, 1, 1}; }
  ANYMASK_HD const PackedEntry& entry(Token token) const { return entries[layout.batch == 1 ? 0 : token.batch]; }
  ANYMASK_HD int64_t row(Token query) const {
    const PackedEntry& own = entry(query);
    return query.index < own.q_len ? own.first_bit + layout.query_part(own, query.index) : kNoRow;
  }
  ANYMASK_HD uint32_t coordinate(Token key) const {
    return key.index < entry(key).kv_len ? layout.key_part(key.index) : kNowhere;
  }
};

/// One half of a tree. With the nodes numbered in preorder, each subtree is a range, and a node's ancestors are those
/// whose ranges begin no later than its own and end no earlier. Each of the two conditions is a span.
struct Ancestry {
  Tree tree;
  const Range* subtrees;  // [batch, node]
  bool compares_ends;

  /// 0 for a key that is not a node.
  ANYMASK_HD uint32_t coordinate(Token key) const {
    const Range nodes = tree.of(key.batch, key.kv_len).keys;
    if (!nodes.contains(key.index)) return 0;
    const Range own = subtrees[int64_t{tree.batch == 1 ? 0 : key.batch} * tree.nodes + key.index - nodes.begin];
    return 1 + (compares_ends ? tree.nodes - own.end : own.begin);
  }

  ANYMASK_HD Span span(Token query) const {
    const uint32_t own = coordinate(query.moved_to(query.position()));
    return {0, own == 0 ? kNowhere : own + 1};
  }
};

/// Contiguous flags [B, H, rows, columns] of one bit or one byte, which the planner has set from lists.
struct ListedBlocks {
  const std::byte* flags;
  int element_bits;
  int batch, heads, rows, columns;
  int q_size, kv_size;

  Table table() const { return {flags, 1, element_bits}; }

  ANYMASK_HD int64_t row(Token query) const {
    const int64_t head = int64_t{batch == 1 ? 0 : query.batch} * heads + query.head_of(heads);
    return (head * rows + query.row() / q_size) * columns;
  }

  ANYMASK_HD uint32_t coordinate(Token key) const { return key.index / kv_size; }
};

template <class Kind>
concept TableKind = requires(Kind kind) { kind.table(); };

// These three and Tree are not told by single tokens. The planner first turns them into SameId, BitRows, ListedBlocks
// and Ancestry.

struct PositionRuns {
  View positions;
  int batch, length;
};

struct Function {
  masks::Predicate visible;
  int batch, heads;
};

/// Indices [B, H, rows, entries]. Each row lists the blocks of keys that a block of queries sees. Attention follows the
/// lists themselves where it can (plan/lists.h).
struct Lists {
  View chosen;
  int batch, heads, rows, entries;
  int q_size, kv_size;

  /// The keys of the entry at an offset in `chosen`, among the first `kv_len`.
  ANYMASK_HD Range keys(int64_t offset, int kv_len) const {
    const int64_t block = chosen.dtype == DType::kInt32 ? chosen.as<int32_t>()[offset] : chosen.as<int64_t>()[offset];
    const int64_t first = block < 0 || block >= kv_len ? kv_len : min<int64_t>(block * kv_size, kv_len);
    return {static_cast<int>(first), static_cast<int>(min<int64_t>(first + kv_size, kv_len))};
  }
};

using Kind = std::variant<Window, Chunks, Limits, ValidKeys, SameId, Segments, Interval, GridAxis, GlobalTokens, Blocks,
                          BitRows, Packed, PositionRuns, Function, Lists, Tree>;

}  // namespace anymask::mask
