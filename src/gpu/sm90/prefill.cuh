// Long prefill in a paged cache: the kernel of forward.cuh, whose scheduler also finds each work tile's request and
// pages. It takes only the requests that have many new tokens, and the decode kernel takes the rest.
//
// With offsets, only the device knows where requests begin. So there is a place in the order of work tiles for every 64
// rows of q. A request's first places stand for its Q tiles, and the others for nothing.
#pragma once

#include "gpu/sm90/forward.cuh"

namespace anymask::sm90 {

struct PrefillParams : ForwardParams {
  decode::Requests requests;
  decode::PageTable pages;
  gpu::AsyncTensor out_rows;
  int box_keys, shortest, ranks;

  /// The last Q tiles come first, since under a causal mask they see the most.
  ANYMASK_DEVICE planning::WorkTile locate(gpu::RasterOrder::Place at, HeadMask& head) const {
    const int place = ranks - 1 - at.rank;
    const decode::Request request = requests.owner(at.batch, place * kMaskTile);
    const int tile = place - ceil_div(request.origin, kMaskTile);
    // The plans that come here have no head axis.
    head = {requests.band(request), request.batch, at.head, attn.plan.entry(request.batch),
            request.kv_len - request.q_len};
    const bool exists = request.q_len >= shortest && tile < ceil_div(request.q_len, kMaskTilesPerTile * kMaskTile);
    return exists ? planning::PlanView::whole_tile<Major::kQuery>(head, tile) : planning::WorkTile{};
  }

  ANYMASK_DEVICE gpu::RowsOfQ rows_of(const QTile& tile, int warpgroup = 0) const {
    return {requests.q_offsets ? 0 : tile.batch, tile.head, requests.bands.rows_of_q(tile.batch), tile.row + warpgroup};
  }

  /// A warp's rows may end within a box, where those of the next request begin, so it stores them without TMA.
  template <class Tile, int kCount>
  ANYMASK_DEVICE void store(Tile& staged, const QTile& tile, int row, const float (&values)[kCount],
                            const float (&factor)[2]) const {
    const gpu::RowsOfQ rows = rows_of(tile);
#pragma unroll
    for (int column = 0; column < 2 * kCount; column += Tile::kColumns) {
      gpu::AsyncTensor own = out_rows.from_byte(2 * column);
      own.length = rows.all.end;
      __syncwarp();
      own.store(staged, row, 0, rows.entry, rows.head, rows.all.begin + rows.row * kMaskTile + row,
                reinterpret_cast<const tile::Accumulator<Tile::kColumns>&>(values[column / 2]), factor);
    }
  }
};

template <class Variant>
struct PrefillConfig : ForwardConfig<Variant> {
  using Params = PrefillParams;
};

template <class Variant>
struct PrefillKernel : ForwardCta<PrefillConfig<Variant>> {
  static void launch(Executor& executor, const decode::Problem& problem, const Target& target) {
    decode::Requests requests = problem.call.requests;
    requests.bands.q_offsets = requests.q_offsets;
    AttentionParams attn = problem.call.attn;
    attn.plan.columns = ceil_div(attn.shape.kv_len, kMaskTile);
    const int ranks = ceil_div(attn.shape.q_len, (requests.q_offsets ? 1 : kMaskTilesPerTile) * kMaskTile);
    const gpu::RasterOrder order(problem.q.shape[0], attn.shape.heads, ranks, attn.group(),
                                 PrefillKernel::kLastTilesPerCta * target.sm_count * (requests.q_offsets ? 2 : 1));
    const int ctas = min(order.work_count(), target.sm_count), box_keys = problem.contiguous_keys();
    const TmaTensor q(problem.q, kMaskTile);
    const ForwardParams dense{q,
                              {problem.k, box_keys},
                              {problem.v, box_keys},
                              q,
                              {},
                              nullptr,
                              attn,
                              problem.lse,
                              {},
                              {},
                              order,
                              TileCounter(executor, order.work_count(), ctas),
                              0,
                              attn.score_options.scale * kLog2E};
    launch_ctas<PrefillKernel>(
        executor, ctas,
        {dense, requests, problem.call.page_table, problem.out, box_keys, problem.call.prefill_from, ranks});
  }
};

}  // namespace anymask::sm90
