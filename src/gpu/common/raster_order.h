#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/divisor.h"
#include "core/portability.h"

namespace anymask::gpu {

/// The rasterisation order: which work tile each index stands for. Each (batch, head) has `ranks` of them, the longest
/// first. Heads are taken in sets, and a set runs rank by rank. Small sets share the most through L2. The last set is
/// larger, so that its long work tiles start early enough for the short ones to even out the CTAs.
class RasterOrder {
 public:
  struct Place {
    int batch, head, rank;
  };

  RasterOrder() = default;

  /// The last set has at least `last_work_tiles`, if there are so many.
  RasterOrder(int batch, int heads, int64_t ranks, int set_size, int last_work_tiles)
      : batch_heads_(batch * heads),
        ranks_(static_cast<int>(ranks)),
        heads_(heads),
        set_size_(min(set_size, batch_heads_)) {
    require(batch_heads_ * ranks < INT32_MAX / 2, "the problem has ", batch_heads_ * ranks,
            " tiles, which is too many for one call");
    last_set_begin_ = max(batch_heads_ - ceil_div(last_work_tiles, ranks_), 0) / set_size_ * set_size_;
    last_set_size_ = max(batch_heads_ - last_set_begin_, 1);
    set_work_ = set_size_ * ranks_;
  }

  ANYMASK_HD int work_count() const { return batch_heads_ * ranks_; }

  ANYMASK_HD Place at(int work_index) const {
    const int first = heads_ended(work_index), within = work_index - first * ranks_;
    const Divisor size = first == last_set_begin_ ? last_set_size_ : set_size_;
    const int batch_head = first + within % size;
    return {batch_head / heads_, batch_head % heads_, within / size};
  }

  /// The heads whose work all comes before this index's set. The last set is never among them.
  ANYMASK_HD int heads_ended(int work_index) const { return min(work_index / set_work_ * set_size_, last_set_begin_); }

  /// The heads up to the end of this index's set.
  ANYMASK_HD int heads_begun(int work_index) const {
    const int first = heads_ended(work_index);
    return first == last_set_begin_ ? batch_heads_ : first + set_size_;
  }

 private:
  int batch_heads_ = 0, ranks_ = 0, last_set_begin_ = 0;
  Divisor heads_, set_size_, last_set_size_, set_work_;
};

}  // namespace anymask::gpu
