// The persistent tile scheduler's counter. Zeroing it from the host would cost as much as a launch, so the first CTA to
// come does that, and then seals it with a number that is drawn for each call. The last claim breaks the seal, since a
// CUDA graph replays the same number.
#pragma once

#include <cstdint>
#include <cuda/atomic>
#include <random>

#include "core/executor.h"
#include "gpu/ptx/basics.cuh"

namespace anymask::sm90 {

class TileCounter {
 public:
  /// Each CTA starts with the work tile of its own number.
  TileCounter(Executor& executor, int work_count, int ctas)
      : state_(work_count > ctas ? executor.scratch<State>(1) : nullptr), seal_(draw_seal()), work_count_(work_count) {}

  /// One thread of each CTA calls this before it claims.
  ANYMASK_DEVICE void open() const {
    if (state_ == nullptr) return;
    const Seal seal(state_->seal);
    const uint64_t busy = seal_ + 1;
    for (uint64_t seen; (seen = seal.load(cuda::memory_order_acquire)) != seal_;) {
      if (seen == busy || !seal.compare_exchange_strong(seen, busy, cuda::memory_order_relaxed)) continue;
      state_->next = gridDim.x;
      seal.store(seal_, cuda::memory_order_release);
    }
  }

  /// That thread calls this until it is given an index past the last.
  ANYMASK_DEVICE int claim() const { return state_ == nullptr ? work_count_ : atomicAdd(&state_->next, 1); }

  /// It then passes that index here.
  ANYMASK_DEVICE void close(int work_index) const {
    if (state_ != nullptr && work_index == work_count_ + gridDim.x - 1)
      Seal(state_->seal).store(0, cuda::memory_order_relaxed);
  }

 private:
  using Seal = cuda::atomic_ref<uint64_t, cuda::thread_scope_device>;

  struct State {
    uint64_t seal;
    int next;
  };

  static uint64_t draw_seal() {
    thread_local std::mt19937_64 numbers(std::random_device{}());
    return numbers();
  }

  State* state_;
  uint64_t seal_;
  int work_count_;
};

}  // namespace anymask::sm90
