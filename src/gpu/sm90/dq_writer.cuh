// The dQ writer warps of the backward kernel, which add each iteration's dQ to the float32 accumulator.
#pragma once

#include "gpu/sm90/backward_state.cuh"
#include "gpu/sm90/dq_postprocess.cuh"

namespace anymask::sm90 {

template <class Config>
class DqWriter {
 public:
  ANYMASK_DEVICE DqWriter(const BackwardParams& params, typename Config::Shared& shared)
      : dq_(params.dq), attn_(params.attn), schedule_(params.schedule), shared_(shared) {}

  /// One warp adds in whatever order the CTAs come. It reads an iteration's descriptor while the add before is under
  /// way.
  ANYMASK_DEVICE void run() {
    int reported_work = 0, cleared_head = -1;
    for (uint32_t n = 0, reported_at = 0;; ++n) {
      const BackwardIteration iteration = take_iteration(n);
      if (iteration.dq_tile == BackwardIteration::kEnd) return end(iteration.work_index);
      if constexpr (Config::kStagesDq) wait_for_stores(), shared_.dq_handoff.publish(n);
      if (iteration.work_index != reported_work && n - reported_at >= kIterationsPerReport) {
        report_progress(reported_work = iteration.work_index);
        reported_at = n;
      }
      const int batch_head = attn_.batch_head(iteration.head.batch, iteration.head.head);
      if (batch_head != cleared_head) wait_until_cleared(cleared_head = batch_head);
      Config::kStagesDq ? add(n, iteration.dq_tile) : let_consumers_add(n);
    }
  }

  /// Two warps, each for every second iteration from `n` on, wait at a tile's semaphore for this CTA's position.
  ANYMASK_DEVICE void run_deterministic(uint32_t n) {
    if (Config::kStagesDq && n == 0) shared_.dq_handoff.publish(0);
    for (;; n += 2) {
      // The descriptor stays in shared memory meanwhile, since the search takes all of this warp's registers.
      const BackwardIteration& queued = wait_for_iteration(n);
      if (queued.dq_tile == BackwardIteration::kEnd) return;
      const int position = gpu::dq_position<Config::kKvMaskTiles>(attn_.plan, queued.head, queued.row, queued.column);
      const BackwardIteration iteration = take_iteration(n);
      const gpu::OrderedSemaphore semaphore(schedule_.dq_semaphores[iteration.dq_tile]);
      semaphore.wait_for(position);
      if constexpr (Config::kStagesDq) {
        ptx::fence_proxy_async_global();
        add(n, iteration.dq_tile);
        wait_for_stores();
        shared_.dq_handoff.publish(n + 1);
        ptx::bulk_wait();
      } else {
        let_consumers_add(n);
      }
      semaphore.pass_on(iteration.column / Config::kKvMaskTiles);
    }
  }

  /// One warp stores each dQ, which is whole.
  ANYMASK_DEVICE void run_direct() {
    if constexpr (Config::kStagesDq) {
      for (uint32_t n = 0;; ++n) {
        const BackwardIteration iteration = take_iteration(n);
        wait_for_stores();
        if (iteration.dq_tile == BackwardIteration::kEnd) return;
        let_consumers_add(n);
        start_stores([&] {
          dq_.store_rows<Config::kTileColumns>(shared_.whole_dq(), 0, 0, iteration.head.batch, iteration.head.head,
                                               iteration.row * kMaskTile, 0);
        });
      }
    }
  }

 private:
  /// Reporting progress is slow, since it waits for the adds to land.
  static constexpr uint32_t kIterationsPerReport = 8;

  ANYMASK_DEVICE const BackwardIteration& wait_for_iteration(uint32_t n) const {
    shared_.queued_iterations.wait(n);
    return shared_.iteration_queue[shared_.queued_iterations.stage(n)];
  }

  ANYMASK_DEVICE BackwardIteration take_iteration(uint32_t n) const {
    const BackwardIteration iteration = wait_for_iteration(n);
    shared_.queued_iterations.release(n);
    return iteration;
  }

  ANYMASK_DEVICE void wait_for_consumers(uint32_t n) const { shared_.dq_handoff.acquire(n + 2); }

  ANYMASK_DEVICE void let_consumers_add(uint32_t n) const {
    shared_.dq_handoff.publish(n);
    wait_for_consumers(n);
  }

  ANYMASK_DEVICE void add(uint32_t n, int dq_tile) const {
    float* sums = &gpu::dq_accumulator(schedule_, Config::kSumColumns, dq_tile)->x;
    wait_for_consumers(n);
    start_stores([&] { ptx::bulk_reduce_add(sums, &shared_.dq->x, sizeof(shared_.dq)); });
  }

  ANYMASK_DEVICE void report_progress(int oldest_work) const {
    ptx::bulk_wait();
    if (ptx::elect_one())
      ptx::Counter(schedule_.fused.oldest_work[blockIdx.x]).store(oldest_work, cuda::memory_order_release);
  }

  ANYMASK_DEVICE void end(int work_count) const {
    report_progress(kNoWork);
    if (ptx::elect_one()) ptx::Counter(*schedule_.fused.ended_work).fetch_add(work_count, cuda::memory_order_release);
  }

  ANYMASK_DEVICE void wait_until_cleared(int batch_head) const {
    ptx::wait_until(schedule_.fused.cleared[batch_head], schedule_.rows);
    ptx::fence_proxy_async_global();
  }

  const TmaTensor& dq_;
  const AttentionParams& attn_;
  const gpu::BackwardSchedule& schedule_;
  typename Config::Shared& shared_;
};

}  // namespace anymask::sm90
