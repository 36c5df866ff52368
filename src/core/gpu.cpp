#include "core/gpu.h"

#include <stdexcept>

#include "core/check.h"

#if ANYMASK_WITH_CUDA
#include <cuda.h>
#include <cuda_runtime_api.h>
#endif

namespace anymask::gpu {

const Properties& properties(Device device) {
  const Inventory& found = inventory();
  require(!found.devices.empty(), "the tensors are on device ", device, ", but ", found.why_none);
  require(static_cast<size_t>(device.index) < found.devices.size(), "there is no device ", device);
  return found.devices[device.index];
}

#if ANYMASK_WITH_CUDA

namespace {

std::string explain(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return text("the NVIDIA driver supports CUDA ", driver / 1000, " and this build needs CUDA ", CUDART_VERSION / 1000,
              "; update the driver, or rebuild anymask with the older toolkit");
}

Inventory take_inventory() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) return {{}, explain(status)};
  Inventory found{{}, "no GPU is visible"};
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp device{};
    check(cudaGetDeviceProperties(&device, index), "reading a GPU's properties");
    found.devices.push_back({device.name, 10 * device.major + device.minor, device.multiProcessorCount,
                             static_cast<int>(device.sharedMemPerBlockOptin), device.l2CacheSize});
  }
  return found;
}

template <class Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(driver_function(name));
}

/// The first ContextGuard finds it, since a destructor must not throw.
CUresult (*set_current)(void*) = nullptr;

}  // namespace

const Inventory& inventory() {
  static const Inventory found = take_inventory();
  return found;
}

void check(int status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(
      text("anymask: ", action, " failed: ", cudaGetErrorString(static_cast<cudaError_t>(status))));
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), text("finding ", name));
  require<std::runtime_error>(function != nullptr, "the NVIDIA driver has no ", name, "; update it");
  return function;
}

ContextGuard::ContextGuard(Device device) {
  [[maybe_unused]] static const auto found_once = set_current = find<CUresult(void*)>("cuCtxSetCurrent");
  static const auto get_current = find<CUresult(void**)>("cuCtxGetCurrent");
  static const auto get_id = find<CUresult(CUcontext, unsigned long long*)>("cuCtxGetId");
  void* found = nullptr;
  int index = -1;
  if (get_current(&found) == CUDA_SUCCESS && found != nullptr) check(cudaGetDevice(&index), "finding the current GPU");
  if (index != device.index) {
    check(cudaSetDevice(device.index), "choosing a GPU");
    replaced_ = found;
  }
  get_id(nullptr, &id_);
}

ContextGuard::~ContextGuard() {
  if (replaced_) set_current(*replaced_);
}

std::shared_ptr<void> allocate(size_t bytes, Device device, Stream stream) {
  void* data = nullptr;
  check(cudaMallocAsync(&data, bytes, stream), "allocating GPU memory");
  return {
      data, [=](void* owned) {
        try {
          const ContextGuard guard(device);
          cudaFreeAsync(owned, stream);
        } catch (const std::runtime_error&) {  // NOLINT: the process is ending, and the memory has gone with the driver
        }
      }};
}

int* allocate_mapped_word() {
  // The capture of a CUDA graph would otherwise refuse the allocation.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  void* word = nullptr;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t status = cudaHostAlloc(&word, sizeof(int), cudaHostAllocMapped | cudaHostAllocPortable);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(status, "allocating pinned memory");
  return new (word) int(0);
}

void zero(void* data, size_t bytes, Stream stream) { check(cudaMemsetAsync(data, 0, bytes, stream), "zeroing memory"); }

void upload(void* to, const void* from, size_t bytes, Stream stream) {
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(stream, &capture), "querying the stream");
  require(capture == cudaStreamCaptureStatusNone,
          "a mask made by from_function cannot be planned in a CUDA graph; plan it before the capture");
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream), "copying to the GPU");
}

void download(void* to, const void* from, size_t bytes, Stream stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "copying from the GPU");
  check(cudaStreamSynchronize(stream), "waiting for the GPU");
}

void copy(void* to, const void* from, size_t bytes, Stream stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream), "copying on the GPU");
}

#else

const Inventory& inventory() {
  static const Inventory none{{}, "this build has no CUDA support; rebuild anymask with nvcc on the PATH"};
  return none;
}

// An Executor asks for a GPU's properties first, which throws, so these are never reached.
void check(int, std::string_view) {}
ContextGuard::ContextGuard(Device) {}
ContextGuard::~ContextGuard() = default;
std::shared_ptr<void> allocate(size_t, Device, Stream) { return nullptr; }
int* allocate_mapped_word() { return nullptr; }
void zero(void*, size_t, Stream) {}
void upload(void*, const void*, size_t, Stream) {}
void download(void*, const void*, size_t, Stream) {}
void copy(void*, const void*, size_t, Stream) {}

#endif

}  // namespace anymask::gpu
