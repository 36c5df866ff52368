// The sums of dQ must be cleared before the first add and rounded after the last. That is bound by memory, and the
// backward kernel is not, so a spare warp of each block does it meanwhile:
//
//   heads   | rounded | to be rounded | being added to | cleared | untouched |
//                                     ^ oldest ticket    ^ next ticket
//
// What is left when a block ends falls to its math warps. No block ever waits for one that has not started.
#pragma once

#include "gpu/common/dq_accumulator.cuh"
#include "gpu/ptx/counter.cuh"
#include "gpu/sm90/backward_state.cuh"

namespace anymask::hopper {

/// Later than any ticket.
inline constexpr int kNoTicket = INT32_MAX / 2;

template <class Config>
class DqKeeper {
 public:
  ANYMASK_DEVICE DqKeeper(const BackwardParams& params, typename Config::Shared& shared)
      : setting_(params.setting), work_(params.work), upkeep_(work_.upkeep), shared_(shared) {}

  /// The spare warp.
  ANYMASK_DEVICE void run() {
    int to_clear = ptx::claim(upkeep_.next_to_clear);
    Unrounded to_round = claim_to_round();
    for (;;) {
      const bool ended = shared_.ended.has_passed(0);
      const int next_ticket = ptx::uniform(ptx::Counter(*work_.next_ticket).load(cuda::memory_order_relaxed));
      if (to_clear < cells_of(work_.order.units_begun(next_ticket + lead()))) {
        clear(to_clear);
        to_clear = ptx::claim(upkeep_.next_to_clear);
      } else if (ended) {
        break;
      } else if (is_finished(to_round.cell) && is_cleared(to_round.cell)) {
        if (round<1>(to_round, [&] { return shared_.ended.has_passed(0); })) to_round = claim_to_round();
      } else {
        __nanosleep(kNapNanoseconds);
      }
    }
    shared_.left_over = to_round;  // every lane writes the same
    shared_.keeper_stopped.arrive_once();
  }

  /// Each math warp, when it has no other work.
  ANYMASK_DEVICE void round_the_rest(int warp) {
    if (warp >= kLastRounders) return;
    if (warp == 0) shared_.keeper_stopped.wait(0);
    const int cells = setting_.shape.batch * setting_.shape.kv_heads * work_.cells_per_kv_head;
    for (Unrounded own = warp == 0 ? shared_.left_over : claim_to_round(); own.cell < cells; own = claim_to_round()) {
      while (!ptx::has_reached(*upkeep_.ended_tickets, work_.tickets) && !is_finished(own.cell))
        __nanosleep(kNapNanoseconds / 2);
      while (!is_cleared(own.cell)) continue;
      round<Config::kDim / 32>(own, [] { return false; });
    }
  }

 private:
  static constexpr int kNapNanoseconds = 1000;
  /// So many cells at once keep a multiprocessor busy. With more, the first blocks to end would take them all.
  static constexpr int kLastRounders = 512 / Config::kDim;
  static constexpr int kFours = kCell * Config::kDim / 4;

  /// How many tickets early a head is cleared. Where the math warps add dQ themselves, all other stores are slow.
  ANYMASK_DEVICE static int lead() { return Config::kStagesDq ? 0 : gridDim.x / 4; }

  ANYMASK_DEVICE int cells_of(int kv_units) const { return kv_units * work_.cells_per_kv_head; }

  ANYMASK_DEVICE Unrounded claim_to_round() const { return {ptx::claim(upkeep_.next_to_round)}; }

  /// Whether the tickets show that no block will add to a cell any more. They never show it of the last set of heads.
  ANYMASK_DEVICE bool is_finished(int cell) {
    if (cell < finished_) return true;
    int oldest = kNoTicket;
#pragma unroll 1
    for (int first = 0, blocks = gridDim.x; first < blocks; first += 32) {
      const ptx::Counter of_block(upkeep_.oldest_tickets[lesser(first + ptx::lane(), blocks - 1)]);
      oldest = lesser(oldest, of_block.load(cuda::memory_order_relaxed));
    }
    finished_ = cells_of(work_.order.units_ended(__reduce_min_sync(ptx::kAllLanes, oldest)));
    return cell < finished_;
  }

  /// A finished cell may not be, if its head sees nothing: no add has then waited for it.
  ANYMASK_DEVICE bool is_cleared(int cell) const {
    return ptx::has_reached(upkeep_.cleared[cell / work_.rows], work_.rows);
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
    if (ptx::elect()) atomicAdd(upkeep_.cleared + index / work_.rows, 1);
    __syncwarp();
  }

  /// Says whether it got to the end of the cell before it `must_stop`.
  template <int kAtOnce, class MustStop>
  ANYMASK_DEVICE bool round(Unrounded& rest, MustStop must_stop) const {
    const gpu::DqCell cell = gpu::DqCell::at(setting_, work_, rest.cell);
    if (cell.is_live) {
      fence();
      if (rest.quarter == 0 && ptx::elect())
        ptx::prefetch_bytes(gpu::dq_sums(work_, Config::kDim, rest.cell), kFours * sizeof(float4));
    }
    gpu::DqRounder<typename Config::Element, gpu::DqOrder::kByFours> rounder(setting_, work_, cell, rest.quarter);
#pragma unroll 1
    for (; rest.quarter < 4 && !must_stop(); ++rest.quarter) rounder.template round_quarter<kAtOnce>();
    return rest.quarter == 4;
  }

  const Setting& setting_;
  const gpu::BackwardWork& work_;
  const gpu::DqUpkeep& upkeep_;
  typename Config::Shared& shared_;
  int finished_ = 0;
};

}  // namespace anymask::hopper
