// The tensor memory accelerator: one thread asks, and a whole box moves between global and shared memory. A load
// gives zeros for what lies outside the tensor, and a store leaves that out.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "gpu/ptx/barrier.cuh"
#include "gpu/ptx/tensor_map.h"

namespace anymask::ptx {

/// A box's first element, in the tensor's own order of axes.
template <int kRank>
struct Corner {
  int32_t innermost_first[kRank];

  template <class... Indices>
  ANYMASK_DEVICE Corner(Indices... indices) {
    static_assert(sizeof...(Indices) == kRank);
    int axis = kRank;
    ((innermost_first[--axis] = indices), ...);
  }
};

template <int kRank>
ANYMASK_DEVICE void prefetch(const TensorMap<kRank>& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map.native) : "memory");
}

/// The box's bytes count towards those that `barrier` expects, zeros included.
template <int kRank>
ANYMASK_DEVICE void tma_load(void* shared, const TensorMap<kRank>& map, Corner<kRank> corner, Mbarrier& barrier) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, shared, &map.native,
                                  corner.innermost_first, barrier.native());
}

enum class Reuse { kLikely, kNone };

/// It is made where it is used, and not kept in two registers.
ANYMASK_DEVICE uint64_t evict_first_policy() {
  uint64_t policy;
  asm volatile("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// These two ask L2 to drop the box first, which keeps its room for what is used again.
ANYMASK_DEVICE void tma_load_evict_first(void* shared, const TensorMap<5>& map, Corner<5> corner, Mbarrier& barrier) {
  const int32_t* at = corner.innermost_first;
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(shared_address(shared)),
      "l"(&map.native), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(shared_address(&barrier)),
      "l"(evict_first_policy())
      : "memory");
}

ANYMASK_DEVICE void tma_store_evict_first(const TensorMap<5>& map, Corner<5> corner, const void* shared) {
  const int32_t* at = corner.innermost_first;
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint [%1, {%2, %3, %4, %5, %6}], [%0], %7;" ::
          "r"(shared_address(shared)),
      "l"(&map.native), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "l"(evict_first_policy())
      : "memory");
}

/// Contiguous bytes, in multiples of 16, need no map.
ANYMASK_DEVICE void bulk_load(void* shared, const void* global, uint32_t bytes, Mbarrier& barrier) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_cluster, cuda::ptx::space_global, shared, global, bytes, barrier.native());
}

/// Starts bytes on their way to L2.
ANYMASK_DEVICE void bulk_prefetch(const void* global, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

/// Adds contiguous floats to those in global memory, atomically. It counts as a store.
ANYMASK_DEVICE void bulk_reduce_add(float* global, const float* shared, uint32_t bytes) {
  cuda::ptx::cp_reduce_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, cuda::ptx::op_add, global, shared,
                                  bytes);
}

/// Orders this thread's own accesses to global memory, such as those to a lock, against the copies that it asks for.
ANYMASK_DEVICE void fence_proxy_async_global() { cuda::ptx::fence_proxy_async(cuda::ptx::space_global); }

/// Makes a group of this thread's stores so far.
ANYMASK_DEVICE void bulk_commit() { cuda::ptx::cp_async_bulk_commit_group(); }

/// Waits until this thread's committed stores have read their shared memory, which may then be reused.
ANYMASK_DEVICE void bulk_wait_read() { cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{}); }

/// Waits until this thread's committed stores are done, as if it had made them itself.
ANYMASK_DEVICE void bulk_wait() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
  fence_proxy_async_global();
}

}  // namespace anymask::ptx
