// The kernels' side of backward_schedule.h.
#pragma once

#include <cstdint>

#include "gpu/common/backward_schedule.h"
#include "gpu/common/dq_accumulator.cuh"
#include "gpu/common/tile_fragment.cuh"
#include "gpu/ptx/counter.cuh"

namespace anymask::gpu {

/// A work tile of the backward pass: some keys of one KV head, and the query heads and rows to stream past them.
struct KvWorkTile {
  int batch, kv_head;
  int column;  // its first column of mask tiles
  int split, splits;
  Range heads, rows;
  /// Where its splits add up dK and dV.
  int accumulator_index;

  ANYMASK_DEVICE bool exists() const { return splits > 0; }

  ANYMASK_DEVICE static KvWorkTile of(const AttentionParams& attn, const BackwardSchedule& schedule, int work_index) {
    HeadMask unused;
    return of(attn, schedule, work_index, unused);
  }

  /// Also gives the first head of the group.
  ANYMASK_DEVICE static KvWorkTile of(const AttentionParams& attn, const BackwardSchedule& schedule, int work_index,
                                      HeadMask& head) {
    const planning::PlanView& plan = attn.plan;
    const int half =
        work_index - (schedule.work_count - 2 * schedule.halved_tiles);  // negative for a work tile that is not halved
    const auto [batch, kv_head, rank] = schedule.order.at(half < 0 ? work_index : work_index - (half + 1) / 2);
    const int head_split = rank / schedule.row_splits / schedule.kv_tiles, halves = schedule.kv_mask_tiles == 1 ? 1 : 0;
    const int row_split = (schedule.rows_outermost ? rank / schedule.kv_tiles : rank) % schedule.row_splits;
    const int kv_tile = (schedule.rows_outermost ? rank : rank / schedule.row_splits) % schedule.kv_tiles;
    const int within = kv_tile & halves, place = kv_tile >> halves;
    const Range group{kv_head * attn.group(), (kv_head + 1) * attn.group()};
    head = attn.head_mask(batch, group.begin);
    const planning::WorkTile work = schedule.masks_differ_in_group ? plan.whole_tile<Major::kKey>(head, place)
                                    : schedule.deterministic       ? plan.in_order<Major::kKey>(head, place)
                                                                   : plan.longest<Major::kKey>(head, place);
    const int column = work.tile * kMaskTilesPerTile + within;
    if (half >= 0) return {batch, kv_head, column, half % 2, 2, group, work.mask_tiles.split(half % 2, 2), half / 2};
    const int columns = plan.tile_index<Major::kKey>().tiles * kMaskTilesPerTile;
    return {batch,
            kv_head,
            column,
            head_split * work.splits * schedule.row_splits + (schedule.rows_outermost
                                                                  ? row_split * work.splits + work.split
                                                                  : work.split * schedule.row_splits + row_split),
            work.splits * schedule.head_splits * schedule.row_splits,
            group.split(head_split, schedule.head_splits),
            work.mask_tiles.split(row_split, schedule.row_splits),
            ((batch * attn.shape.kv_heads + kv_head) * columns + column) >> (1 - halves)};
  }
};

/// Only the device knows whether an LSE is huge, and only a kernel for kRuntime can then run. So any other call
/// launches both kinds, and one of them ends at once.
enum class RunsIf { kAlways, kNoneHuge, kAnyHuge };

ANYMASK_DEVICE bool is_wanted(RunsIf condition, const BackwardSchedule& schedule) {
  return condition == RunsIf::kAlways || (*schedule.any_huge != 0) == (condition == RunsIf::kAnyHuge);
}

/// Calls `launch(variant, condition)` for each kernel of a call.
template <class Variant, class WithScoreMod = typename Variant::WithRuntimeScoreMod, class Launch>
void launch_backward(Launch launch) {
  launch(Variant{}, Variant::Mod::kIsRuntime ? RunsIf::kAlways : RunsIf::kNoneHuge);
  if constexpr (!Variant::Mod::kIsRuntime) launch(WithScoreMod{}, RunsIf::kAnyHuge);
}

/// Admits CTAs one at a time. Positions follow the order in which work is claimed, so whoever is waited for is running.
class OrderedSemaphore {
 public:
  ANYMASK_DEVICE explicit OrderedSemaphore(int& counter) : counter_(counter) {}

  /// The whole warp calls each of these.
  ANYMASK_DEVICE void wait_for(int position) const { ptx::wait_until(counter_, position); }

  ANYMASK_DEVICE void pass_on(int position) const {
    __syncwarp();
    if (ptx::lane() == 0) ptx::Counter(counter_).store(position + 1, cuda::memory_order_release);
  }

 private:
  int& counter_;
};

/// What a dQ tile's semaphore holds when it is the turn of the KV tile at `column`: one more than the number of the KV
/// tile that visits the row before it, or 0 if none does. A warp calls it.
template <int kKvMaskTiles>
ANYMASK_DEVICE int dq_position(const planning::PlanView& plan, const HeadMask& head, int row, int column) {
  const Range before{head.band.seen_by(tokens_of(row)).begin / kMaskTile, column};
  if (!plan.is_planned()) return before.empty() ? 0 : column / kKvMaskTiles;
  TileIterator<Major::kQuery> earlier(plan, row);
  earlier.start(head, before);
  return earlier.done() ? 0 : earlier.next_index() / kKvMaskTiles + 1;
}

/// Adds to a warp's dK and dV those of the KV tile's earlier splits. Returns whether they are now whole.
template <int kWarps, int kKeyCount, int kValueCount>
ANYMASK_DEVICE bool combine_splits(const BackwardSchedule& schedule, const KvWorkTile& own, int warp,
                                   float (&dk)[kKeyCount], float (&dv)[kValueCount]) {
  if (own.splits == 1) return true;
  const int64_t place = int64_t{own.accumulator_index} * kWarps + warp;
  const OrderedSemaphore semaphore(schedule.dkv_semaphores[place]);
  const bool first = own.split == 0, last = own.split == own.splits - 1;
  float4* sums =
      reinterpret_cast<float4*>(schedule.dkv_accumulator) + place * (kKeyCount + kValueCount) * 8 + ptx::lane();
  const auto add = []<int kCount>(float(&values)[kCount], const float4* at) {
#pragma unroll
    for (int n = 0; n < kCount; n += 4) {
      const float4 sum = __ldcg(at + n * 8);
      values[n] += sum.x, values[n + 1] += sum.y, values[n + 2] += sum.z, values[n + 3] += sum.w;
      if (n % 16 == 12) __syncwarp();  // or all the loads would be hoisted, and spill
    }
  };
  const auto store = []<int kCount>(const float(&values)[kCount], float4* at) {
#pragma unroll
    for (int n = 0; n < kCount; n += 4) __stcg(at + n * 8, {values[n], values[n + 1], values[n + 2], values[n + 3]});
  };
  semaphore.wait_for(own.split);
  if (!first) add(dk, sums), add(dv, sums + kKeyCount * 8);
  if (!last) store(dk, sums), store(dv, sums + kKeyCount * 8);
  semaphore.pass_on(own.split);
  return last;
}

}  // namespace anymask::gpu
