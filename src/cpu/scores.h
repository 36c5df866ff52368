// The scores of one mask tile. They are kept as [key, query], with queries along the lanes, so that softmax needs no
// work across lanes and K and V need no repacking.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "cpu/matrix.h"

namespace anymask::cpu::ANYMASK_ISA {

/// A mask tile's 128 words, spread out so that one load gives the bits of neighbouring queries.
class LaneBits {
 public:
  template <class Word>
  void assign(Word word) {
    for (int thread = 0; thread < kMaskTileWords; ++thread) {
      const uint32_t bits = word(thread);
      for (const int n : {0, 2}) by_query_[thread % 4][fragment_row(thread, n)] = bits >> n;
    }
  }

  /// Keeps the lanes whose bit is set, for the key at `column` of the mask tile.
  Floats select(int column, int query, Floats value, float otherwise) const {
    const auto words = load<Ints>(&by_query_[word_of(0, column)][query]);
    return (words & (1 << bit_of(0, column))) != 0 ? value : splat(otherwise);
  }

 private:
  uint32_t by_query_[4][kMaskTile];
};

/// One head's mask, with the ranges of tokens that the kernels read and write.
struct HeadPlan : HeadMask {
  const AttentionParams& attn;
  planning::ValidRanges valid = attn.plan.valid_ranges(band, batch);

  HeadPlan(const AttentionParams& attn, int batch, int head) : HeadMask(attn.head_mask(batch, head)), attn(attn) {}

  Range queries(int row) const { return tokens_of(row) & Range{0, attn.shape.q_len}; }
  Range valid_keys(int column) const { return tokens_of(column) & valid.keys; }

  /// Reads a mask tile's rows of a tensor that is indexed by queries, with 0 for those outside the valid range.
  void read_transposed(const Head& from, Matrix to, int row) const {
    clear(to, from.dim(), kMaskTile);
    from.read(to.transposed(), tokens_of(row) & valid.queries, row * kMaskTile);
  }
};

/// Scores in a matrix, as ScoreMod reaches them. Its rows are queries or keys, as `major` says, and the other lies
/// along the lanes. Of its `width` columns, the first `count` exist. `derivatives` may be absent.
template <class FirstPair>
struct MatrixScores {
  using Value = Floats;
  Major major;
  Matrix values, derivatives;
  int rows, width, count;
  FirstPair first_pair;  // of a row

  static Floats tanh(Floats x) { return ANYMASK_ISA::tanh(x); }

  template <class Change>
  void update(Change change) const {
    for (int row = 0; row < rows; ++row) {
      update_row(values[row], width, [&](Floats score, int column) {
        Floats derivative;
        score = change(score, derivative);
        if (derivatives.data != nullptr) store(derivatives[row] + column, derivative);
        return score;
      });
    }
  }

  template <class Bias, class Change>
  void update_with(const Bias& bias, Change change) const {
    for (int row = 0; row < rows; ++row) {
      const Pair first = first_pair(row);
      update_row(values[row], width, [&](Floats score, int column) {
        float elements[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          const int step = min(column + lane, count - 1), to_key = major == Major::kQuery ? step : 0;
          Pair own = first;
          own.query += step - to_key, own.key += to_key, own.distance += step - 2 * to_key;
          elements[lane] = element_of(bias, own);
        }
        return change(score, load(elements));
      });
    }
  }

  template <class Change>
  void update_by_distance(const View& tensor, Change change) const {
    for (int row = 0; row < rows; ++row) {
      const Pair first = first_pair(row);
      const float of_head = tensor.real(first.batch, first.head);
      update_row(values[row], width, [&](Floats score, int column) {
        const Ints distance = first.distance + (lane_numbers() + column) * (major == Major::kQuery ? -1 : 1);
        return change(score, of_head, __builtin_convertvector(distance, Floats));
      });
    }
  }
};

template <class FirstPair>
MatrixScores(Major, Matrix, Matrix, int, int, int, FirstPair) -> MatrixScores<FirstPair>;

/// Adds the dS of `count` neighbouring queries to the biases' gradients.
template <class PairOf>
void add_to_biases(const BiasGradients& gradients, Floats d_score, int count, PairOf pair_of) {
  gradients.for_each_wanted([&](const View& sums, auto offset_of) {
    PendingSum pending;
    for (int lane = 0; lane < min(count, kLanes); ++lane)
      pending.add(gradients, sums, offset_of(pair_of(lane)), d_score[lane]);
    gradients.add(sums, pending.offset, pending.sum);
  });
}

/// P from the scores of neighbouring queries.
inline Floats recompute_p(const RowStatistics& rows, Floats score, int query) {
  return exp2(RowStatistics::log2_p(score, load(rows.max + query), load(rows.lse_log2 + query)));
}

class TileScores {
 public:
  /// Row n of `keys`, and of the scores, is the mask tile's nth valid key. `queries` is [dim, query].
  void compute(const HeadPlan& plan, int row, int column, int ref, Matrix keys, Matrix queries, int dim) {
    const AttentionParams& attn = plan.attn;
    keys_ = plan.valid_keys(column);
    queries_ = plan.queries(row);
    gemm(values(), keys, queries, {keys_.size(), queries_.size(), dim}, Into::kOverwrite);
    const auto first_pair = [&](int key) { return attn.pair(plan, queries_.begin, keys_.begin + key); };
    const Matrix wanted = attn.score_options.softcap != 0 ? derivatives() : Matrix{};
    RuntimeScoreMod::apply(attn.score_options, MatrixScores{Major::kKey, values(), wanted, keys_.size(), width(),
                                                            queries_.size(), first_pair});
    if (ref != kFullRef) {
      bits_.assign([&](int thread) { return attn.plan.word(plan, row, column, ref, thread); });
      update([&](Floats score, int key, int query) { return bits_.select(in_tile(key), query, score, -kInfinity); });
    }
    if (attn.dropout) {
      uint32_t words[kMaskTileWords];
      attn.dropout.kept_words(words, attn.batch_head(plan.batch, plan.head), row, column);
      kept_.assign([&](int thread) { return words[thread]; });
    }
  }

  Matrix values() { return values_.whole(); }
  /// With a softcap, the derivative of each capped score.
  Matrix derivatives() { return derivatives_.whole(); }
  Range keys() const { return keys_; }
  Range queries() const { return queries_; }
  /// The queries, rounded up to what products touch.
  int width() const { return round_up(queries_.size(), kPanel); }

  Floats after_dropout(Floats value, int key, int query) const { return kept_.select(in_tile(key), query, value, 0); }

  /// Replaces each vector of scores by `change(scores, key, first query)`.
  template <class Change>
  void update(Change change) {
    for (int key = 0, count = keys_.size(), end = width(); key < count; ++key)
      update_row(values()[key], end, [&](Floats score, int query) { return change(score, key, query); });
  }

 private:
  int in_tile(int key) const { return (keys_.begin + key) % kMaskTile; }

  Buffer<kMaskTile, kMaskTile> values_, derivatives_;
  LaneBits bits_, kept_;
  Range keys_, queries_;
};

}  // namespace anymask::cpu::ANYMASK_ISA
