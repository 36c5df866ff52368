// Where an item's rows go: into the results if it has all of its tile's keys, and otherwise into a part, which a second
// pass joins with the tile's others.
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/serving/schedule.h"
#include "core/check.h"
#include "core/executor.h"
#include "core/for_each.h"

namespace anymask::serving {

using score::RowSum;

struct alignas(16) Four {
  float at[4];

  ANYMASK_HD void add(const Four& more, float weight) {
    for (int n = 0; n < 4; ++n) at[n] += more.at[n] * weight;
  }
};

struct Results {
  View out, lse;
  /// The columns of `out`; and of a part's rows, which are a multiple of 8.
  int dim, part_dim;
  int part_rows;
  RowSum* sums;   // [part, row]
  float* values;  // [part, row, column]

  /// Also gives the schedule the memory for its cuts.
  static Results make(Executor& executor, const Problem& problem, Schedule& schedule);

  /// Ends a row of a tile, and gives what its sum of values must be multiplied by. One thread `leads`, and writes.
  ANYMASK_HD float end_row(const Scene& scene, const Tile& tile, int part, int index, RowSum own, bool leads) const {
    if (part != Item::kWhole) {
      if (leads) sums[place(tile, part, index)] = own;
      return 1;
    }
    const Row row = scene.row(tile, index);
    const score::RowTotal total = score::finish_row(own, scene.setting.scoring.sink(row.head));
    if (leads && lse) lse.as<float>()[Scene::offset(lse, tile, row)] = total.lse;
    return total.factor * scene.scales.of_values(tile.request.batch, tile.kv_head);
  }

  ANYMASK_HD int64_t place(const Tile& tile, int part, int index) const {
    return int64_t{part} * part_rows + index - tile.rows.begin;
  }
  ANYMASK_HD float* part_row(const Tile& tile, int part, int index) const { return values + place(tile, part, index) * part_dim; }

  /// Writes four columns of a row.
  ANYMASK_HD void write(const Scene& scene, const Tile& tile, int part, int index, int column, Four four, float factor) const {
    if (column >= dim) return;
    if (part != Item::kWhole) {
      *reinterpret_cast<Four*>(part_row(tile, part, index) + column) = four;
      return;
    }
    const int64_t first = Scene::offset(out, tile, scene.row(tile, index));
#ifdef __CUDA_ARCH__
    struct alignas(8) Rounded {
      uint16_t at[4];
    } rounded;
    for (int n = 0; n < 4; ++n) rounded.at[n] = nearest_bits(four.at[n] * factor, out.dtype);
    *reinterpret_cast<Rounded*>(out.as<uint16_t>() + first + column) = rounded;
#else
    for (int n = 0; n < lesser(4, dim - column); ++n) out.store(first + out.offset(0, 0, 0, column + n), four.at[n] * factor);
#endif
  }
};

/// Joins 128 columns of one row of a cut tile, in the order of its parts. The loads for `kAtOnce` parts overlap.
template <int kAtOnce>
struct JoinParts {
  using Workers = Team<kWarp>;
  static constexpr int kColumns = 4 * kWarp;
  const Cut* cuts;
  Divisor rows, chunks;
  Results results;
  Scene scene;

  ANYMASK_HD void operator()(int64_t flat) const {
    const int place = static_cast<int>(flat) / chunks, first = static_cast<int>(flat) % chunks * kColumns;
    const Cut cut = cuts[place / rows];
    const int index = cut.tile.rows.begin + place % rows;
    if (cut.parts.empty() || index >= cut.tile.rows.end) return;
    ANYMASK_NO_UNROLL
    for (int column = first + 4 * Workers::rank(); column < lesser(first + kColumns, results.dim); column += 4 * Workers::size()) {
      Four total{};
      RowSum all{-kInfinity, 0};
      ANYMASK_NO_UNROLL
      for (int part = cut.parts.begin; part < cut.parts.end; part += kAtOnce) {
        add(results.place(cut.tile, part, index), cut.parts.end - part, column, total, all);
      }
      const float factor = results.end_row(scene, cut.tile, Item::kWhole, index, all, column == 0);
      results.write(scene, cut.tile, Item::kWhole, index, column, total, factor);
    }
  }

 private:
  ANYMASK_HD void add(int64_t place, int count, int column, Four& total, RowSum& all) const {
    RowSum sums[kAtOnce];
    Four values[kAtOnce];
    const RowSum* sum = results.sums + place;
    const float* value = results.values + place * results.part_dim + column;
    float top = all.reference;
    ANYMASK_UNROLL
    for (int n = 0; n < kAtOnce; ++n) {
      sums[n] = n < count ? sum[n * rows] : RowSum{-kInfinity, 0};
      values[n] = n < count ? *reinterpret_cast<const Four*>(value + n * rows * results.part_dim) : Four{};
      top = fmaxf(top, sums[n].reference);
    }
    const float shrink = all.weight(top);
    all = {top, all.sum * shrink};
    for (float& own : total.at) own *= shrink;
    ANYMASK_UNROLL
    for (int n = 0; n < kAtOnce; ++n) {
      all.sum += sums[n].sum * sums[n].weight(top);
      total.add(values[n], sums[n].weight(top));
    }
  }
};

/// Calls `run(count, pass)` with the pass that joins a call's parts. Tiles of few rows are the ones cut into many.
template <class Run>
void with_join_pass(const Scene& scene, const Schedule& schedule, const Results& results, Run run) {
  const int rows = results.part_rows, chunks = ceil_div(results.dim, JoinParts<1>::kColumns);
  const int64_t count = int64_t{schedule.cut_count(scene)} * rows * chunks;
  require(count <= INT32_MAX, "the call has too many requests to be batch invariant; split it");
  rows <= Schedule::kFixedRows ? run(count, JoinParts<12>{schedule.cuts, rows, chunks, results, scene})
                               : run(count, JoinParts<3>{schedule.cuts, rows, chunks, results, scene});
}

void join_parts(const Executor& executor, const Scene& scene, const Schedule& schedule, const Results& results);

}  // namespace anymask::serving
