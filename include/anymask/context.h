#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "anymask/tensor.h"

struct CUstream_st;

namespace anymask {

/// The same type as cudaStream_t.
using Stream = CUstream_st*;

/// Returns memory on a device, aligned to 64 bytes. GPU memory is let go as soon as the work that uses it has been
/// queued, so the allocator must be ordered by the stream, as cudaMallocAsync and PyTorch's are.
using Allocator = std::function<std::shared_ptr<void>(size_t bytes, Device device)>;

/// How a call runs. The device is that of its tensors.
struct Context {
  Stream stream = nullptr;
  /// CPU threads; 0 takes OpenMP's default.
  int threads = 0;
  /// For plans and scratch memory. By default `operator new`, or cudaMallocAsync on `stream`.
  Allocator allocator = {};
};

}  // namespace anymask
