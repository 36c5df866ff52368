#include "core/executor.h"

#include <atomic>
#include <cstring>
#include <exception>
#include <new>

#include "core/check.h"
#include "core/gpu.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace anymask {
namespace {

constexpr std::align_val_t kAlignment{64};

int thread_count([[maybe_unused]] int wanted) {
#ifdef _OPENMP
  return wanted > 0 ? wanted : omp_get_max_threads();
#else
  return 1;
#endif
}

void transfer(const Executor& executor, decltype(gpu::copy) on_gpu, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  executor.device().is_cpu() ? void(std::memcpy(to, from, bytes)) : on_gpu(to, from, bytes, executor.stream());
}

}  // namespace

Executor::Executor(Device device, const Context& context)
    : device_(device), context_(context), threads_(thread_count(context.threads)) {
  require(context.threads >= 0, "context.threads is ", context.threads, ", but must not be negative");
  if (device.is_cpu()) return;
  gpu::properties(device);
  guard_.emplace(device);
}

std::shared_ptr<void> Executor::allocate(size_t bytes) const {
  if (bytes == 0) return nullptr;
  if (context_.allocator) {
    std::shared_ptr<void> memory = context_.allocator(bytes, device_);
    if (!memory) throw std::bad_alloc();
    return memory;
  }
  if (!device_.is_cpu()) return gpu::allocate(bytes, device_, stream());
  return {::operator new(bytes, kAlignment), [](void* data) { ::operator delete(data, kAlignment); }};
}

Tensor Executor::scratch_tensor(DType dtype, std::initializer_list<int64_t> shape) {
  Tensor tensor(nullptr, dtype, device_, shape);
  tensor.data = scratch<std::byte>(tensor.elements() * size_of(dtype));
  return tensor;
}

void Executor::zero(void* data, size_t bytes) const {
  if (bytes == 0) return;
  device_.is_cpu() ? void(std::memset(data, 0, bytes)) : gpu::zero(data, bytes, stream());
}

void Executor::upload(void* to, const void* from, size_t bytes) const { transfer(*this, gpu::upload, to, from, bytes); }
void Executor::download(void* to, const void* from, size_t bytes) const {
  transfer(*this, gpu::download, to, from, bytes);
}
void Executor::copy_bytes(void* to, const void* from, size_t bytes) const {
  transfer(*this, gpu::copy, to, from, bytes);
}

void Executor::run_tasks(int64_t count, const std::function<void(int64_t, int)>& task) const {
  std::atomic<int64_t> next_index = 0;
  std::atomic<int> next_thread = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads_) if (count > 1)
  {
    const int thread = next_thread++;
    try {
      for (int64_t index = next_index++; index < count; index = next_index++) task(index, thread);
    } catch (...) {
      next_index = count;
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace anymask
