// The kernels' side of backward_work.h.
#pragma once

#include <cstdint>

#include "gpu/common/backward_schedule.h"
#include "gpu/common/dq_accumulator.cuh"
#include "gpu/common/tile_fragment.cuh"
#include "gpu/ptx/counter.cuh"

namespace anymask::gpu {

using planning::Major;

/// What one ticket stands for: some keys of one head, and the heads and rows of cells to stream past them.
struct KeyWork {
  int batch, kv_head;
  int column;  // the first cell
  int part, parts;
  Range heads, rows;
  /// Where the parts add up dK and dV.
  int meeting;

  ANYMASK_DEVICE bool exists() const { return parts > 0; }

  ANYMASK_DEVICE static KeyWork of(const Setting& setting, const BackwardWork& work, int ticket) {
    tile::Head unused;
    return of(setting, work, ticket, unused);
  }

  /// Also gives the first head of the group.
  ANYMASK_DEVICE static KeyWork of(const Setting& setting, const BackwardWork& work, int ticket, tile::Head& head) {
    const planning::PlanView& plan = setting.plan;
    const int half = ticket - (work.tickets - 2 * work.halved_items);  // negative for a whole item
    const auto [batch, kv_head, rank] = work.order.at(half < 0 ? ticket : ticket - (half + 1) / 2);
    const int row_split = rank % work.row_splits, head_split = rank / work.row_splits / work.owners;
    const int owner = rank / work.row_splits % work.owners, halves = work.key_cells == 1 ? 1 : 0;
    const int cell = owner & halves, place = owner >> halves;
    const Range group{kv_head * setting.group(), (kv_head + 1) * setting.group()};
    head = tile::Head::of(setting, batch, group.begin);
    const planning::Piece piece = work.masks_differ_in_group ? plan.whole_tile<Major::kKey>(head.band, place)
                                  : work.deterministic       ? plan.in_order<Major::kKey>(head.band, head.plane, place)
                                                             : plan.longest<Major::kKey>(head.band, head.plane, place);
    const int column = piece.tile * planning::kTileCells + cell;
    if (half >= 0) return {batch, kv_head, column, half % 2, 2, group, piece.cells.part(half % 2, 2), half / 2};
    const int columns = plan.side<Major::kKey>().tiles * planning::kTileCells;
    return {batch,
            kv_head,
            column,
            (head_split * piece.parts + piece.part) * work.row_splits + row_split,
            piece.parts * work.head_splits * work.row_splits,
            group.part(head_split, work.head_splits),
            piece.cells.part(row_split, work.row_splits),
            ((batch * setting.shape.kv_heads + kv_head) * columns + column) >> (1 - halves)};
  }
};

/// A counter that admits blocks one at a time. Turns follow the order of tickets, so whoever is waited for is running.
class Turnstile {
 public:
  ANYMASK_DEVICE explicit Turnstile(int& counter) : counter_(counter) {}

  /// The whole warp calls each of these.
  ANYMASK_DEVICE void wait_for(int turn) const { ptx::wait_until(counter_, turn); }

  ANYMASK_DEVICE void pass_on(int turn) const {
    __syncwarp();
    if (ptx::lane() == 0) ptx::Counter(counter_).store(turn + 1, cuda::memory_order_release);
  }

 private:
  int& counter_;
};

/// A block's turn at a row's dQ: the number of blocks that visit the row with keys before `column`. A warp calls it.
template <int kKeyCells>
ANYMASK_DEVICE int dq_turn(const planning::PlanView& plan, const tile::Head& head, int row, int column) {
  const int first = head.band.seen_by(planning::tokens_of(row)).begin / planning::kCell;
  if (!plan.has_cells()) return column / kKeyCells - first / kKeyCells;
  int earlier = 0;
  for (int strip = first / 32 + ptx::lane(); strip * 32 < column; strip += 32) {
    const uint32_t visited = plan.strip(head.plane, row, strip).visited & low_bits(lesser(column - strip * 32, 32));
    earlier += count_bits(kKeyCells == 1 ? visited : (visited | visited >> 1) & 0x55555555);
  }
  for (int step = 16; step > 0; step /= 2) earlier += __shfl_xor_sync(ptx::kAllLanes, earlier, step);
  return earlier;
}

/// Joins a warp's dK and dV with those of the tile's earlier parts. Says whether they are now whole.
template <int kWarps, int kKeyCount, int kValueCount>
ANYMASK_DEVICE bool join_parts(const BackwardWork& work, const KeyWork& own, int warp, float (&dk)[kKeyCount],
                               float (&dv)[kValueCount]) {
  if (own.parts == 1) return true;
  const int64_t place = int64_t{own.meeting} * kWarps + warp;
  const Turnstile turnstile(work.key_turns[place]);
  const bool first = own.part == 0, last = own.part == own.parts - 1;
  float4* sums = reinterpret_cast<float4*>(work.key_sums) + place * (kKeyCount + kValueCount) * 8 + ptx::lane();
  const auto join = [&]<int kCount>(float(&values)[kCount], float4* at) {
#pragma unroll
    for (int n = 0; n < kCount; n += 4) {
      const float4 sum = first ? float4{} : __ldcg(at + n * 8);
      values[n] += sum.x, values[n + 1] += sum.y, values[n + 2] += sum.z, values[n + 3] += sum.w;
      if (n % 16 == 12) __syncwarp();  // or all the loads would be hoisted, and spill
    }
    if (last) return;
#pragma unroll
    for (int n = 0; n < kCount; n += 4) __stcg(at + n * 8, {values[n], values[n + 1], values[n + 2], values[n + 3]});
  };
  turnstile.wait_for(own.part);
  join(dk, sums);
  join(dv, sums + kKeyCount * 8);
  turnstile.pass_on(own.part);
  return last;
}

}  // namespace anymask::gpu
