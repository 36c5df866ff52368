// The CUDA runtime, behind functions that exist in builds without it too.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "anymask/context.h"

namespace anymask::gpu {

struct Properties {
  std::string name;
  int capability;  // 90 for 9.0
  int sm_count;
  int shared_bytes;  // the most that a CTA may ask for
  int l2_bytes;
};

struct Inventory {
  std::vector<Properties> devices;
  std::string why_none;
};

const Inventory& inventory();
/// Throws if there is no such device.
const Properties& properties(Device device);

/// Throws std::runtime_error for a cudaError_t other than success.
void check(int status, std::string_view action);

/// A function of the driver. They are found at run time, so that the library loads where there is no driver.
void* driver_function(const char* name);

/// While it lives, the thread has a driver context on the device: the one that it had, or else the device's primary
/// one. Afterwards it has whichever it had before.
class ContextGuard {
 public:
  explicit ContextGuard(Device device);
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;
  ~ContextGuard();  // NOLINT: it is trivial only without CUDA

  /// No other context of this process ever has the same.
  uint64_t id() const { return id_; }

 private:
  std::optional<void*> replaced_;
  unsigned long long id_ = 0;
};

std::shared_ptr<void> allocate(size_t bytes, Device device, Stream stream);
/// A word of the host's memory that every GPU can write. It starts as 0, and is never freed.
int* allocate_mapped_word();
void zero(void* data, size_t bytes, Stream stream);
/// The host's memory may be reused as soon as this returns.
void upload(void* to, const void* from, size_t bytes, Stream stream);
/// It waits for the stream.
void download(void* to, const void* from, size_t bytes, Stream stream);
void copy(void* to, const void* from, size_t bytes, Stream stream);

}  // namespace anymask::gpu
