// A set of integers that a team builds as a bitmap in shared memory. That sorts them and drops repeats in one step. It
// holds a window of the integers at a time.
#pragma once

#include "core/for_each.h"
#include "core/fragment_layout.h"

namespace anymask::planning {

/// Sets a range of bits, which is not empty, in words that one team writes.
ANYMASK_HD void set_bits(uint32_t* words, Range bits) {
  const auto first = static_cast<uint32_t>(bits.begin);
  if (bits.size() == 1) return team_or(words + first / kWordBits, 1U << first % kWordBits);
  ANYMASK_NO_UNROLL
  for (int word = bits.begin / kWordBits; word * kWordBits < bits.end; ++word) {
    const Range own = (bits - word * kWordBits) & Range{0, kWordBits};
    team_or(words + word, low_bits(own.size()) << own.begin);
  }
}

template <class Workers, int kWordCount>
class RankedSet {
 public:
  static constexpr int kWords = kWordCount, kWindow = kWords * kWordBits;

  /// The whole team calls this, and `rank_members` after its insertions. Both take the same window.
  ANYMASK_HD void clear(Range window) {
    Workers::sync();
    for (int word = Workers::rank(); word * kWordBits < window.size(); word += Workers::size()) words_[word] = 0;
    Workers::sync();
  }

  ANYMASK_HD void insert(Range window, Range members) { set_bits(words_, members - window.begin); }

  /// Calls `visit(rank, member)` for each, and gives their number. Ranks start at `first`.
  template <class Visit>
  ANYMASK_HD int rank_members(Range window, int first, Visit visit) {
    Workers::sync();
    const int words = ceil_div(window.size(), kWordBits);
    const Range own = Range{0, words}.split(Workers::rank(), Workers::size());
    int count = 0;
    for (int word = own.begin; word < own.end; ++word) count += count_bits(words_[word]);
    int rank = first + Workers::sum_before(count);
    for (int word = own.begin; word < own.end; ++word) ranks_[word] = rank, rank += count_bits(words_[word]);
    if (Workers::rank() == Workers::size() - 1) count_ = rank - first;
    Workers::sync();
    // A short window would leave most threads idle, so each then takes a few bits of a word.
    const int shift = words * 8 <= Workers::size()   ? 3
                      : words * 2 <= Workers::size() ? 1
                                                     : 0,
              bits = kWordBits >> shift;
    for (int share = Workers::rank(); share < words << shift; share += Workers::size()) {
      const int word = share >> shift, low = (share - (word << shift)) * bits;
      rank = ranks_[word] + count_bits(words_[word] & low_bits(low));
      for (uint32_t left = words_[word] & low_bits(bits) << low; left != 0; left &= left - 1)
        visit(rank++, window.begin + word * kWordBits + lowest_bit(left));
    }
    return count_;
  }

  /// The ranks of a run of members.
  ANYMASK_HD Range ranks(Range window, Range members) const {
    const auto place = static_cast<uint32_t>(members.begin - window.begin);
    const int first =
        ranks_[place / kWordBits] + count_bits(words_[place / kWordBits] & ((1U << place % kWordBits) - 1));
    return {first, first + members.size()};
  }

 private:
  uint32_t words_[kWords];
  int ranks_[kWords], count_;
};

}  // namespace anymask::planning
