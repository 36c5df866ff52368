// The scores of one cell. They are kept as [key, query], with queries along the lanes, so that softmax needs no
// work across lanes and keys and values need no repacking.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "cpu/matrix.h"

namespace anymask::cpu::ANYMASK_ISA {

using planning::kCell;

/// A cell's 128 words, spread out so that one load gives the bits of neighbouring queries.
class LaneBits {
 public:
  template <class Word>
  void assign(Word word) {
    for (int thread = 0; thread < planning::kCellWords; ++thread) {
      const uint32_t bits = word(thread);
      for (const int n : {0, 2}) by_query_[thread % 4][planning::cell_row(thread, n)] = bits >> n;
    }
  }

  /// Keeps the lanes whose bit is set, for the key at `column` of the cell.
  Floats select(int column, int query, Floats value, float otherwise) const {
    const auto words = load<Ints>(&by_query_[planning::word_of(0, column)][query]);
    return (words & (1 << planning::bit_of(0, column))) != 0 ? value : splat(otherwise);
  }

 private:
  uint32_t by_query_[4][kCell];
};

/// One head's view of the plan.
struct HeadPlan {
  const Setting& setting;
  int batch, head;
  int plane = setting.plan.plane(batch, head, setting.shape.heads);
  planning::Band band = setting.plan.bands.of(batch);
  planning::Extent live = setting.plan.extent(band, batch);

  int slot(int row, int column) const { return setting.plan.slot(band, plane, row, column); }
  Range queries(int row) const { return planning::tokens_of(row) & Range{0, setting.shape.q_len}; }
  Range live_keys(int column) const { return planning::tokens_of(column) & live.keys; }

  /// Reads a cell's rows of a tensor that is indexed by queries, with 0 for those that are not live.
  void read_transposed(const Head& from, Matrix to, int row) const {
    clear(to, from.dim(), kCell);
    from.read(to.transposed(), planning::tokens_of(row) & live.queries, row * kCell);
  }
};

class CellScores {
 public:
  /// Row n of `keys`, and of the scores, is the cell's nth live key. `queries` is [dim, query].
  void compute(const HeadPlan& plan, int row, int column, int slot, Matrix keys, Matrix queries, int dim) {
    const Setting& setting = plan.setting;
    keys_ = plan.live_keys(column);
    queries_ = plan.queries(row);
    multiply(values(), keys, queries, {keys_.size(), queries_.size(), dim}, Into::kOverwrite);
    apply_options(plan);
    if (slot != planning::kFullSlot) {
      bits_.assign([&](int thread) { return setting.plan.word(plan.band, plan.plane, row, column, slot, thread); });
      update([&](Floats score, int key, int query) { return bits_.select(in_cell(key), query, score, -kInfinity); });
    }
    if (setting.dropout) {
      const int unit = setting.unit(plan.batch, plan.head);
      kept_.assign([&](int thread) { return setting.dropout.kept_word(unit, row, column, thread); });
    }
  }

  Matrix values() { return values_.whole(); }
  /// With a softcap, the derivative of each capped score.
  Matrix derivatives() { return derivatives_.whole(); }
  Range keys() const { return keys_; }
  Range queries() const { return queries_; }
  /// The queries, rounded up to what products touch.
  int width() const { return round_up(queries_.size(), kPanel); }

  Floats after_dropout(Floats value, int key, int query) const { return kept_.select(in_cell(key), query, value, 0); }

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
  int in_cell(int key) const { return (keys_.begin + key) % kCell; }

  void apply_options(const HeadPlan& plan) {
    const score::Scoring scoring = plan.setting.scoring;
    if (scoring.softcap == 0) {
      update([&](Floats product, int /*key*/, int /*query*/) { return product * scoring.scale; });
    } else {
      update([&](Floats product, int key, int query) {
        Floats derivative;
        const Floats score = scoring.capped(product, derivative, [](Floats x) { return tanh(x); });
        store(derivatives()[key] + query, derivative);
        return score;
      });
    }
    if (scoring.bias) {
      update([&](Floats score, int key, int query) {
        float bias[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          const int i = lesser(queries_.begin + query + lane, queries_.end - 1);
          bias[lane] = scoring.bias.real(plan.batch, plan.head, i, keys_.begin + key);
        }
        return scoring.biased(score, load(bias));
      });
    }
    if (scoring.alibi_slopes) {
      const float slope = scoring.alibi_slopes.real(plan.batch, plan.head);
      const int shift = plan.setting.plan.bands.filled(plan.batch) - plan.setting.shape.q_len;
      const Ints corner = lane_numbers() + (queries_.begin + shift - keys_.begin);
      update([&](Floats score, int key, int query) {
        return score::Scoring::with_alibi(score, slope, __builtin_convertvector(corner + (query - key), Floats));
      });
    }
  }

  Buffer<kCell, kCell> values_, derivatives_;
  LaneBits bits_, kept_;
  Range keys_, queries_;
};

}  // namespace anymask::cpu::ANYMASK_ISA
