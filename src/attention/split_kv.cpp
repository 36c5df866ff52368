#include "attention/split_kv.h"

namespace anymask::decode {

Outputs Outputs::make(Executor& executor, const Problem& problem, StreamK& schedule) {
  const AttentionParams& attn = problem.call.attn;
  const auto dim = static_cast<int>(problem.out.shape[3]);
  const bool fixed = schedule.max_fixed_splits > 0;
  const int rows = min(attn.shape.q_len * attn.group(), fixed ? StreamK::kFixedRows : int{schedule.tile_rows});
  Outputs outputs{View(problem.out), problem.lse, dim, round_up(dim, 8), rows, nullptr, nullptr};

  // One allocation, since each costs the host some microseconds.
  const int64_t split_tiles = schedule.split_tile_count(problem.call),
                places = split_tiles * schedule.partials_per_tile() * rows;
  const int64_t floats = places * outputs.partial_dim;
  auto* memory = executor.scratch<std::byte>(
      static_cast<int64_t>(floats * sizeof(float) + places * sizeof(SoftmaxState) + split_tiles * sizeof(SplitTile)));
  outputs.values = reinterpret_cast<float*>(memory);
  outputs.sums = reinterpret_cast<SoftmaxState*>(outputs.values + floats);
  schedule.split_tiles = reinterpret_cast<SplitTile*>(outputs.sums + places);
  if (fixed) executor.zero(schedule.split_tiles, split_tiles * sizeof(SplitTile));
  return outputs;
}

void combine_splits(const Executor& executor, const DecodeParams& call, const StreamK& schedule,
                    const Outputs& outputs) {
  with_combine_pass(call, schedule, outputs, [&](int64_t count, const auto& pass) { for_each(executor, count, pass); });
}

}  // namespace anymask::decode
