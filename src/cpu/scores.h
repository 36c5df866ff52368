// The scores of one cell. They are kept as [key, query], with queries along the lanes, so that softmax needs no
// work across lanes and keys and values need no repacking.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "cpu/matrix.h"

namespace anymask::cpu::ANYMASK_ISA {

/// A cell's 128 words, spread out so that one load gives the bits of neighbouring queries.
class LaneBits {
 public:
  template <class Word>
  void assign(Word word) {
    for (int thread = 0; thread < kMaskTileWords; ++thread) {
      const uint32_t bits = word(thread);
      for (const int n : {0, 2}) by_query_[thread % 4][fragment_row(thread, n)] = bits >> n;
    }
  }

  /// Keeps the lanes whose bit is set, for the key at `column` of the cell.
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

  /// Reads a cell's rows of a tensor that is indexed by queries, with 0 for those that are not live.
  void read_transposed(const Head& from, Matrix to, int row) const {
    clear(to, from.dim(), kMaskTile);
    from.read(to.transposed(), tokens_of(row) & valid.queries, row * kMaskTile);
  }
};

class TileScores {
 public:
  /// Row n of `keys`, and of the scores, is the cell's nth live key. `queries` is [dim, query].
  void compute(const HeadPlan& plan, int row, int column, int ref, Matrix keys, Matrix queries, int dim) {
    const AttentionParams& attn = plan.attn;
    keys_ = plan.valid_keys(column);
    queries_ = plan.queries(row);
    gemm(values(), keys, queries, {keys_.size(), queries_.size(), dim}, Into::kOverwrite);
    apply_options(plan);
    if (ref != kFullRef) {
      bits_.assign([&](int thread) { return attn.plan.word(plan, row, column, ref, thread); });
      update([&](Floats score, int key, int query) { return bits_.select(in_tile(key), query, score, -kInfinity); });
    }
    if (attn.dropout) {
      const int batch_head = attn.batch_head(plan.batch, plan.head);
      kept_.assign([&](int thread) { return attn.dropout.kept_word(batch_head, row, column, thread); });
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
    const Matrix scores = values();
    for (int key = 0, count = keys_.size(), end = width(); key < count; ++key) {
      for (int query = 0; query < end; query += kLanes) {
        store(scores[key] + query, change(load(scores[key] + query), key, query));
      }
    }
  }

 private:
  int in_tile(int key) const { return (keys_.begin + key) % kMaskTile; }

  void apply_options(const HeadPlan& plan) {
    const ScoreOptions score_options = plan.attn.score_options;
    if (score_options.softcap == 0) {
      update([&](Floats product, int /*key*/, int /*query*/) { return product * score_options.scale; });
    } else {
      update([&](Floats product, int key, int query) {
        Floats derivative;
        const Floats score = score_options.capped(product, derivative, [](Floats x) { return tanh(x); });
        store(derivatives()[key] + query, derivative);
        return score;
      });
    }
    if (score_options.bias) {
      update([&](Floats score, int key, int query) {
        float bias[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          const int i = min(queries_.begin + query + lane, queries_.end - 1);
          bias[lane] = score_options.bias.real(plan.batch, plan.head, i, keys_.begin + key);
        }
        return score_options.biased(score, load(bias));
      });
    }
    if (score_options.alibi_slopes) {
      const float slope = score_options.alibi_slopes.real(plan.batch, plan.head);
      const int shift = plan.attn.plan.bands.seqlen_k(plan.batch) - plan.attn.shape.q_len;
      const Ints corner = lane_numbers() + (queries_.begin + shift - keys_.begin);
      update([&](Floats score, int key, int query) {
        return ScoreOptions::with_alibi(score, slope, __builtin_convertvector(corner + (query - key), Floats));
      });
    }
  }

  Buffer<kMaskTile, kMaskTile> values_, derivatives_;
  LaneBits bits_, kept_;
  Range keys_, queries_;
};

}  // namespace anymask::cpu::ANYMASK_ISA
