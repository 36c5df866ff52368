// The producer warps of the backward kernel that see each step's dQ into the sums.
#pragma once

#include "gpu/sm90/backward_state.cuh"
#include "gpu/sm90/dq_postprocess.cuh"

namespace anymask::hopper {

template <class Config>
class DqDelivery {
 public:
  ANYMASK_DEVICE DqDelivery(const BackwardParams& params, typename Config::Shared& shared)
      : setting_(params.setting), work_(params.work), shared_(shared) {}

  /// One warp adds in whatever order the blocks come. It looks at a step while the add before is under way.
  ANYMASK_DEVICE void run() {
    int told_ticket = 0, cleared_unit = -1;
    for (uint32_t n = 0, told_at = 0;; ++n) {
      const BackwardStep step = take_step(n);
      if (step.cell == BackwardStep::kEnd) return end(step.ticket);
      if constexpr (Config::kStagesDq) wait_for_stores(), shared_.dq_turns.publish(n);
      if (step.ticket != told_ticket && n - told_at >= kStepsBetweenTellings) {
        tell_keepers(told_ticket = step.ticket);
        told_at = n;
      }
      const int unit = setting_.unit(step.head.batch, step.head.head);
      if (unit != cleared_unit) wait_until_cleared(cleared_unit = unit);
      Config::kStagesDq ? add(n, step.cell) : let_math_add(n);
    }
  }

  /// Two warps, each for every second step from `n` on, wait for this block's turn at the sums.
  ANYMASK_DEVICE void run_in_turns(uint32_t n) {
    if (Config::kStagesDq && n == 0) shared_.dq_turns.publish(0);
    for (;; n += 2) {
      const BackwardStep step = take_step(n);
      if (step.cell == BackwardStep::kEnd) return;
      const gpu::Turnstile turnstile(work_.dq_turns[step.cell]);
      const int turn = gpu::dq_turn<Config::kKeyCells>(setting_.plan, step.head, step.row, step.column);
      turnstile.wait_for(turn);
      if constexpr (Config::kStagesDq) {
        ptx::order_global_copies();
        add(n, step.cell);
        wait_for_stores();
        shared_.dq_turns.publish(n + 1);
        ptx::wait_for_store_targets();
      } else {
        let_math_add(n);
      }
      turnstile.pass_on(turn);
    }
  }

 private:
  /// Telling is slow, since it waits for the adds to land.
  static constexpr uint32_t kStepsBetweenTellings = 8;

  ANYMASK_DEVICE BackwardStep take_step(uint32_t n) const {
    shared_.queued_steps.wait(n);
    const BackwardStep step = shared_.step_queue[shared_.queued_steps.stage(n)];
    shared_.queued_steps.release(n);
    return step;
  }

  ANYMASK_DEVICE void wait_for_math(uint32_t n) const { shared_.dq_turns.acquire(n + 2); }

  ANYMASK_DEVICE void let_math_add(uint32_t n) const {
    shared_.dq_turns.publish(n);
    wait_for_math(n);
  }

  ANYMASK_DEVICE void add(uint32_t n, int cell) const {
    float* sums = &gpu::dq_sums(work_, Config::kDim, cell)->x;
    wait_for_math(n);
    start_stores([&] { ptx::add_floats(sums, &shared_.dq->x, sizeof(shared_.dq)); });
  }

  ANYMASK_DEVICE void tell_keepers(int oldest_ticket) const {
    ptx::wait_for_store_targets();
    if (ptx::elect())
      ptx::Counter(work_.upkeep.oldest_tickets[blockIdx.x]).store(oldest_ticket, cuda::memory_order_release);
  }

  ANYMASK_DEVICE void end(int tickets) const {
    tell_keepers(kNoTicket);
    if (ptx::elect()) ptx::Counter(*work_.upkeep.ended_tickets).fetch_add(tickets, cuda::memory_order_release);
  }

  ANYMASK_DEVICE void wait_until_cleared(int unit) const {
    ptx::wait_until(work_.upkeep.cleared[unit], work_.rows);
    ptx::order_global_copies();
  }

  const Setting& setting_;
  const gpu::BackwardWork& work_;
  typename Config::Shared& shared_;
};

}  // namespace anymask::hopper
