#include "backends/gpu/backward_work.h"

#include <algorithm>
#include <utility>

#include "backends/gpu/dq_sums.cuh"
#include "core/for_each.h"

namespace anymask::gpu {
namespace {

using planning::kCell;

constexpr int kMostSplits = 8;
constexpr int kBlocksInTurn = 8;
constexpr int kLastItemsPerBlock = 2;
constexpr int kShortestSplit = 8;  // cells of queries

template <class Element, DqOrder kOrder>
__global__ void round_the_rest(const __grid_constant__ Setting setting, const __grid_constant__ BackwardWork work) {
  const int quarter = threadIdx.x / kWarp;
  if (work.upkeep.rounded_quarters != nullptr && quarter < work.upkeep.rounded_quarters[blockIdx.x]) return;
  DqRounder<Element, kOrder>(setting, work, DqCell::at(setting, work, blockIdx.x), quarter).template round_quarter<2>();
}

}  // namespace

BackwardWork share_backward(Executor& executor, const BackwardProblem& problem, int key_cells, int dim, int value_dim,
                            int blocks, bool keeps_sums) {
  const Setting& setting = problem.setting;
  const planning::Shape& shape = setting.shape;
  const planning::PlanView& plan = setting.plan;
  const planning::Side& side = plan.side<planning::Major::kKey>();
  BackwardWork work{{}, key_cells, 1, 1, dim, value_dim, plan.heads > shape.kv_heads, problem.deterministic};
  work.dq = View(problem.dq), work.stored_dim = static_cast<int>(problem.dq.shape[3]);
  work.dq_eight_rows = work.dq.offset(0, 0, plan.patches.token(8));
  work.rows = plan.rows, work.heads = shape.heads, work.cells_per_kv_head = setting.group() * plan.rows;

  const int units = shape.batch * shape.kv_heads, per_tile = planning::kTileCells / key_cells;
  const int64_t owners = int64_t{units} * side.tiles * per_tile;
  const int64_t most_splits =
      std::clamp<int64_t>(setting.group() * int64_t{plan.rows} / kShortestSplit, 1, kMostSplits);
  const auto splits = static_cast<int>(std::min(ceil_div(int64_t{2} * blocks, owners), most_splits));
  work.head_splits = std::min(splits, setting.group());
  work.row_splits = splits / work.head_splits;

  // Blocks that take turns at a head's dQ start one after another, so few of them should be at each head.
  const int64_t pieces = work.masks_differ_in_group ? side.tiles : side.pieces;
  const int set_size = work.deterministic ? ceil_div(blocks, kBlocksInTurn * per_tile) : 1;
  work.order = WorkOrder(shape.batch, shape.kv_heads, pieces * per_tile * work.head_splits * work.row_splits, set_size,
                         kLastItemsPerBlock * blocks);

  const int64_t rows = int64_t{shape.batch} * shape.heads * plan.rows;
  const bool may_split = work.head_splits * work.row_splits > 1 || pieces > side.tiles;
  const int64_t floats = rows * kCell * dim, heads = int64_t{shape.batch} * shape.heads;
  const int64_t dq_turns = work.deterministic ? rows : 0, key_turns = may_split ? owners * kMostKeyWarps : 0;
  const int64_t upkeep = keeps_sums ? 2 + heads + blocks + rows : 0;
  const int64_t counters = 1 + dq_turns + key_turns + upkeep, cleared = counters + (keeps_sums ? 0 : floats);
  work.dq_sums = executor.scratch<float>(floats + counters);
  executor.zero(work.dq_sums + floats + counters - cleared, cleared * sizeof(float));
  int* next = reinterpret_cast<int*>(work.dq_sums + floats);
  const auto take = [&](int64_t count) { return std::exchange(next, next + count); };
  work.next_ticket = take(1), work.dq_turns = take(dq_turns), work.key_turns = take(key_turns);
  if (keeps_sums) work.upkeep = {take(1), take(1), take(heads), take(blocks), take(rows)};
  work.key_sums = executor.scratch<float>(may_split ? owners * key_cells * kCell * (dim + value_dim) : 0);
  return work;
}

void finish_dq(const Executor& executor, const BackwardProblem& problem, const BackwardWork& work, DqOrder order) {
  const Setting& setting = problem.setting;
  const auto for_type = [&]<class Element>(Element) {
    return order == DqOrder::kByFours ? round_the_rest<Element, DqOrder::kByFours>
                                      : round_the_rest<Element, DqOrder::kByFloats>;
  };
  const auto kernel = problem.dq.dtype == DType::kBFloat16 ? for_type(BFloat16{}) : for_type(Float16{});
  kernel<<<setting.shape.batch * setting.shape.heads * setting.plan.rows, 4 * kWarp, 0, executor.stream()>>>(setting,
                                                                                                             work);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace anymask::gpu
