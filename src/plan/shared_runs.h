// Structured masks repeat their partial tiles: holes among the keys are the same in every row, and a window's edge is
// the same all along it. So rows of supertiles whose partial tiles are equal share one run of the bit pool. They find
// each other through a hash table, which lives only while the planner runs.
#pragma once

#include <bit>

#include "core/for_each.h"

namespace anymask::planning {

struct SharedRuns {
  using Entry = unsigned long long;  // a run's hash, and in the low half its ref
  static constexpr uint32_t kBeingWritten = 0xffffffff;
  static constexpr int kNone = -1;

  /// Zeros at first. There are none if the pool holds every tile anyway.
  Entry* entries = nullptr;
  uint32_t size = 0;

  static uint32_t size_for(int capacity) { return std::bit_ceil(static_cast<uint32_t>(capacity)); }

  /// A word's term in the hash of a run, which is their sum.
  ANYMASK_HD static uint32_t hash_of(uint32_t word, uint32_t place) {
    const uint64_t mixed = (uint64_t{place + 1} << 32 | word) * 0x9e3779b97f4a7c15;
    return (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9 >> 32;
  }

  /// The top bits are the run's length, so that none is ever compared with what follows a shorter one.
  ANYMASK_HD static uint32_t with_length(uint32_t hash, int tiles) {
    return hash >> 5 | static_cast<uint32_t>(tiles) << 27;
  }

  struct Found {
    /// An earlier run that has the same hash, or kNone.
    int ref;
    /// The entry that the caller must now `publish`, or null.
    Entry* claimed;
  };

  /// One thread calls it. It waits only for a team that is already running.
  ANYMASK_HD Found find(uint32_t hash, bool claims) const {
    constexpr uint32_t kProbes = 8;
    const Entry pending = Entry{hash | 1} << 32 | kBeingWritten;
    for (uint32_t probe = 0; probe < kProbes; ++probe) {
      Entry* entry = entries + (((hash >> 1) + probe) & (size - 1));
      Entry seen = atomic_load(entry);
      if (seen == 0 && !claims) break;
      if (seen == 0 && (seen = atomic_compare_exchange(entry, 0, pending)) == 0) return {kNone, entry};
      if (seen >> 32 != pending >> 32) continue;
      while (seen == pending) seen = atomic_load(entry);
      memory_fence();
      return {static_cast<int>(seen), nullptr};
    }
    return {kNone, nullptr};
  }

  /// Once the whole team has written the run.
  ANYMASK_HD static void publish(Entry* claimed, uint32_t hash, int ref) {
    const Entry tag = Entry{hash | 1} << 32;
    memory_fence();
    atomic_compare_exchange(claimed, tag | kBeingWritten, tag | static_cast<uint32_t>(ref));
  }
};

}  // namespace anymask::planning
