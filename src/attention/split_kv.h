// Where an item's rows go: into the results if it has all of its tile's keys, and otherwise into a part, which a second
// pass joins with the tile's others.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/stream_k.h"
#include "core/check.h"
#include "core/executor.h"
#include "core/for_each.h"

#ifdef __CUDACC__
#include "gpu/ptx/basics.cuh"
#endif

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
  ANYMASK_HD float* part_row(const Tile& tile, int part, int index) const {
    return values + place(tile, part, index) * part_dim;
  }

  /// Writes four columns of a row.
  ANYMASK_HD void write(const Scene& scene, const Tile& tile, int part, int index, int column, Four four,
                        float factor) const {
    if (column >= dim) return;
    if (part != Item::kWhole) {
      *reinterpret_cast<Four*>(part_row(tile, part, index) + column) = four;
      return;
    }
    const int64_t first = Scene::offset(out, tile, scene.row(tile, index));
#ifdef __CUDA_ARCH__
    const auto pair = [&](int n) {
      const float low = four.at[n] * factor, high = four.at[n + 1] * factor;
      return out.dtype == DType::kBFloat16 ? ptx::pack<BFloat16>(low, high) : ptx::pack<Float16>(low, high);
    };
    *reinterpret_cast<uint2*>(out.as<uint16_t>() + first + column) = {pair(0), pair(2)};
#else
    for (int n = 0; n < lesser(4, dim - column); ++n)
      out.store(first + out.offset(0, 0, 0, column + n), four.at[n] * factor);
#endif
  }
};

/// Joins four columns of one row of a cut tile.
template <int kTeam>
struct JoinParts {
  using Workers = Team<kTeam>;
  const Cut* cuts;
  Divisor rows, fours;
  Results results;
  Scene scene;

  ANYMASK_HD void operator()(int64_t flat) const {
    const int place = static_cast<int>(flat) / fours, column = static_cast<int>(flat) % fours * 4;
    const Cut cut = cuts[place / rows];
    const int index = cut.tile.rows.begin + place % rows;
    if (cut.parts.empty() || index >= cut.tile.rows.end) return;
    Four total{};
    RowSum all{-kInfinity, 0};
    const auto move_to = [&](float top) {
      const float shrink = all.weight(top);
      all = {top, all.sum * shrink};
      for (float& value : total.at) value *= shrink;
    };
    ANYMASK_NO_UNROLL
    for (int part = cut.parts.begin + Workers::rank(); part < cut.parts.end; part += Workers::size()) {
      const RowSum own = results.sums[results.place(cut.tile, part, index)];
      const Four values = *reinterpret_cast<const Four*>(results.part_row(cut.tile, part, index) + column);
      move_to(fmaxf(all.reference, own.reference));
      all.sum += own.sum * own.weight(all.reference);
      total.add(values, own.weight(all.reference));
    }
    move_to(Workers::most(all.reference));
    all.sum = Workers::sum(all.sum);
    for (float& value : total.at) value = Workers::sum(value);
    if (!Workers::leads()) return;
    const float factor = results.end_row(scene, cut.tile, Item::kWhole, index, all, column == 0);
    results.write(scene, cut.tile, Item::kWhole, index, column, total, factor);
  }
};

/// Calls `run(count, pass)` with the pass that joins a call's parts. Only where tiles are few has each many parts.
template <class Run>
void with_join_pass(const Scene& scene, const Schedule& schedule, const Results& results, Run run) {
  const int rows = results.part_rows, fours = ceil_div(results.dim, 4);
  const int64_t count = int64_t{schedule.cut_count(scene)} * rows * fours;
  require(count <= INT32_MAX, "the call has too many requests to be batch invariant; split it");
  const bool many_parts =
      schedule.most_fixed_parts == 0 && 2 * scene.requests.batch * scene.setting.shape.kv_heads < schedule.blocks();
  many_parts&& rows <= Schedule::kFixedRows ? run(count, JoinParts<16>{schedule.cuts, rows, fours, results, scene})
                                            : run(count, JoinParts<1>{schedule.cuts, rows, fours, results, scene});
}

void join_parts(const Executor& executor, const Scene& scene, const Schedule& schedule, const Results& results);

}  // namespace anymask::serving
