// How a plan's one block of storage is divided. Nothing may wait for the GPU, so it follows from shapes alone. The
// storage holds no addresses that outlast planning, and may be copied or moved to another device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plan/lowering.h"
#include "plan/plan_view.h"

namespace anymask::planning {

/// The most splits of a KV tile.
inline constexpr int kMaxSplits = 16;

/// A plan's copy of one batch entry's lengths.
struct SavedLengths {
  int seqlen_k, keys, queries;
};

struct ListsLayout;

struct Layout {
  /// With no tensors in it.
  Bands bands;
  bool has_lengths, has_kv_lengths, has_q_offsets, has_fine_rows, has_fine_columns;
  int batch, heads, terms, tagged_terms;
  /// Mask tiles in the bit pool.
  int capacity;
  bool may_overflow;
  /// Whether the mask is just trees and windows joined by &, and so hides no page between its first key and its last.
  bool has_no_gaps;
  /// Supertiles in each mask head's pool.
  int supertiles;
  /// The size of the plan's copies of tables; 0 if the pool can hold every tile, so that none is needed.
  int64_t table_bytes;
  size_t bytes;
  /// If there are any, the second half of the storage is the plan of the tokens in this order.
  mask::TokenPermutation permutation;
  /// If there are any, all the storage is theirs, and the rest of this describes a mask that hides nothing.
  std::shared_ptr<const ListsLayout> lists;

  struct Parts {
    PlanView view;
    SavedLengths* lengths;
    std::byte* tables;
    size_t bytes;
  };

  Parts divide(void* storage, TokenOrder order = TokenOrder::kGiven) const;
};

Layout make_layout(const LoweredMask& lowered);

/// The bytes that a copy of this term's table takes, or -1 if it has a table that is never copied.
int64_t copied_table_bytes(const LoweredTerm& term);

}  // namespace anymask::planning
