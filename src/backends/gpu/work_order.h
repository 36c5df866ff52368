#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/portability.h"

namespace anymask::gpu {

/// The order in which blocks claim work. Each unit (a head) has `ranks` items, the longest first. Units are taken in
/// sets, and a set runs rank by rank. Small sets share the most through L2. The last set is larger, so that its long
/// items start early enough for the short ones to even out the blocks.
struct WorkOrder {
  int units, ranks, set_size;
  int last_set_begin;

  struct Place {
    int unit, rank;
  };

  /// The last set has at least `last_items`, if there are so many.
  static WorkOrder make(int units, int64_t ranks, int set_size, int last_items) {
    require(units * ranks < INT32_MAX / 2, "the problem has ", units * ranks, " tiles, which is too many for one call");
    const int64_t last_size = ceil_div(int64_t{last_items}, ranks);
    const auto before_last = static_cast<int>(greater<int64_t>(units - last_size, 0));
    return {units, static_cast<int>(ranks), lesser(set_size, units), before_last / set_size * set_size};
  }

  ANYMASK_HD int tickets() const { return units * ranks; }

  ANYMASK_HD Place at(uint32_t ticket) const {
    const uint32_t first = lesser<uint32_t>(ticket / (set_size * ranks) * set_size, last_set_begin);
    const uint32_t size = first == last_set_begin ? units - first : set_size, within = ticket - first * ranks;
    return {static_cast<int>(first + within % size), static_cast<int>(within / size)};
  }
};

}  // namespace anymask::gpu
