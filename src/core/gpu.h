// The CUDA runtime, behind functions that exist in builds without it too.
#pragma once

#include <cstddef>
#include <memory>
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

/// Makes a device current, and returns the one that was.
int make_current(int index);
/// Undoes `make_current` while unwinding.
void restore(int index) noexcept;

std::shared_ptr<void> allocate(size_t bytes, Stream stream);
void zero(void* data, size_t bytes, Stream stream);
/// The host's memory may be reused as soon as this returns.
void upload(void* to, const void* from, size_t bytes, Stream stream);
/// It waits for the stream.
void download(void* to, const void* from, size_t bytes, Stream stream);
void copy(void* to, const void* from, size_t bytes, Stream stream);

}  // namespace anymask::gpu
