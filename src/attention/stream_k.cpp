#include "attention/stream_k.h"

#include <algorithm>
#include <bit>

namespace anymask::decode {

StreamK StreamK::make(const Problem& problem, int tile_rows, int ctas, int splits_per_cta) {
  constexpr int kLargestCtaGroup = 8;
  const DecodeParams& call = problem.call;
  const planning::Shape& shape = call.attn.shape;
  // The size of a CTA group must divide every request's number of Q tiles, and should leave no CTA out.
  const int tiles = shape.kv_heads * (call.requests.q_offsets ? 1 : ceil_div(shape.q_len * call.group, tile_rows));
  int ctas_per_group = kLargestCtaGroup;
  while (tiles % ctas_per_group != 0 || ctas % ctas_per_group != 0) --ctas_per_group;
  const int max_splits = std::clamp(ceil_div(shape.kv_len, kMaskTile) / kFixedTiles, 1, kFixedSplits);
  const int64_t rows = problem.q.shape[0] * shape.q_len * call.group;
  const int64_t most_tiles = (rows / tile_rows + call.requests.count()) * shape.kv_heads;
  const int coarseness =
      static_cast<int>(std::bit_width(static_cast<uint64_t>(most_tiles * ceil_div(shape.kv_len, kMaskTile)) >> 29));
  return {tile_rows,
          ctas / ctas_per_group,
          ctas_per_group,
          coarseness,
          problem.batch_invariant ? max_splits : 0,
          splits_per_cta,
          nullptr};
}

std::vector<Start> find_starts(const DecodeParams& call, const StreamK& schedule) {
  const int count = call.requests.count();
  std::vector<int> ends(count + 1);
  for (int request = 0; request < count; ++request)
    ends[request + 1] = StreamK::sum(ends[request], StreamK::length(schedule.tile_sets_of(call, request)));
  std::vector<Start> starts(schedule.ctas());
  for (int cta = 0; cta < schedule.ctas(); ++cta) {
    const auto before =
        std::upper_bound(ends.begin(), ends.end(), schedule.iteration_range(cta, ends.back()).begin) - 1;
    const auto index = static_cast<int>(before - ends.begin());
    if (index < count) starts[cta] = {index, *before, ends.back(), schedule.tile_sets_of(call, index)};
  }
  return starts;
}

}  // namespace anymask::decode
