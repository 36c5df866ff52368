// What a back end's gather kernels are asked to do. They follow unions of lists (plan/unions.h), with GQA packing: the
// G heads that share keys and a mask are rows of one Q tile, so that row r is head r % G of token r / G. Every pass is
// Q-major, but for two backward kernels, which follow inverted lists (plan/inverted_lists.h) and transposed grids.
#pragma once

#include "attention/gradient_sums.h"
#include "attention/paged_kv.h"
#include "attention/problem.h"
#include "plan/inverted_lists.h"

namespace anymask::gather {

/// Some rows of one union and KV head, and some of its steps.
struct alignas(16) WorkTile {
  int index;  // of the union
  int batch, entry, first_token;
  int first_head, kv_head;
  Range rows, steps;
  int shift, split;

  /// There is always one, so that kernels write the rows that see nothing like any others.
  ANYMASK_HD int iterations() const { return max(steps.size(), 1); }

  /// From last to first: all tokens see the nearest keys, and those often have a row's maximum.
  ANYMASK_HD int step(int iteration) const { return iteration < steps.size() ? steps.end - 1 - iteration : kNoStep; }
};

/// What kernels take by value.
struct Params {
  /// Its plan has only the valid ranges of the mask.
  AttentionParams attn;
  Unions unions;
  decode::PageTable pages;
  Descales descales;
  /// G; and how many such sets of heads share each union, which they do if there are several KV heads to a mask head.
  Divisor heads;
  int head_sets;

  /// Within the union. A row past the work tile's end stands for its last, so that it has a row max like any other.
  ANYMASK_HD int token(const WorkTile& work, int row) const { return max(min(row, work.rows.end - 1), 0) / heads; }

  ANYMASK_HD Pair pair(const WorkTile& work, int row, int key = 0) const {
    const int own = max(min(row, work.rows.end - 1), 0);
    const int query =
        unions.queries != nullptr ? unions.queries_of(work.index)[own / heads] : work.first_token + own / heads;
    return {work.batch, work.entry, work.first_head + own % heads, query, key, query + work.shift - key};
  }

  ANYMASK_HD KeyBits bits(const WorkTile& work, int step, int row) const {
    return unions.bits(work.index, step, token(work, row));
  }

  /// Whether the row exists, and sees any key.
  ANYMASK_HD bool is_live(const WorkTile& work, int row) const {
    return row < work.rows.end && unions.unions[work.index].seeing.contains(row / heads);
  }

  ANYMASK_HD decode::Slot slot(const WorkTile& work, int key) const {
    return key == kNoKey ? decode::Slot{decode::Slot::kNoPage, 0} : pages.find(work.batch, key);
  }

  /// Where a row's statistics are: among which 64 queries, and which of them it is.
  ANYMASK_HD int statistics_tile(const Pair& row) const {
    return attn.q_tile_index(row.entry, row.head, row.query / kMaskTile);
  }

  ANYMASK_HD bool keeps(const Pair& pair) const {
    return attn.dropout.keeps(attn.batch_head(pair.batch, pair.head), pair.query, pair.key);
  }
};

/// The work tiles of a kernel that takes so many rows at a time. Those that run together have the same KV head and
/// neighbouring tokens, for the sake of L2. The last tokens come first, since under a causal mask they see the most.
class Schedule {
 public:
  Schedule(const Params& call, int rows, int splits = 1)
      : rows_(rows),
        splits_(splits),
        row_tiles_(ceil_div(call.unions.tokens * call.heads, rows)),
        unions_(call.unions.count) {
    const int64_t count = int64_t{splits} * row_tiles_ * unions_ * call.head_sets;
    require(count < INT32_MAX / 2, "the problem has ", count, " tiles, which is too many for one call");
    count_ = static_cast<int>(count);
  }

  ANYMASK_HD int count() const { return count_; }
  ANYMASK_HD int union_at(int index) const { return unions_ - 1 - index / splits_ / row_tiles_ % unions_; }

  /// It may have no rows.
  ANYMASK_HD WorkTile at(const Params& call, int index) const {
    const int split = index % splits_, first_row = index / splits_ % row_tiles_ * rows_;
    const Union& own = call.unions.unions[union_at(index)];
    const int head = (own.mask_head * call.head_sets + index / splits_ / row_tiles_ / unions_) * call.heads;
    const Range rows{first_row, min(first_row + rows_, own.tokens.size() * call.heads)};
    const Range steps = Range{0, rows.empty() ? 0 : own.steps}.split(split, splits_);
    return {union_at(index),         own.batch, own.entry, own.tokens.begin, head,
            call.attn.kv_head(head), rows,      steps,     own.shift,        split};
  }

 private:
  int rows_;
  Divisor splits_, row_tiles_, unions_;
  int count_;
};

/// Where the forward pass writes. Under split-KV it writes partial results, which `combine_splits` merges.
struct Results {
  View out, lse;
  int dim;
  int splits;
  /// The rows of q that have partial results.
  Range queries;
  SoftmaxState* sums;  // [row of q, split]
  float* values;       // [row of q, split, column]

  ANYMASK_HD int64_t place(const Params& call, const Pair& row, int split) const {
    return (int64_t{call.attn.batch_head(row.entry, row.head)} * queries.size() + row.query - queries.begin) * splits +
           split;
  }

  /// Ends a row, and gives what its sum of values must be multiplied by. One thread `leads`, and writes.
  ANYMASK_HD float finish_row(const Params& call, const WorkTile& work, int index, SoftmaxState own, bool leads) const {
    const Pair row = call.pair(work, index);
    const float gain = call.attn.dropout.gain * call.descales.of_v(work.batch, work.kv_head);
    leads &= index < work.rows.end;
    if (splits > 1) {
      if (leads) sums[place(call, row, work.split)] = own;
      return gain;
    }
    const RowResult total = anymask::finish_row(own, call.attn.score_options.sink(row.head));
    if (leads && lse) lse.as<float>()[lse.offset(row.entry, row.head, row.query)] = total.lse;
    return total.normaliser * gain;
  }
};

/// Where `index_weights` adds up P: for each list of a union, one sum for each key or mask tile of the union.
struct ListSums {
  float* data;
  int lists;
  Divisor q_size;

  ANYMASK_HD static int64_t width(const Unions& unions) {
    return int64_t{unions.capacity} * (unions.tiles != nullptr ? 1 : kMaskTile);
  }

  /// Which of its union's lists a row of q has.
  ANYMASK_HD int list(int first_token, int query) const { return query / q_size - first_token / q_size; }
  ANYMASK_HD float* of(const Unions& unions, int index, int list) const {
    return data + (int64_t{index} * lists + list) * width(unions);
  }
};

/// `k` and `v` are [pages, Hkv, page size, dim]. With no page table, each batch entry is one page.
struct Inputs {
  Params call;
  Tensor q, k, v;
  /// If steps may be squares of a grid, the length of its rows.
  int grid_width = 0;
};

struct ForwardProblem : Inputs {
  Tensor out;
  Results results;
};

struct BackwardProblem : Inputs {
  Tensor d_out, dq;
  const RowStatistics* statistics;
  GradientSums sums;
  BiasGradients d_biases;
  /// For a kernel that takes kInvertible. It adds dQ to these sums, unscaled, and does not write `dq`.
  InvertedLists inverted;
  GradientSums dq_sums;
  const int* any_huge;
};

/// Its unions are those of a transposed grid, and it adds dQ as one that takes kInvertible does. It writes dK and dV,
/// unless it is given sums for them, as it must be to split its work tiles.
struct PatchesProblem : BackwardProblem {
  Tensor dk, dv;
  int splits;
};

struct WeightsProblem : Inputs {
  const RowStatistics* statistics;
  ListSums sums;
  /// If it is there, P is added to these sums for each key, [B, H, Lk], and not to `sums`. A Q tile then has one head.
  View key_totals = {};
};

/// Mends the statistics of rows whose LSE is huge (attention/row_statistics.h).
struct RenormaliseProblem : Inputs {
  RowStatistics* statistics;
  /// If it is not null, a GPU sets it when there are such rows.
  int* any_huge;
  /// If it is there, the pass only writes each row's largest score to this.
  View max_score = {};
};

}  // namespace anymask::gather
