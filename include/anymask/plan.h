#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "anymask/context.h"
#include "anymask/mask.h"
#include "anymask/tensor.h"

namespace anymask {

namespace planning {
struct Layout;
}

/// A snapshot of a mask for one pair of lengths: which tiles to visit, in what order, and the bits of the partial
/// ones. It is immutable, cheap to copy, and serves every layer, head dim and back end on its device.
class Plan {
 public:
  Plan(std::shared_ptr<const planning::Layout> layout, std::shared_ptr<void> storage, Device device)
      : layout_(std::move(layout)), storage_(std::move(storage)), device_(device) {}

  Device device() const { return device_; }
  /// The size of the storage, which is 0 for causal and window masks.
  size_t bytes() const;
  /// The size of the mask's own batch axis, which is 1 if it is the same for all entries.
  int batch() const;

  const planning::Layout& layout() const { return *layout_; }
  void* storage() const { return storage_.get(); }

 private:
  std::shared_ptr<const planning::Layout> layout_;
  std::shared_ptr<void> storage_;
  Device device_;
};

/// Plans `mask` for the shapes and device of `q` and `k`, whose data is not read. It never waits for the GPU.
/// `kv_lengths` is as in AttentionOptions.
Plan plan(const Mask& mask, const Tensor& q, const Tensor& k, const OptionalTensor& kv_lengths = {},
          const Context& context = {});

/// Writes the mask into `visible`, a boolean [B, H, Lq, Lk].
void to_dense(const Mask& mask, const Tensor& visible, const Context& context = {});

}  // namespace anymask
