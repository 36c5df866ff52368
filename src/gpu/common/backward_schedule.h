// How a backward pass is shared among blocks, for every GPU back end. A block owns some keys and streams queries past
// them. dK and dV stay in its registers; dQ is added to a float32 buffer.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "core/divisor.h"
#include "core/executor.h"
#include "gpu/common/raster_order.h"

namespace anymask::gpu {

/// The counters of a kernel that clears and rounds the sums of dQ itself (hopper/dq_keeper.cuh).
struct FusedDqCounters {
  /// Cells of queries.
  int *next_to_clear, *next_to_convert;
  /// [unit]: how many of its cells are cleared.
  int* cleared;
  /// For each block: it is done with all earlier tickets.
  int* oldest_work;
  /// How many tickets were those of blocks that have ended.
  int* ended_work;
};

struct BackwardSchedule {
  RasterOrder order;
  /// Cells of keys that a block owns: 1 or 2.
  int kv_mask_tiles;
  /// When there are too few tiles of keys to fill the GPU, their heads and queries are shared out too; and so are heads
  /// that would overflow L2 together.
  Divisor head_splits, row_splits;
  /// Where all items are long, blocks would end far apart. So the last few items are cut in two, with a ticket each.
  int work_count, halved_tiles;
  /// The head dims of the kernel, which may be more than the tensors'.
  int dim;
  /// Each query head has its own mask, so that the plan's order of keys says nothing of a whole group.
  bool masks_differ_in_group;
  bool deterministic;

  View dq;
  int stored_dim;
  /// The distance in dQ between two rows of a cell that are eight apart.
  int64_t dq_eight_rows;
  /// Cells of queries in a head, and heads in a batch entry.
  Divisor rows, heads;
  int dq_tiles_per_kv_head;
  /// The pieces of keys in a head.
  Divisor kv_tiles;
  FusedDqCounters fused;

  int* next_work;
  /// [unit, row, warp, dim / 8] blocks of 16 x 8 accumulators, as the warps hold them.
  float* dq_accumulator;
  /// [unit, row]: how many blocks have added to a row's dQ. Only if deterministic.
  int* dq_semaphores;
  /// Where the parts of a split tile add up dK and dV, each in its turn.
  float* dkv_accumulator;
  int* dkv_semaphores;
};

/// The most warps that hold one block's dK and dV.
inline constexpr int kMaxKeyWarps = 8;

/// It also measures the rows; and clears the sums of dQ, unless the kernel `keeps_sums`.
BackwardSchedule schedule_backward(Executor& executor, const BackwardProblem& problem, int kv_mask_tiles, int dim,
                                   int ctas, bool fuses_dq = false);

/// Each warp's add must cover consecutive addresses. Hopper adds four floats at once, so its sums end in [lane, 4];
/// other GPUs add one, so theirs end in [4, lane].
enum class DqOrder { kByFours, kByFloats };

/// Scales and rounds the sums into dQ, for a kernel that does not keep them.
void postprocess_dq(const Executor& executor, const BackwardProblem& problem, const BackwardSchedule& schedule,
                    DqOrder order);

}  // namespace anymask::gpu
