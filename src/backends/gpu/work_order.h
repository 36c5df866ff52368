#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/portability.h"

namespace anymask::gpu {

/// The order in which blocks claim work. Each unit (a head) has `ranks` items, the longest first. Units are taken in
/// sets that fit in L2 together, and a set runs rank by rank.
struct WorkOrder {
  int units, ranks, set_size;

  struct Place {
    int unit, rank;
  };

  /// Sets have about `wanted` units, in multiples of `together`.
  static WorkOrder make(int units, int64_t ranks, int64_t wanted, int together = 1) {
    require(units * ranks < INT32_MAX / 2, "the problem has ", units * ranks, " tiles, which is too many for one call");
    const int groups = units / together;
    const int64_t sets = ceil_div(int64_t{groups}, greater<int64_t>(wanted, 1));
    return {units, static_cast<int>(ranks), ceil_div(groups, sets) * together};
  }

  ANYMASK_HD int tickets() const { return units * ranks; }

  ANYMASK_HD Place at(uint32_t ticket) const {
    const uint32_t first = ticket / (set_size * ranks) * set_size, within = ticket - first * ranks;
    const uint32_t size = lesser<uint32_t>(set_size, units - first);
    return {static_cast<int>(first + within % size), static_cast<int>(within / size)};
  }
};

}  // namespace anymask::gpu
