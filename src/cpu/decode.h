// One item of a serving call. Rows are few, so here the keys lie along the lanes.
#pragma once

#include "attention/split_kv.h"
#include "cpu/matrix.h"

namespace anymask::cpu::ANYMASK_ISA {

class ServingWorkspace {
 public:
  void run(const serving::Problem& problem, const serving::Results& results, const serving::Item& item) {
    const serving::Scene& scene = problem.scene;
    const serving::Tile& tile = item.tile;
    const auto dim = static_cast<int>(problem.k.shape[3]), value_dim = static_cast<int>(problem.v.shape[3]);
    const int rows = tile.rows.size();
    const Matrix queries = queries_.with_columns(dim), keys = keys_.with_columns(dim),
                 out = out_.with_columns(value_dim);
    const Matrix values = problem.values_in_keys() ? keys : values_.with_columns(value_dim);
    clear(queries, rows, dim), clear(out, rows, value_dim), clear(keys, kCell, dim);
    for (int n = 0; n < rows; ++n) {
      const serving::Row row = scene.row(tile, tile.rows.begin + n);
      const int token = tile.request.origin + row.token;
      Head(problem.q, tile.request.entry, row.head).read(queries, {token, token + 1}, token - n);
      sums_[n] = {-kInfinity, 0};
    }
    for (int step = item.steps.begin; step < item.steps.end; ++step) {
      const int cell = item.cells.at(step);
      if (scene.skips(tile, cell)) continue;
      read_cell(problem, item, cell, keys, values);
      score(queries, keys, rows, dim);
      for (int n = 0; n < rows; ++n) {
        apply_options(scene, tile, n, cell);
        if (!item.full.contains(cell)) hide(n, scene.bits(tile, scene.token_of(tile, tile.rows.begin + n), cell));
        weigh(n, out[n], value_dim);
      }
      multiply(out, scores_.whole(), values, {rows, value_dim, kCell}, Into::kAdd);
    }
    for (int n = 0; n < rows; ++n) {
      const int index = tile.rows.begin + n;
      const float factor = results.end_row(scene, tile, item.part, index, sums_[n], true);
      for (int column = 0; column < value_dim; column += 4) {
        results.write(scene, tile, item.part, index, column, load<serving::Four>(out[n] + column), factor);
      }
    }
  }

 private:
  static constexpr int kCell = planning::kCell;
  /// Up to here, dot products cost less than transposing the keys.
  static constexpr int kFewRows = 8;

  /// Keys that no row can see become zeros, and their pages are not looked up.
  static void read_cell(const serving::Problem& problem, const serving::Item& item, int cell, Matrix keys,
                        Matrix values) {
    const serving::Pages& pages = problem.scene.pages;
    const int batch = item.tile.request.batch;
    for (int n = 0; n < kCell; ++n) {
      const int key = cell * kCell + n;
      if (!item.reach.contains(key)) {
        clear(values.from_row(n), 1, static_cast<int>(problem.v.shape[3]));
        continue;
      }
      const serving::Slot slot = pages.find(batch, key);
      if (!slot.exists()) pages.refuse(batch, key);
      const auto read = [&](const Tensor& cache, Matrix to) {
        Head(cache, slot.page, item.tile.kv_head).read(to, {slot.row, slot.row + 1}, slot.row - n);
      };
      read(problem.k, keys);
      if (values.data != keys.data) read(problem.v, values);
    }
  }

  void score(Matrix queries, Matrix keys, int rows, int dim) {
    const Matrix scores = scores_.whole(), by_dim = keys_by_dim_.whole();
    if (rows > kFewRows) {
      for (int key = 0; key < kCell; ++key) {
        for (int d = 0; d < dim; ++d) by_dim[d][key] = keys[key][d];
      }
      return multiply(scores, queries, by_dim, {rows, kCell, dim}, Into::kOverwrite);
    }
    constexpr int kKeys = 8;
    for (int n = 0; n < rows; ++n) {
      for (int first = 0; first < kCell; first += kKeys) {
        Floats sums[kKeys] = {};
        for (int d = 0; d < dim; d += kLanes) {
          for (int key = 0; key < kKeys; ++key) sums[key] += load(queries[n] + d) * load(keys[first + key] + d);
        }
        for (int key = 0; key < kKeys; ++key) scores[n][first + key] = sum_of_lanes(sums[key]);
      }
    }
  }

  void apply_options(const serving::Scene& scene, const serving::Tile& tile, int n, int cell) {
    const score::Scoring& scoring = scene.setting.scoring;
    const serving::Row row = scene.row(tile, tile.rows.begin + n);
    const serving::Request& request = tile.request;
    for (int first = 0; first < kCell; first += kLanes) {
      const int key = cell * kCell + first;
      Floats score = load(scores_.whole()[n] + first), unused;
      score = scoring.softcap == 0 ? score * scoring.scale
                                   : scoring.capped(score, unused, [](Floats x) { return tanh(x); });
      if (scoring.bias) {
        Floats bias;
        for (int lane = 0; lane < kLanes; ++lane) bias[lane] = scene.bias(tile, row, key + lane);
        score = scoring.biased(score, bias);
      }
      if (scoring.alibi_slopes) {
        const Ints distance = (row.token + request.kv_len - request.q_len - key) - lane_numbers();
        score = score::Scoring::with_alibi(score, scoring.alibi_slopes.real(request.batch, row.head),
                                           __builtin_convertvector(distance, Floats));
      }
      store(scores_.whole()[n] + first, score);
    }
  }

  void hide(int n, serving::KeyBits visible) {
    for (int key = 0; key < kCell; ++key) {
      if ((visible >> key & 1) == 0) scores_.whole()[n][key] = -kInfinity;
    }
  }

  /// Turns a row's scores into weights, and brings its output so far to their scale.
  void weigh(int n, float* out, int value_dim) {
    float* scores = scores_.whole()[n];
    Floats tops = splat(sums_[n].reference), added{};
    for (int key = 0; key < kCell; key += kLanes) tops = load(scores + key) > tops ? load(scores + key) : tops;
    const float top = greatest_lane(tops), reference = top == -kInfinity ? 0 : top;
    for (int key = 0; key < kCell; key += kLanes) {
      const Floats weight = exp2((load(scores + key) - reference) * kLog2E);
      store(scores + key, weight);
      added += weight;
    }
    const float shrink = sums_[n].weight(top);
    sums_[n] = {top, sums_[n].sum * shrink + sum_of_lanes(added)};
    for (int d = 0; shrink != 1 && d < value_dim; d += kLanes) store(out + d, load(out + d) * shrink);
  }

  Buffer<kServedRows, serving::kLatentDim> queries_, out_;
  Buffer<kCell, serving::kLatentDim> keys_, values_;
  Buffer<serving::kLatentDim, kCell> keys_by_dim_;
  Buffer<kServedRows, kCell> scores_;
  serving::RowSum sums_[kServedRows];
};

[[gnu::flatten]] inline void serve(const serving::Problem& problem, const serving::Results& results,
                                   const serving::Item& item, void* workspace) {
  static_cast<ServingWorkspace*>(workspace)->run(problem, results, item);
}

}  // namespace anymask::cpu::ANYMASK_ISA
