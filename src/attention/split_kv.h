// Split-KV. A work tile that has all of its Q tile's keys writes the output. Any other writes a partial result, and the
// combine kernel then merges a Q tile's partial results.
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

namespace anymask::decode {

struct alignas(16) Four {
  float at[4];

  ANYMASK_HD void add(const Four& more, float weight) {
    for (int n = 0; n < 4; ++n) at[n] += more.at[n] * weight;
  }
};

struct Outputs {
  View out, lse;
  /// The columns of `out`; and of a partial result, which are a multiple of 8.
  int dim, partial_dim;
  int partial_rows;
  SoftmaxState* sums;  // [split, row]
  float* values;       // [split, row, column]

  /// Also gives the schedule the memory for its list of split tiles.
  static Outputs make(Executor& executor, const Problem& problem, StreamK& schedule);

  /// Ends a row of a tile, and gives what its sum of values must be multiplied by. One thread `leads`, and writes.
  ANYMASK_HD float finish_row(const DecodeParams& call, const QTile& tile, int split, int index, SoftmaxState own,
                              bool leads) const {
    if (split != WorkTile::kUnsplit) {
      if (leads) sums[place(tile, split, index)] = own;
      return 1;
    }
    const PackedRow row = call.row(tile, index);
    const RowResult total = anymask::finish_row(own, call.attn.score_options.sink(row.head));
    if (leads && lse) lse.as<float>()[DecodeParams::offset(lse, tile, row)] = total.lse;
    return total.normaliser * call.descales.of_v(tile.request.batch, tile.kv_head);
  }

  ANYMASK_HD int64_t place(const QTile& tile, int split, int index) const {
    return int64_t{split} * partial_rows + index - tile.rows.begin;
  }
  ANYMASK_HD float* partial_row(const QTile& tile, int split, int index) const {
    return values + place(tile, split, index) * partial_dim;
  }

  /// Writes four columns of a row.
  ANYMASK_HD void write(const DecodeParams& call, const QTile& tile, int split, int index, int column, Four four,
                        float factor) const {
    if (column >= dim) return;
    if (split != WorkTile::kUnsplit) {
      *reinterpret_cast<Four*>(partial_row(tile, split, index) + column) = four;
      return;
    }
    const int64_t first = DecodeParams::offset(out, tile, call.row(tile, index));
#ifdef __CUDA_ARCH__
    const auto pair = [&](int n) {
      const float low = four.at[n] * factor, high = four.at[n + 1] * factor;
      return out.dtype == DType::kBFloat16 ? ptx::pack<BFloat16>(low, high) : ptx::pack<Float16>(low, high);
    };
    *reinterpret_cast<uint2*>(out.as<uint16_t>() + first + column) = {pair(0), pair(2)};
#else
    for (int n = 0; n < min(4, dim - column); ++n)
      out.store(first + out.offset(0, 0, 0, column + n), four.at[n] * factor);
#endif
  }
};

/// The combine kernel, for four columns of one row of a split tile.
template <int kTeam>
struct CombineSplits {
  using Workers = Team<kTeam>;
  const SplitTile* split_tiles;
  Divisor rows, fours;
  Outputs outputs;
  DecodeParams call;

  ANYMASK_HD void operator()(int64_t flat) const {
    const int place = static_cast<int>(flat) / fours, column = static_cast<int>(flat) % fours * 4;
    const SplitTile split_tile = split_tiles[place / rows];
    const int index = split_tile.tile.rows.begin + place % rows;
    if (split_tile.splits.empty() || index >= split_tile.tile.rows.end) return;
    Four total{};
    SoftmaxState all{-kInfinity, 0};
    const auto move_to = [&](float top) {
      const float shrink = all.rescale(top);
      all = {top, all.sum * shrink};
      for (float& value : total.at) value *= shrink;
    };
    ANYMASK_NO_UNROLL
    for (int split = split_tile.splits.begin + Workers::rank(); split < split_tile.splits.end;
         split += Workers::size()) {
      const SoftmaxState own = outputs.sums[outputs.place(split_tile.tile, split, index)];
      const Four values = *reinterpret_cast<const Four*>(outputs.partial_row(split_tile.tile, split, index) + column);
      move_to(fmaxf(all.max, own.max));
      all.sum += own.sum * own.rescale(all.max);
      total.add(values, own.rescale(all.max));
    }
    move_to(Workers::max(all.max));
    all.sum = Workers::sum(all.sum);
    for (float& value : total.at) value = Workers::sum(value);
    if (!Workers::leads()) return;
    const float factor = outputs.finish_row(call, split_tile.tile, WorkTile::kUnsplit, index, all, column == 0);
    outputs.write(call, split_tile.tile, WorkTile::kUnsplit, index, column, total, factor);
  }
};

/// Calls `run(count, pass)` with the combine pass. Only where Q tiles are few has each so many splits as to need a
/// team.
template <class Run>
void with_combine_pass(const DecodeParams& call, const StreamK& schedule, const Outputs& outputs, Run run) {
  const int rows = outputs.partial_rows, fours = ceil_div(outputs.dim, 4);
  const int64_t count = int64_t{schedule.split_tile_count(call)} * rows * fours;
  require(count <= INT32_MAX, "the call has too many requests to be batch invariant; split it");
  const bool many_splits =
      schedule.max_fixed_splits == 0 && 2 * call.requests.batch * call.attn.shape.kv_heads < schedule.ctas();
  many_splits&& rows <= StreamK::kFixedRows
      ? run(count, CombineSplits<16>{schedule.split_tiles, rows, fours, outputs, call})
      : run(count, CombineSplits<1>{schedule.split_tiles, rows, fours, outputs, call});
}

void combine_splits(const Executor& executor, const DecodeParams& call, const StreamK& schedule,
                    const Outputs& outputs);

}  // namespace anymask::decode
