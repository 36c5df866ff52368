// The sums of dQ must be cleared before the first add and rounded after the last. That is bound by memory, and the
// backward kernel is not, so a spare warp of each block does it meanwhile:
//
//   heads   | rounded | to be rounded | being added to | cleared | untouched |
//                                     ^ oldest ticket    ^ next ticket
//
// What is left when the blocks end is rounded by a kernel of its own. No block ever waits for one that has not started.
#pragma once

#include <cuda/atomic>

#include "backends/gpu/dq_sums.cuh"
#include "backends/hopper/backward_state.cuh"

namespace anymask::hopper {

using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

/// Later than any ticket.
inline constexpr int kNoTicket = INT32_MAX / 2;

template <class Config>
class DqKeeper {
 public:
  ANYMASK_DEVICE DqKeeper(const BackwardParams& params, typename Config::Shared& shared)
      : setting_(params.setting), work_(params.work), shared_(shared) {}

  ANYMASK_DEVICE void run() {
    int to_clear = gpu::claim(work_.upkeep.next_to_clear), to_round = gpu::claim(work_.upkeep.next_to_round);
    for (int finished = 0;;) {
      const bool ended = shared_.ended.has_passed(0);
      const int next_ticket = ptx::uniform(Counter(*work_.next_ticket).load(cuda::memory_order_relaxed));
      if (to_clear < cells_of(work_.order.units_begun(next_ticket + lead()))) {
        clear(to_clear);
        to_clear = gpu::claim(work_.upkeep.next_to_clear);
      } else if (ended) {
        return;
      } else if (to_round < finished || to_round < (finished = finished_cells())) {
        round(to_round);
        to_round = gpu::claim(work_.upkeep.next_to_round);
      } else {
        __nanosleep(kNapNanoseconds);
      }
    }
  }

 private:
  static constexpr int kNapNanoseconds = 1000;
  static constexpr int kFours = kCell * Config::kDim / 4;

  /// How many tickets early a head is cleared. Where the math warps add dQ themselves, all other stores are slow.
  ANYMASK_DEVICE static int lead() { return Config::kStagesDq ? 0 : gridDim.x / 4; }

  ANYMASK_DEVICE int cells_of(int kv_units) const { return kv_units * work_.cells_per_kv_head; }

  ANYMASK_DEVICE int finished_cells() const {
    int oldest = kNoTicket;
#pragma unroll 1
    for (int first = 0, blocks = gridDim.x; first < blocks; first += 32) {
      const Counter of_block(work_.upkeep.oldest_tickets[lesser(first + ptx::lane(), blocks - 1)]);
      oldest = lesser(oldest, of_block.load(cuda::memory_order_relaxed));
    }
    return cells_of(work_.order.units_ended(__reduce_min_sync(ptx::kAllLanes, oldest)));
  }

  ANYMASK_DEVICE static void fence() {
    __syncwarp();
    cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_device);
    __syncwarp();
  }

  ANYMASK_DEVICE void clear(int index) const {
    if (gpu::DqCell::at(setting_, work_, index).is_live) {
      float4* sums = gpu::dq_sums(work_, Config::kDim, index) + ptx::lane();
#pragma unroll 4
      for (int four = 0; four < kFours; four += 32) sums[four] = {};
      fence();
    }
    if (ptx::elect()) atomicAdd(work_.upkeep.cleared + index / work_.rows, 1);
    __syncwarp();
  }

  /// It breaks off when the block ends.
  ANYMASK_DEVICE void round(int index) const {
    const gpu::DqCell cell = gpu::DqCell::at(setting_, work_, index);
    if (cell.is_live) {
      fence();
      if (ptx::elect()) ptx::prefetch_bytes(gpu::dq_sums(work_, Config::kDim, index), kFours * sizeof(float4));
    }
    gpu::DqRounder<typename Config::Element, gpu::DqOrder::kByFours> rounder(setting_, work_, cell, 0);
    int quarters = 0;
#pragma unroll 1
    for (; quarters < 4 && !shared_.ended.has_passed(0); ++quarters) rounder.template round_quarter<1>();
    work_.upkeep.rounded_quarters[index] = quarters;  // every lane writes the same
  }

  const Setting& setting_;
  const gpu::BackwardWork& work_;
  typename Config::Shared& shared_;
};

}  // namespace anymask::hopper
