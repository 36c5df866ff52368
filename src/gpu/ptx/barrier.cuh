// Hopper's ways for warps to wait for one another, and for the copy engine.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "gpu/ptx/basics.cuh"

namespace anymask::ptx {

/// An mbarrier in shared memory. A phase ends when all expected arrivals have come and all expected bytes have
/// landed; the next then begins. Waiters name a phase by its parity.
class Mbarrier {
 public:
  ANYMASK_DEVICE void init(uint32_t arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }

  ANYMASK_DEVICE void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  /// One lane arrives, once the warp's others have got here. Written as a branch, at the end of a loop it would make
  /// the compiler take the loop for divergent.
  ANYMASK_DEVICE void arrive_once() {
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(
                     shared_address(&state_))
                 : "memory");
  }

  /// Arrives, and keeps the phase open until copies have delivered this many bytes.
  ANYMASK_DEVICE void arrive_expect_tx(uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta, cuda::ptx::space_shared, &state_,
                                         bytes);
  }

  /// The same, but it is not an arrival.
  ANYMASK_DEVICE void expect_tx(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&state_)), "r"(bytes)
                 : "memory");
  }

  /// Keeps the phase open until this thread's cp.async copies so far have landed, when wgmma may read them too. It is
  /// not an arrival.
  ANYMASK_DEVICE void track_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&state_)) : "memory");
  }

  /// A new barrier acts as if a phase of parity 1 had just ended.
  ANYMASK_DEVICE void wait(uint32_t parity) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) continue;
  }

  ANYMASK_DEVICE bool test(uint32_t parity) { return cuda::ptx::mbarrier_test_wait_parity(&state_, parity); }

  /// The whole warp asks.
  ANYMASK_DEVICE bool has_passed(uint32_t parity) { return __all_sync(kAllLanes, test(parity)); }

  ANYMASK_DEVICE uint64_t* native() { return &state_; }

 private:
  uint64_t state_;
};

/// wgmma and TMA see shared memory through another path than loads and stores do. A thread calls this between its
/// own writes and the barrier that lets them read; or, for cp.async, after it has waited for the copies.
ANYMASK_DEVICE void fence_proxy_async() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

/// __syncthreads for some of a CTA's warps, of which some may arrive without waiting. Barrier 0 is that of
/// __syncthreads itself.
template <int kBarrier, int kThreads>
struct NamedBarrier {
  ANYMASK_DEVICE static void sync() { asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory"); }
  ANYMASK_DEVICE static void arrive() { asm volatile("bar.arrive %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory"); }
};

/// Two warps alternate at a stretch of code, by a pair of named barriers: `own` to wait at, and `other` to signal.
class PingPongBarrier {
 public:
  ANYMASK_DEVICE PingPongBarrier(int own, int other) : own_(own), other_(other) {}

  ANYMASK_DEVICE void wait() const { asm volatile("bar.sync %0, 64;" ::"r"(own_) : "memory"); }
  /// `zero` is always 0, but the caller derives it from P. This false dependency stops ptxas from hoisting the
  /// `bar.arrive` above the exponentials.
  ANYMASK_DEVICE void signal(int zero = 0) const { asm volatile("bar.arrive %0, 64;" ::"r"(other_ | zero) : "memory"); }

 private:
  int own_, other_;
};

/// True in one lane of a converged warp, and always the same one.
ANYMASK_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// A warpgroup gives up registers, so that another may take them.
template <int kRegisters>
ANYMASK_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
ANYMASK_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace anymask::ptx
