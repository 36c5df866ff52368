// What the tests that run kernels share.
#pragma once

#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <vector>

#include "anymask/tensor.h"
#include "core/gpu.h"

namespace anymask {

class OnAnyGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (gpu::inventory().devices.empty()) GTEST_SKIP() << gpu::inventory().why_none;
  }
};

class OnHopper : public OnAnyGpu {
 protected:
  void SetUp() override {
    OnAnyGpu::SetUp();
    if (!IsSkipped() && gpu::inventory().devices[0].capability != 90) GTEST_SKIP() << "it needs a Hopper GPU";
  }
};

template <class T>
class OnGpu {
 public:
  explicit OnGpu(const std::vector<T>& values) : count_(values.size()) {
    gpu::check(cudaMalloc(&data_, count_ * sizeof(T)), "allocating");
    gpu::check(cudaMemcpy(data_, values.data(), count_ * sizeof(T), cudaMemcpyDefault), "uploading");
  }
  OnGpu(const OnGpu&) = delete;
  ~OnGpu() { cudaFree(data_); }

  T* data() const { return data_; }

  std::vector<T> download() const {
    std::vector<T> values(count_);
    gpu::check(cudaGetLastError(), "launching");
    gpu::check(cudaMemcpy(values.data(), data_, count_ * sizeof(T), cudaMemcpyDefault), "downloading");
    return values;
  }

 private:
  size_t count_;
  T* data_ = nullptr;
};

}  // namespace anymask
