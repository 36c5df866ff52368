// The scores of one step of a union (plan/unions.h). As in scores.h they are kept as [key, row], with rows along the
// lanes.
#pragma once

#include "attention/gather_problem.h"
#include "cpu/scores.h"

namespace anymask::cpu::ANYMASK_ISA {

class GatheredScores {
 public:
  using Value = Floats;

  void start(const gather::Inputs& inputs, const gather::WorkTile& work) {
    inputs_ = &inputs, work_ = work;
    for (int n = 0; n < kMaskTile; ++n) pairs_[n] = call().pair(work, work.rows.begin + n);
  }

  /// Reads the rows of a tensor that is laid out as q. Those that see nothing become zeros.
  void read_rows(const Tensor& from, Matrix to) const {
    for (int n = 0; n < kMaskTile; ++n) {
      const Pair& row = pairs_[n];
      const Head head(from, row.entry, row.head);
      if (call().is_live(work_, work_.rows.begin + n)) {
        head.read(to, {row.query, row.query + 1}, row.query - n);
      } else {
        for (int d = 0; d < head.dim(); ++d) to.at(n, d) = 0;
      }
    }
  }

  /// Each row's statistics, in the order of the lanes.
  RowStatistics statistics(const RowStatistics* all) const {
    RowStatistics own{};
    for (int n = 0; n < kMaskTile; ++n) {
      const RowStatistics& tile = all[call().statistics_tile(pairs_[n])];
      const int at = pairs_[n].query % kMaskTile;
      const bool is_live = call().is_live(work_, work_.rows.begin + n);
      own.lse_log2[n] = is_live ? tile.lse_log2[at] : kInfinity, own.delta[n] = is_live ? tile.delta[at] : 0,
      own.max[n] = tile.max[at];
    }
    return own;
  }

  /// Reads a step's keys into `keys`, less those that no row sees, and scores them. `queries` is [dim, row].
  void compute(int step, Matrix keys, Matrix queries) {
    gather::KeyBits bits[kMaskTile] = {}, seen = 0;
    for (int n = 0; n < rows(); ++n) seen |= bits[n] = call().bits(work_, step, work_.rows.begin + n);
    count_ = 0;
    for (int n = 0; n < kMaskTile; ++n) {
      if ((seen >> n & 1) != 0) places_[count_] = n, keys_[count_++] = call().unions.key(work_.index, step, n);
    }
    read_keys(inputs_->k, keys);
    gemm(values(), keys, queries, {count_, rows(), static_cast<int>(inputs_->k.shape[3])}, Into::kOverwrite);
    RuntimeScoreMod::apply(call().attn.score_options, *this);

    uint32_t halves[2][kMaskTile];
    for (int n = 0; n < kMaskTile; ++n)
      halves[0][n] = static_cast<uint32_t>(bits[n]), halves[1][n] = bits[n] >> kWordBits;
    for_each([&](Floats score, int key, int row) {
      const auto words = load<Ints>(halves[places_[key] / kWordBits] + row);
      return (words >> places_[key] % kWordBits & 1) != 0 ? score : splat(-kInfinity);
    });
  }

  /// Reads the rows of K or V for the keys that were scored.
  void read_keys(const Tensor& from, Matrix to) const {
    for (int n = 0; n < count_; ++n) {
      const decode::Slot slot = call().slot(work_, keys_[n]);
      if (!slot.exists()) call().pages.refuse(work_.batch, keys_[n]);
      Head(from, slot.page, work_.kv_head).read(to, {slot.row, slot.row + 1}, slot.row - n);
    }
  }

  Matrix values() const { return values_.whole(); }
  Matrix derivatives() const { return derivatives_.whole(); }
  int rows() const { return work_.rows.size(); }
  int width() const { return round_up(rows(), kPanel); }

  /// The keys that were scored; and one's index, and its place in the step.
  int keys() const { return count_; }
  int key(int n) const { return keys_[n]; }
  int place(int n) const { return places_[n]; }

  Pair pair(int row, int n = -1) const {
    Pair own = pairs_[row];
    if (n < 0) return own;
    own.key = keys_[n], own.distance -= own.key;
    return call().attn.score_options.at_positions(own);
  }

  /// Replaces each vector of scores by `change(scores, key, first row)`.
  template <class Change>
  void for_each(Change change) const {
    for (int n = 0; n < count_; ++n)
      update_row(values()[n], width(), [&](Floats score, int row) { return change(score, n, row); });
  }

  /// `number(pair)` for the pairs of a vector.
  template <class Number>
  Floats of_pairs(int n, int row, Number number) const {
    float numbers[kLanes] = {};
    for (int lane = 0; lane < min(kLanes, rows() - row); ++lane) numbers[lane] = number(pair(row + lane, n));
    return load(numbers);
  }

  /// 1 for each pair that dropout keeps, and 0 for the others.
  Floats kept(int n, int row) const {
    return call().attn.dropout ? of_pairs(n, row, [&](const Pair& pair) { return call().keeps(pair) ? 1.0F : 0.0F; })
                               : splat(1);
  }

  // How ScoreMod reaches them.

  static Floats tanh(Floats x) { return ANYMASK_ISA::tanh(x); }

  template <class Change>
  void update(Change change) const {
    for_each([&](Floats score, int n, int row) {
      Floats derivative;
      score = change(score, derivative);
      store(derivatives()[n] + row, derivative);
      return score;
    });
  }

  template <class Bias, class Change>
  void update_with(const Bias& bias, Change change) const {
    const auto element = [&](const Pair& pair) { return element_of(bias, pair); };
    for_each([&](Floats score, int n, int row) { return change(score, of_pairs(n, row, element)); });
  }

  template <class Change>
  void update_by_distance(const View& tensor, Change change) const {
    const auto of_head = [&](const Pair& pair) { return tensor.real(pair.batch, pair.head); };
    const auto distance = [](const Pair& pair) { return static_cast<float>(pair.distance); };
    for_each([&](Floats score, int n, int row) {
      return change(score, of_pairs(n, row, of_head), of_pairs(n, row, distance));
    });
  }

 private:
  const gather::Params& call() const { return inputs_->call; }

  mutable Buffer<kMaskTile, kMaskTile> values_, derivatives_;
  const gather::Inputs* inputs_;
  gather::WorkTile work_;
  Pair pairs_[kMaskTile];
  int count_, keys_[kMaskTile], places_[kMaskTile];
};

}  // namespace anymask::cpu::ANYMASK_ISA
