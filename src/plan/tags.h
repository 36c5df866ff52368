// What a plan keeps of each token for one term of its mask program, and its summaries of 64 tokens.
#pragma once

#include "mask/kinds.h"
#include "plan/mask_tile.h"

namespace anymask::planning {

/// What a term says of a query.
union alignas(8) QueryTag {
  mask::Span span;
  int64_t row;
};

/// Of a mask tile's queries, the coordinates that some of them see and those that all of them see.
struct alignas(16) QuerySummary {
  uint32_t some_begin, some_end, all_begin, all_end;

  ANYMASK_HD static QuerySummary of_none() { return {mask::kNowhere, 0, 0, mask::kNowhere}; }

  ANYMASK_HD static QuerySummary of(mask::Span span) {
    const uint32_t end = span.first + span.count;
    return span.count == 0 ? QuerySummary{mask::kNowhere, 0, span.first, end}
                           : QuerySummary{span.first, end, span.first, end};
  }

  ANYMASK_HD void add(const QuerySummary& more) {
    some_begin = min(some_begin, more.some_begin), some_end = max(some_end, more.some_end);
    all_begin = max(all_begin, more.all_begin), all_end = min(all_end, more.all_end);
  }

  /// Of the queries of all a team's threads.
  template <class Team>
  ANYMASK_HD QuerySummary over() const {
    return {Team::min(some_begin), Team::max(some_end), Team::max(all_begin), Team::min(all_end)};
  }

  /// For a table term there is only this to say: whether all have the same row.
  ANYMASK_HD static QuerySummary of_rows(bool same) { return {0, 0, 0, same}; }
  ANYMASK_HD bool same_row() const { return all_end != 0; }
};

/// Of a mask tile's keys, the range of their coordinates, whether each has one, and whether it is the key's own index.
struct alignas(16) KeySummary {
  uint32_t least, most;
  bool complete, in_place;

  ANYMASK_HD static KeySummary of_none() { return {mask::kNowhere, 0, true, true}; }

  ANYMASK_HD void add(const KeySummary& more) {
    least = min(least, more.least), most = max(most, more.most);
    complete &= more.complete, in_place &= more.in_place;
  }

  /// Of the keys of all a team's threads.
  template <class Team>
  ANYMASK_HD KeySummary over() const {
    const uint32_t faults = Team::bit_or(uint32_t{!complete} | uint32_t{!in_place} << 1);
    return {Team::min(least), Team::max(most), (faults & 1) == 0, (faults & 2) == 0};
  }
};

/// The coordinates of a mask tile's keys. Most often they lie close together. They are then kept as bytes that count
/// from the least, in the order in which a thread wants them, so that one addition compares four keys with a query.
union alignas(16) KeyTags {
  /// The byte of a key that has no coordinate.
  static constexpr uint32_t kNoByte = 127;

  /// The 16 keys of one of the four threads that share a row.
  struct alignas(16) Bytes {
    uint32_t fours[4];

    /// Gives the thread's word for two rows that see these bytes.
    ANYMASK_HD uint32_t within(Range top, Range bottom) const {
      uint32_t word = 0;
      ANYMASK_UNROLL
      for (int n = 0; n < 8; ++n) {
        // Adding 128 - x sets the top bit of each byte that is at least x.
        const uint32_t four = fours[n / 4 * 2 + n % 2];
        const auto at_least = [&](uint32_t x) { return four + (0x80808080 - x * 0x01010101); };
        const Range seen = half_of(n) == 0 ? top : bottom;
        word += (at_least(seen.begin) & ~at_least(seen.end) & 0x80808080) >> (7 - n);
      }
      return word;
    }
  };

  uint32_t wide[kMaskTile];
  Bytes of_threads[4];
  uint8_t bytes[kMaskTile];

  ANYMASK_HD static bool are_bytes(const KeySummary& summary) {
    return summary.least <= summary.most && summary.most - summary.least < kNoByte;
  }

  /// The bytes that a query sees.
  ANYMASK_HD static Range bytes_in(mask::Span span, const KeySummary& summary) {
    const auto byte = [&](uint32_t at) {
      return static_cast<int>(min(max(at, summary.least) - summary.least, kNoByte));
    };
    return {byte(span.first), byte(span.first + span.count)};
  }

  ANYMASK_HD void set(int key, uint32_t coordinate, const KeySummary& summary) {
    if (are_bytes(summary)) {
      bytes[place(key)] = coordinate == mask::kNowhere ? kNoByte : coordinate - summary.least;
    } else {
      wide[key] = coordinate;
    }
  }

  ANYMASK_HD uint32_t coordinate(int key, const KeySummary& summary) const {
    if (!are_bytes(summary)) return wide[key];
    const uint32_t byte = bytes[place(key)];
    return byte == kNoByte ? mask::kNowhere : summary.least + byte;
  }

 private:
  ANYMASK_HD static int place(int key) { return (key & 6) * 8 + (key & 8) + (key & 1) * 4 + (key >> 4); }
};

}  // namespace anymask::planning
