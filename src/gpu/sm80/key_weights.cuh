// The sum of each key's weights. A block of four warps owns one cell of keys and streams queries past it, as the
// backward pass does. Scores are transposed, so a key's sum stays in the registers of four lanes.
#pragma once

#include "gpu/common/raster_order.h"
#include "gpu/sm80/cta.cuh"

namespace anymask::portable {

struct KeyWeightsParams {
  Heads q, k;
  Setting setting;
  View lse, totals;
  gpu::WorkOrder order;
};

template <class Element, Generation kGeneration>
class KeyWeightsKernel {
 public:
  static constexpr int kThreads = 128;
  using Params = KeyWeightsParams;

  struct Shared {
    /// There is one for each 64 columns of the head dim.
    struct Stage {
      tile::SharedTile<Element, kCell, kCell> q, k;
    };
    float lse[kCell];
    Stage first_stage;

    ANYMASK_DEVICE Stage& at(int column) { return (&first_stage)[column / kCell]; }
  };

  ANYMASK_DEVICE KeyWeightsKernel(const Params& params, Shared& shared)
      : params_(params), setting_(params.setting), shared_(shared) {}

  ANYMASK_DEVICE void run() {
    const auto [batch, head_index, column] = params_.order.at(blockIdx.x);
    const tile::Head head = tile::Head::of(setting_, batch, head_index);
    const int thread = ptx::thread_index(), dim = params_.k.dim;
    tile::Walk<Major::kKey, 1> walk(setting_.plan, column);
    walk.start(head, planning::cells_of(head.band.seen_from<Major::kKey>().seen_by(planning::tokens_of(column))));
    for (int d = 0; d < dim && !walk.done(); d += kCell) {
      params_.k.from_column(d).load<kThreads>(shared_.at(d).k, head.batch, setting_.kv_head(head.head), column * kCell,
                                              {0, setting_.shape.kv_len});
    }
    float totals[2] = {};
    while (!walk.done()) {
      const auto stop = walk.next(head);
      const int first = stop.index * kCell;
      for (int d = 0; d < dim; d += kCell)
        params_.q.from_column(d).load<kThreads>(shared_.at(d).q, head.batch, head.head, first,
                                                {0, setting_.shape.q_len});
      if (thread < kCell)
        shared_.lse[thread] = lse_or_infinity(setting_, params_.lse, head.batch, head.head, first + thread);
      add_cell(totals, {setting_, head, stop.index, column, thread}, stop.slots[0]);
      __syncthreads();
    }
    for (int half = 0; half < 2; ++half) {
      const float total = tile::row_sum(totals[half]);
      const int key = column * kCell + planning::cell_row(thread, 2 * half);
      if (thread % 4 == 0 && key < setting_.shape.kv_len)
        params_.totals.as<float>()[params_.totals.offset(head.batch, head.head, key)] = total;
    }
  }

 private:
  ANYMASK_DEVICE void add_cell(float (&totals)[2], const tile::CellShare<Major::kKey>& share, int slot) const {
    const uint32_t visible = share.visible(slot);
    wait_for_tiles();
    tile::Accumulator<kCell> scores[1] = {}, unused;
    for (int d = 0; d < params_.k.dim; d += kCell) {
      tile::add_product<kCell>(scores, tile::left(shared_.at(d).k, share.thread / 32 * tile::kWarpRows),
                               tile::right(shared_.at(d).q));
    }
    share.apply_options(scores[0], 0, visible, unused);
    tile::keep<32>(scores[0], visible, -kInfinity);
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const float exponent = (scores[0][n] - shared_.lse[planning::cell_column(share.thread, n)]) * kLog2E;
      totals[tile::half_of(n)] += ptx::exp2(exponent > 0 ? 0 : exponent);
    }
  }

  const Params& params_;
  const Setting& setting_;
  Shared& shared_;
};

}  // namespace anymask::portable
