#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "anymask/context.h"
#include "anymask/tensor.h"
#include "core/gpu.h"

namespace anymask {

/// One call's device, stream, threads and scratch memory. The device is current while it lives.
class Executor {
 public:
  Executor(Device device, const Context& context);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  Device device() const { return device_; }
  Stream stream() const { return context_.stream; }
  int threads() const { return threads_; }
  uint64_t context_id() const { return guard_ ? guard_->id() : 0; }

  /// Memory that may outlive the call.
  std::shared_ptr<void> allocate(size_t bytes) const;

  /// Uninitialised memory that lasts until the call's work is done.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_.emplace_back(allocate(count * sizeof(T))).get());
  }

  template <class T>
  T* zeroed_scratch(int64_t count) {
    T* data = scratch<T>(count);
    zero(data, count * sizeof(T));
    return data;
  }

  /// A contiguous tensor in scratch memory.
  Tensor scratch_tensor(DType dtype, std::initializer_list<int64_t> shape);

  void zero(void* data, size_t bytes) const;
  /// Copies from the host to this device, back (which waits for it), and within it.
  void upload(void* to, const void* from, size_t bytes) const;
  void download(void* to, const void* from, size_t bytes) const;
  void copy_bytes(void* to, const void* from, size_t bytes) const;

  /// Calls `task(index, thread)` for each index below `count` on the CPU's threads, which claim indices in order.
  /// The first exception is thrown again here.
  void run_tasks(int64_t count, const std::function<void(int64_t, int)>& task) const;

 private:
  Device device_;
  const Context& context_;
  int threads_;
  std::optional<gpu::ContextGuard> guard_;
  std::vector<std::shared_ptr<void>> scratch_;
};

}  // namespace anymask
