#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/divisor.h"
#include "core/portability.h"

namespace anymask::gpu {

/// The order in which blocks claim work. Each unit (a head) has `ranks` items, the longest first. Units are taken in
/// sets, and a set runs rank by rank. Small sets share the most through L2. The last set is larger, so that its long
/// items start early enough for the short ones to even out the blocks.
class WorkOrder {
 public:
  struct Place {
    int batch, head, rank;
  };

  WorkOrder() = default;

  /// The last set has at least `last_items`, if there are so many.
  WorkOrder(int batch, int heads, int64_t ranks, int set_size, int last_items)
      : units_(batch * heads), ranks_(static_cast<int>(ranks)), heads_(heads), set_size_(lesser(set_size, units_)) {
    require(units_ * ranks < INT32_MAX / 2, "the problem has ", units_ * ranks,
            " tiles, which is too many for one call");
    last_set_begin_ = greater(units_ - ceil_div(last_items, ranks_), 0) / set_size_ * set_size_;
    last_set_size_ = greater(units_ - last_set_begin_, 1);
    set_items_ = set_size_ * ranks_;
  }

  ANYMASK_HD int tickets() const { return units_ * ranks_; }

  ANYMASK_HD Place at(int ticket) const {
    const int first = units_ended(ticket), within = ticket - first * ranks_;
    const Divisor size = first == last_set_begin_ ? last_set_size_ : set_size_;
    const int unit = first + within % size;
    return {unit / heads_, unit % heads_, within / size};
  }

  /// The units whose tickets all come before this one's set. The last set is never among them.
  ANYMASK_HD int units_ended(int ticket) const { return lesser(ticket / set_items_ * set_size_, last_set_begin_); }

  /// The units up to the end of this ticket's set.
  ANYMASK_HD int units_begun(int ticket) const {
    const int first = units_ended(ticket);
    return first == last_set_begin_ ? units_ : first + set_size_;
  }

 private:
  int units_ = 0, ranks_ = 0, last_set_begin_ = 0;
  Divisor heads_, set_size_, last_set_size_, set_items_;
};

}  // namespace anymask::gpu
