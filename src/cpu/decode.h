// One work tile of a decode call. Rows are few, so here the keys lie along the lanes.
#pragma once

#include "attention/split_kv.h"
#include "cpu/scores.h"

namespace anymask::cpu::ANYMASK_ISA {

class DecodeWorkspace {
 public:
  void run(const decode::Problem& problem, const decode::Outputs& outputs, const decode::WorkTile& work) {
    const decode::DecodeParams& call = problem.call;
    const decode::QTile& tile = work.tile;
    const auto dim = static_cast<int>(problem.k.shape[3]), value_dim = static_cast<int>(problem.v.shape[3]);
    const int rows = tile.rows.size();
    const Matrix queries = queries_.with_columns(dim), keys = keys_.with_columns(dim),
                 out = out_.with_columns(value_dim);
    const Matrix values = problem.v_aliases_k() ? keys : values_.with_columns(value_dim);
    clear(queries, rows, dim), clear(out, rows, value_dim), clear(keys, kMaskTile, dim);
    for (int n = 0; n < rows; ++n) {
      const decode::PackedRow row = call.row(tile, tile.rows.begin + n);
      const int token = tile.request.origin + row.token;
      Head(problem.q, tile.request.entry, row.head).read(queries, {token, token + 1}, token - n);
      sums_[n] = {-kInfinity, 0};
    }
    for (int step = work.iterations.begin; step < work.iterations.end; ++step) {
      const int kv_tile = work.kv_tiles.at(step);
      if (call.skips(tile, kv_tile)) continue;
      read_kv_tile(problem, work, kv_tile, keys, values);
      score(queries, keys, rows, dim);
      const int first_key = kv_tile * kMaskTile;
      const auto first_pair = [&](int n) { return call.pair(tile, tile.rows.begin + n, first_key); };
      RuntimeScoreMod::apply(
          call.attn.score_options,
          MatrixScores{
              Major::kQuery, scores_.whole(), {}, rows, kMaskTile, tile.request.kv_len - first_key, first_pair});
      for (int n = 0; n < rows; ++n) {
        if (!work.full.contains(kv_tile))
          mask_scores(n, call.bits(tile, call.token_of(tile, tile.rows.begin + n), kv_tile));
        softmax_step(n, out[n], value_dim);
      }
      gemm(out, scores_.whole(), values, {rows, value_dim, kMaskTile}, Into::kAdd);
    }
    for (int n = 0; n < rows; ++n) {
      const int index = tile.rows.begin + n;
      const float factor = outputs.finish_row(call, tile, work.split, index, sums_[n], true);
      for (int column = 0; column < value_dim; column += 4) {
        outputs.write(call, tile, work.split, index, column, load<decode::Four>(out[n] + column), factor);
      }
    }
  }

 private:
  /// Up to here, dot products cost less than transposing the keys.
  static constexpr int kFewRows = 8;

  /// Keys that no row can see become zeros, and their pages are not looked up.
  static void read_kv_tile(const decode::Problem& problem, const decode::WorkTile& work, int kv_tile, Matrix keys,
                           Matrix values) {
    const decode::PageTable& pages = problem.call.page_table;
    const int batch = work.tile.request.batch;
    for (int n = 0; n < kMaskTile; ++n) {
      const int key = kv_tile * kMaskTile + n;
      if (!work.bounds.contains(key)) {
        clear(values.from_row(n), 1, static_cast<int>(problem.v.shape[3]));
        continue;
      }
      const decode::Slot slot = pages.find(batch, key);
      if (!slot.exists()) pages.refuse(batch, key);
      const auto read = [&](const Tensor& cache, Matrix to) {
        Head(cache, slot.page, work.tile.kv_head).read(to, {slot.row, slot.row + 1}, slot.row - n);
      };
      read(problem.k, keys);
      if (values.data != keys.data) read(problem.v, values);
    }
  }

  void score(Matrix queries, Matrix keys, int rows, int dim) {
    const Matrix scores = scores_.whole(), by_dim = keys_by_dim_.whole();
    if (rows > kFewRows) {
      for (int key = 0; key < kMaskTile; ++key) {
        for (int d = 0; d < dim; ++d) by_dim[d][key] = keys[key][d];
      }
      return gemm(scores, queries, by_dim, {rows, kMaskTile, dim}, Into::kOverwrite);
    }
    constexpr int kKeys = 8;
    for (int n = 0; n < rows; ++n) {
      for (int first = 0; first < kMaskTile; first += kKeys) {
        Floats sums[kKeys] = {};
        for (int d = 0; d < dim; d += kLanes) {
          for (int key = 0; key < kKeys; ++key) sums[key] += load(queries[n] + d) * load(keys[first + key] + d);
        }
        for (int key = 0; key < kKeys; ++key) scores[n][first + key] = sum_of_lanes(sums[key]);
      }
    }
  }

  void mask_scores(int n, decode::KeyBits visible) {
    for (int key = 0; key < kMaskTile; ++key) {
      if ((visible >> key & 1) == 0) scores_.whole()[n][key] = -kInfinity;
    }
  }

  /// Turns a row of S into P, and rescales its O.
  void softmax_step(int n, float* out, int value_dim) {
    float* scores = scores_.whole()[n];
    Floats tops = splat(sums_[n].max), added{};
    for (int key = 0; key < kMaskTile; key += kLanes) tops = load(scores + key) > tops ? load(scores + key) : tops;
    const float top = greatest_lane(tops), reference = top == -kInfinity ? 0 : top;
    for (int key = 0; key < kMaskTile; key += kLanes) {
      const Floats weight = exp2((load(scores + key) - reference) * kLog2E);
      store(scores + key, weight);
      added += weight;
    }
    const float shrink = sums_[n].rescale(top);
    sums_[n] = {top, sums_[n].sum * shrink + sum_of_lanes(added)};
    for (int d = 0; shrink != 1 && d < value_dim; d += kLanes) store(out + d, load(out + d) * shrink);
  }

  Buffer<kDecodeRows, kMaxDim> queries_, out_;
  Buffer<kMaskTile, kMaxDim> keys_, values_;
  Buffer<kMaxDim, kMaskTile> keys_by_dim_;
  Buffer<kDecodeRows, kMaskTile> scores_;
  SoftmaxState sums_[kDecodeRows];
};

[[gnu::flatten]] inline void decode(const decode::Problem& problem, const decode::Outputs& outputs,
                                    const decode::WorkTile& work, void* workspace) {
  static_cast<DecodeWorkspace*>(workspace)->run(problem, outputs, work);
}

}  // namespace anymask::cpu::ANYMASK_ISA
