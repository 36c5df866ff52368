// Makes inverted lists (plan/inverted_lists.h) from unions of mask tiles.
#pragma once

#include "attention/unite_lists.h"
#include "plan/inverted_lists.h"

namespace anymask::gather {

/// It serves each part of a call in turn, with the same memory.
class Inverter {
 public:
  /// Each token has `heads` rows of a Q tile, and sees at most `columns_per_token` mask tiles.
  Inverter(Executor& executor, const Grouping& grouping, const Unions& unions, int heads, int columns_per_token);

  /// `first` is the number of the first of these unions.
  InvertedLists invert(const Unions& unions, int first) const;

  /// What the tokens of one range want of one KV tile. It starts as zeros, so each lower bound is kept as a distance
  /// from the top.
  struct Tally {
    int tokens, unions_from_first, keys_from_first, keys_end;
  };

 private:
  const Executor& executor_;
  int unions_per_head_, unions_per_range_, kv_tiles_;
  /// The most tokens in a list.
  int longest_;
  int64_t tally_count_;
  Tally* tallies_;
  InvertedLists inverted_;
};

}  // namespace anymask::gather
