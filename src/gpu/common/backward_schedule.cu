#include "gpu/common/backward_schedule.h"

#include <algorithm>
#include <utility>

#include "attention/backward_preprocess.h"
#include "core/for_each.h"
#include "gpu/common/dq_accumulator.cuh"

namespace anymask::gpu {
namespace {

using planning::kCell;

constexpr int kMostSplits = 8;
constexpr int kBlocksInTurn = 8;
constexpr int kShortestSplit = 8;  // cells of queries

/// Whether the host can tell that many queries see every key.
bool all_items_are_long(const Setting& setting) {
  constexpr int kLongItem = 2048;  // queries
  const planning::Bands& bands = setting.plan.bands;
  const bool unlimited = std::min(bands.window.left, bands.window.right) >= bands.q_len;
  return unlimited && !setting.plan.has_cells() && bands.q_len >= kLongItem;
}

/// Items of unequal length drift apart, until they are at all the heads of a group at once. Should those not fit L2,
/// they are taken a few at a time. That has dK and dV summed in memory, so it pays only if items are known to be long.
int splits_for_cache(Device device, const Setting& setting, int dim, int value_dim) {
  constexpr int64_t kLongItem = 4096;  // queries
  const planning::Bands& bands = setting.plan.bands;
  const int64_t queries = std::min<int64_t>(bands.window.left + bands.window.right, bands.q_len);
  if (setting.plan.has_cells() || queries < kLongItem) return 1;
  const int64_t bytes_per_query = 2 * (dim + value_dim) + 4 * dim;  // Q, dO and the sums of dQ
  const int64_t splits =
      ceil_div(setting.group() * queries * bytes_per_query, int64_t{properties(device).l2_bytes / 2});
  return static_cast<int>(std::min<int64_t>(splits, kMostSplits));
}

template <class Element, DqOrder kOrder>
__global__ void round_dq(const __grid_constant__ Setting setting, const __grid_constant__ BackwardWork work) {
  const int quarter = threadIdx.x / kWarp;
  DqRounder<Element, kOrder>(setting, work, DqCell::at(setting, work, blockIdx.x), quarter).template round_quarter<2>();
}

}  // namespace

BackwardWork share_backward(Executor& executor, const BackwardProblem& problem, int key_cells, int dim, int value_dim,
                            int blocks, bool keeps_sums) {
  const Setting& setting = problem.setting;
  const planning::Shape& shape = setting.shape;
  const planning::PlanView& plan = setting.plan;
  const planning::Side& side = plan.side<planning::Major::kKey>();
  BackwardWork work{{}, key_cells, 1, 1, 0, 0, dim, value_dim, plan.heads > shape.kv_heads, problem.deterministic};
  work.dq = View(problem.dq), work.stored_dim = static_cast<int>(problem.dq.shape[3]);
  work.dq_eight_rows = work.dq.offset(0, 0, plan.patches.token(8));
  work.rows = plan.rows, work.heads = shape.heads, work.cells_per_kv_head = setting.group() * plan.rows;

  const int units = shape.batch * shape.kv_heads, per_tile = planning::kTileCells / key_cells;
  const int64_t owners = int64_t{units} * side.tiles * per_tile;
  const int64_t most_splits =
      std::clamp<int64_t>(setting.group() * int64_t{plan.rows} / kShortestSplit, 1, kMostSplits);
  const auto splits = static_cast<int>(std::min(ceil_div(int64_t{2} * blocks, owners), most_splits));
  const int for_cache = keeps_sums ? splits_for_cache(executor.device(), setting, dim, value_dim) : 1;
  work.head_splits = std::min(std::max(splits, for_cache), setting.group());
  work.row_splits = std::max(splits / work.head_splits, 1);

  // Blocks that take turns at a head's dQ start one after another, so few of them should be at each head.
  const int64_t pieces = work.masks_differ_in_group ? side.tiles : side.pieces;
  work.owners = static_cast<int>(pieces * per_tile);
  const int set_size = work.deterministic ? ceil_div(blocks, kBlocksInTurn * per_tile) : 1;
  work.order = WorkOrder(shape.batch, shape.kv_heads, pieces * per_tile * work.head_splits * work.row_splits, set_size,
                         blocks * work.head_splits);

  const int64_t rows = int64_t{shape.batch} * shape.heads * plan.rows;
  const bool may_split = work.head_splits * work.row_splits > 1 || pieces > side.tiles;
  if (keeps_sums && !may_split && all_items_are_long(setting))
    work.halved_items = std::min(blocks / 2, work.order.tickets());
  work.tickets = work.order.tickets() + work.halved_items;
  const int64_t joined = may_split ? owners : work.halved_items;
  const int64_t floats = rows * kCell * dim, heads = int64_t{shape.batch} * shape.heads;
  const int64_t dq_turns = work.deterministic ? rows : 0, key_turns = joined * kMostKeyWarps;
  const int64_t upkeep = keeps_sums ? 3 + heads + blocks : 0;
  const int64_t counters = 1 + dq_turns + key_turns + upkeep;
  work.dq_sums = executor.scratch<float>(floats + counters);
  int* next = reinterpret_cast<int*>(work.dq_sums + floats);
  measure_rows(executor, setting, problem.rows, {next, static_cast<size_t>(counters)});
  if (!keeps_sums) executor.zero(work.dq_sums, floats * sizeof(float));
  const auto take = [&](int64_t count) { return std::exchange(next, next + count); };
  work.next_ticket = take(1), work.dq_turns = take(dq_turns), work.key_turns = take(key_turns);
  if (keeps_sums) work.upkeep = {take(1), take(1), take(heads), take(blocks), take(1)};
  work.key_sums = executor.scratch<float>(joined * key_cells * kCell * (dim + value_dim));
  return work;
}

void finish_dq(const Executor& executor, const BackwardProblem& problem, const BackwardWork& work, DqOrder order) {
  const Setting& setting = problem.setting;
  const auto for_type = [&]<class Element>(Element) {
    return order == DqOrder::kByFours ? round_dq<Element, DqOrder::kByFours> : round_dq<Element, DqOrder::kByFloats>;
  };
  const auto kernel = problem.dq.dtype == DType::kBFloat16 ? for_type(BFloat16{}) : for_type(Float16{});
  kernel<<<setting.shape.batch * setting.shape.heads * setting.plan.rows, 4 * kWarp, 0, executor.stream()>>>(setting,
                                                                                                             work);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace anymask::gpu
