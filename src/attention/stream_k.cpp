#include "attention/stream_k.h"

#include <algorithm>
#include <bit>

namespace anymask::serving {

Schedule Schedule::make(const Problem& problem, int tile_rows, int blocks, int hands) {
  constexpr int kLargestGang = 8;
  const Scene& scene = problem.scene;
  const planning::Shape& shape = scene.setting.shape;
  // The size of a gang must divide every request's number of tiles, and should leave no block out.
  const int tiles = shape.kv_heads * (scene.requests.q_offsets ? 1 : ceil_div(shape.q_len * scene.group, tile_rows));
  int gang_size = kLargestGang;
  while (tiles % gang_size != 0 || blocks % gang_size != 0) --gang_size;
  const int most_parts = std::clamp(ceil_div(shape.kv_len, kCell) / kFixedCells, 1, kFixedParts);
  const int64_t rows = problem.q.shape[0] * shape.q_len * scene.group;
  const int64_t most_tiles = (rows / tile_rows + scene.requests.count()) * shape.kv_heads;
  const int coarseness =
      static_cast<int>(std::bit_width(static_cast<uint64_t>(most_tiles * ceil_div(shape.kv_len, kCell)) >> 29));
  return {tile_rows, blocks / gang_size, gang_size, coarseness, problem.batch_invariant ? most_parts : 0, hands,
          nullptr};
}

std::vector<Start> find_starts(const Scene& scene, const Schedule& schedule) {
  const int count = scene.requests.count();
  std::vector<int> ends(count + 1);
  for (int request = 0; request < count; ++request)
    ends[request + 1] = Schedule::sum(ends[request], Schedule::length(schedule.strands_of(scene, request)));
  std::vector<Start> starts(schedule.blocks());
  for (int block = 0; block < schedule.blocks(); ++block) {
    const auto before = std::upper_bound(ends.begin(), ends.end(), schedule.stretch(block, ends.back()).begin) - 1;
    const auto index = static_cast<int>(before - ends.begin());
    if (index < count) starts[block] = {index, *before, ends.back(), schedule.strands_of(scene, index)};
  }
  return starts;
}

}  // namespace anymask::serving
