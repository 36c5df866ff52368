#include "backends/gpu/backward_work.h"

#include <algorithm>

#include "core/for_each.h"
#include "ptx/basics.cuh"

namespace anymask::gpu {
namespace {

using planning::kCell;

constexpr int kMostSplits = 8;
constexpr int kBlocksInTurn = 8;
constexpr int kLastItemsPerBlock = 2;
constexpr int kShortestSplit = 8;  // cells of queries

/// A thread takes eight columns of two rows, which four neighbouring lanes of the kernel held.
template <class Element, DqOrder kOrder>
__global__ void round_dq(const float4* __restrict__ sums, View dq, planning::Shape shape, int rows, int groups,
                         int stored_groups, float scale) {
  const int unit = blockIdx.x / rows, row = blockIdx.x % rows;
  const int64_t head = dq.offset(unit / shape.heads, unit % shape.heads);
  const int warp = threadIdx.x / kWarp, pair = ptx::lane() % 8, i = row * kCell + 16 * warp + pair;
  const float4* own = sums + (int64_t{blockIdx.x} * 4 + warp) * groups * kWarp;
#pragma unroll 2
  for (int group = ptx::lane() / 8; group < stored_groups; group += 4) {
    constexpr bool kByFours = kOrder == DqOrder::kByFours;
    float read[4][4];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float4 four = own[group * kWarp + (kByFours ? 4 * pair + n : 8 * n + pair)];
      read[n][0] = four.x, read[n][1] = four.y, read[n][2] = four.z, read[n][3] = four.w;
    }
    const auto held = [&](int lane, int n) { return scale * (kByFours ? read[lane][n] : read[n][lane]); };
    uint32_t top[4], bottom[4];
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      top[lane] = ptx::pack<Element>(held(lane, 0), held(lane, 1));
      bottom[lane] = ptx::pack<Element>(held(lane, 2), held(lane, 3));
    }
    const auto store = [&](int query, const uint32_t(&pairs)[4]) {
      if (query >= shape.q_len) return;
      auto* to = reinterpret_cast<uint4*>(dq.as<Element>() + head + dq.offset(0, 0, query));
      to[group] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    };
    store(i, top), store(i + 8, bottom);
  }
}

}  // namespace

BackwardWork share_backward(Executor& executor, const BackwardProblem& problem, int key_cells, int dim, int value_dim,
                            int blocks) {
  const Setting& setting = problem.setting;
  const planning::Shape& shape = setting.shape;
  const planning::PlanView& plan = setting.plan;
  const planning::Side& side = plan.side<planning::Major::kKey>();
  BackwardWork work{{}, key_cells, 1, 1, dim, value_dim, plan.heads > shape.kv_heads, problem.deterministic};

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
  work.order = WorkOrder::make(units, pieces * per_tile * work.head_splits * work.row_splits, set_size,
                               kLastItemsPerBlock * blocks);

  const int64_t rows = int64_t{shape.batch} * shape.heads * plan.rows;
  const bool may_split = work.head_splits * work.row_splits > 1 || pieces > side.tiles;
  const int64_t floats = rows * kCell * dim, dq_turns = work.deterministic ? rows : 0;
  const int64_t key_turns = may_split ? owners * kMostKeyWarps : 0;
  work.dq_sums = executor.zeroed_scratch<float>(floats + 1 + dq_turns + key_turns);
  work.next_ticket = reinterpret_cast<int*>(work.dq_sums + floats);
  work.dq_turns = work.next_ticket + 1;
  work.key_turns = work.dq_turns + dq_turns;
  work.key_sums = executor.scratch<float>(may_split ? owners * key_cells * kCell * (dim + value_dim) : 0);
  return work;
}

void finish_dq(const Executor& executor, const BackwardProblem& problem, const BackwardWork& work, DqOrder order) {
  const Setting& setting = problem.setting;
  const auto for_type = [&]<class Element>(Element) {
    return order == DqOrder::kByFours ? round_dq<Element, DqOrder::kByFours> : round_dq<Element, DqOrder::kByFloats>;
  };
  const auto kernel = problem.dq.dtype == DType::kBFloat16 ? for_type(BFloat16{}) : for_type(Float16{});
  kernel<<<setting.shape.batch * setting.shape.heads * setting.plan.rows, 4 * kWarp, 0, executor.stream()>>>(
      reinterpret_cast<const float4*>(work.dq_sums), View(problem.dq), setting.shape, setting.plan.rows, work.dim / 8,
      static_cast<int>(problem.dq.shape[3] / 8), setting.scoring.scale);
  check(cudaGetLastError(), "launching a kernel");
}

}  // namespace anymask::gpu
