// The column sums of P. A CTA of four warps owns 64 keys and streams queries past them, as the backward pass does. S is
// transposed, so a key's sum stays in the registers of four lanes.
#pragma once

#include "gpu/common/raster_order.h"
#include "gpu/sm80/cta.cuh"

namespace anymask::sm80 {

struct KeyWeightsParams {
  AsyncTensor q, k;
  AttentionParams attn;
  View lse, totals;
  gpu::RasterOrder order;
};

template <class Variant>
class KeyWeightsKernel {
 public:
  static constexpr int kThreads = 128;
  using Params = KeyWeightsParams;

  struct Shared {
    /// There is one for each 64 columns of the head dim.
    struct Stage {
      tile::SharedTile<typename Variant::Element, kMaskTile, kMaskTile> q, k;
    };
    float lse[kMaskTile];
    Stage first_stage;

    ANYMASK_DEVICE Stage& at(int column) { return (&first_stage)[column / kMaskTile]; }
  };

  static void launch(Executor& executor, const KeyWeightsProblem& problem, const Target& /*target*/) {
    const AttentionParams& attn = problem.attn;
    const gpu::RasterOrder order(attn.shape.batch, attn.shape.heads, attn.plan.columns, attn.group(), 0);
    gpu::launch<run_cta<KeyWeightsKernel>>(executor, order.work_count(), kThreads,
                                           bytes_with<Shared>(ceil_div(problem.k.shape[3], kMaskTile)),
                                           Params{problem.q, problem.k, attn, problem.lse, problem.totals, order});
  }

  ANYMASK_DEVICE KeyWeightsKernel(const Params& params, Shared& shared)
      : params_(params), attn_(params.attn), shared_(shared) {}

  ANYMASK_DEVICE void run() {
    const auto [batch, head_index, column] = params_.order.at(blockIdx.x);
    const HeadMask head = attn_.head_mask(batch, head_index);
    const int thread = ptx::thread_index(), dim = params_.k.row_bytes / 2;
    TileIterator<Major::kKey> tiles(attn_.plan, column, head);
    for (int d = 0; d < dim && !tiles.done(); d += kMaskTile) {
      params_.k.from_byte(2 * d).load<kThreads>(shared_.at(d).k, head.batch, attn_.kv_head(head.head),
                                                column * kMaskTile, {0, attn_.shape.kv_len});
    }
    float totals[2] = {};
    while (!tiles.done()) {
      const auto q_tile = tiles.next(head);
      const int first = q_tile.index * kMaskTile;
      for (int d = 0; d < dim; d += kMaskTile)
        params_.q.from_byte(2 * d).load<kThreads>(shared_.at(d).q, head.batch, head.head, first,
                                                  {0, attn_.shape.q_len});
      if (thread < kMaskTile)
        shared_.lse[thread] = lse_or_infinity(attn_, params_.lse, head.batch, head.head, first + thread);
      add_tile(totals, {attn_, head, q_tile.index, column, thread}, q_tile.refs[0]);
      __syncthreads();
    }
    for (int half = 0; half < 2; ++half) {
      const float total = tile::row_sum(totals[half]);
      const int key = column * kMaskTile + fragment_row(thread, 2 * half);
      if (thread % 4 == 0 && key < attn_.shape.kv_len)
        params_.totals.as<float>()[params_.totals.offset(head.batch, head.head, key)] = total;
    }
  }

 private:
  ANYMASK_DEVICE void add_tile(float (&totals)[2], const gpu::TileFragment<Major::kKey>& fragment, int ref) const {
    const uint32_t visible = fragment.visible(ref);
    wait_for_tiles();
    tile::Accumulator<kMaskTile> scores[1] = {};
    for (int d = 0; 2 * d < params_.k.row_bytes; d += kMaskTile) {
      tile::warp_gemm<kMaskTile>(scores, tile::operand_a(shared_.at(d).k, fragment.thread / 32 * kWarpRows),
                                 tile::operand_b(shared_.at(d).q));
    }
    fragment.modify<RuntimeScoreMod>(scores[0], visible);
    tile::apply_mask<32>(scores[0], visible, -kInfinity);
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const float exponent = (scores[0][n] - shared_.lse[fragment_column(fragment.thread, n)]) * kLog2E;
      totals[half_of(n)] += ptx::exp2(exponent > 0 ? 0 : exponent);
    }
  }

  const Params& params_;
  const AttentionParams& attn_;
  Shared& shared_;
};

}  // namespace anymask::sm80
