#include "attention/split_kv.h"

namespace anymask::serving {

Results Results::make(Executor& executor, const Problem& problem, Schedule& schedule) {
  const Setting& setting = problem.scene.setting;
  const auto dim = static_cast<int>(problem.out.shape[3]);
  const bool fixed = schedule.most_fixed_parts > 0;
  const int rows =
      lesser(setting.shape.q_len * setting.group(), fixed ? Schedule::kFixedRows : int{schedule.tile_rows});
  Results results{View(problem.out), problem.lse, dim, round_up(dim, 8), rows, nullptr, nullptr};

  // One allocation, since each costs the host some microseconds.
  const int64_t cuts = schedule.cut_count(problem.scene), places = cuts * schedule.parts_per_cut() * rows;
  const int64_t floats = places * results.part_dim;
  auto* memory = executor.scratch<std::byte>(
      static_cast<int64_t>(floats * sizeof(float) + places * sizeof(RowSum) + cuts * sizeof(Cut)));
  results.values = reinterpret_cast<float*>(memory);
  results.sums = reinterpret_cast<RowSum*>(results.values + floats);
  schedule.cuts = reinterpret_cast<Cut*>(results.sums + places);
  if (fixed) executor.zero(schedule.cuts, cuts * sizeof(Cut));
  return results;
}

void join_parts(const Executor& executor, const Scene& scene, const Schedule& schedule, const Results& results) {
  with_join_pass(scene, schedule, results, [&](int64_t count, const auto& pass) { for_each(executor, count, pass); });
}

}  // namespace anymask::serving
