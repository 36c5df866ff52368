// Makes the unions that the gather kernels follow (plan/unions.h).
#pragma once

#include <variant>

#include "attention/paged_kv.h"
#include "plan/lists.h"
#include "plan/patches.h"
#include "plan/unions.h"

namespace anymask::gather {

/// A part of the mask of a paged call.
struct DirectPart {
  planning::Bands bands;
  decode::DirectMask mask;
  /// If they are there, they take its place.
  mask::Blocks flags = {};
};

using ListedMask = std::variant<planning::PlannedLists, planning::AroundLists<DirectPart>>;

/// Which tokens each union is for. Unions run through a request's tokens, then the mask's heads, then the requests.
struct Grouping {
  decode::Requests requests;
  int mask_heads;
  Divisor tokens;
  /// Without offsets, it may be for only some rows of q; or for the patches of a grid.
  Range queries = {0, requests.bands.q_len};
  planning::Patches patches = {};
  /// With offsets, only the device knows where requests end. Each is then allowed one union that is not full, and those
  /// that are not needed have no tokens.
  Divisor per_head = requests.q_offsets     ? requests.bands.q_len / tokens + requests.count()
                     : patches.sides[0] > 0 ? static_cast<int>(patches.count())
                                            : ceil_div(queries.size(), int{tokens});

  struct Place {
    decode::Request request;
    int mask_head;
    /// Within the request.
    Range tokens;
  };

  int64_t count() const { return int64_t{requests.q_offsets ? 1 : requests.batch} * mask_heads * per_head; }

  ANYMASK_HD Place at(int index) const {
    const int head = index / per_head;
    int request = head / mask_heads, within = index % per_head;
    if (requests.q_offsets) {
      const auto nth = [&](int n) { return n == 0 ? requests.batch + 1 : n - 1; };  // in the order of their rows
      const auto start = [&](int n) { return requests.at(nth(n)).origin / tokens + n; };
      const int n = max(first_above(requests.count(), within, start) - 1, 0);
      request = nth(n), within = max(within - start(n), 0);
    }
    const decode::Request own = requests.at(request);
    const int end = min(own.q_len, queries.end),
              first = static_cast<int>(min<int64_t>(queries.begin + int64_t{within} * tokens, end));
    return {own, head % mask_heads, {first, min(first + tokens, end)}};
  }
};

/// What the host can tell of the unions of so many tokens.
struct UnionBounds {
  bool lists_tiles;
  /// The most lists in one, and the most steps.
  int lists, steps;
  /// The most keys that a token sees.
  int64_t visible_keys;
  /// Its sides are 0 unless the mask has a grid.
  planning::Patches patches{};

  UnionBounds(const ListedMask& mask, int tokens, int kv_len);
};

/// The bytes that one union takes, and the memory for `count` of them.
int64_t union_bytes(const UnionBounds& bounds, int tokens);
Unions allocate_unions(Executor& executor, const UnionBounds& bounds, int tokens, int count);

/// Fills them, from the union at `first` on. Each token has `heads` rows of the Q tile.
void unite_lists(const Executor& executor, const ListedMask& mask, const Grouping& grouping, int heads, int first,
                 const Unions& unions);

}  // namespace anymask::gather
