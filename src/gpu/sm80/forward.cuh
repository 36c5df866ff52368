// The forward kernel. A block of four warps owns one or two cells of queries, and takes one cell of keys at a time:
//
//   two stages   | wait | copy the next K and V | S = Q Kᵀ, weigh it |                      | O += P V |
//   one stage    | wait | copy V                | S = Q Kᵀ, weigh it | wait, copy the next K | O += P V |
//
// Warp w has rows 16w to 16w + 15 of each cell, which is how a plan's words are laid out. At head dim 128 a thread
// holds O (128 registers) and S (64), and two blocks share a multiprocessor.
#pragma once

#include "gpu/common/raster_order.h"
#include "gpu/sm80/cta.cuh"
#include "gpu/tile/softmax.cuh"

namespace anymask::portable {

struct ForwardParams {
  Heads q, k, v, out;
  Setting setting;
  View lse;
  gpu::WorkOrder order;
  int stages;
};

template <class Element, int kShapeIndex, bool kWithOptions, Generation kGeneration>
class ForwardKernel {
  static constexpr ForwardShape kShape = kForwardShapes[kShapeIndex];
  static constexpr int kDim = kShape.dim, kValueDim = kShape.value_dim;

 public:
  static constexpr int kCells = kShape.query_cells, kThreads = 128;
  using Params = ForwardParams;

  struct Shared {
    struct Stage {
      tile::SharedTile<Element, kCell, kDim> k;
      tile::SharedTile<Element, kCell, kValueDim> v;
    };
    tile::SharedTile<Element, kCells * kCell, kDim> q;  // and at the end, O
    Stage first_stage;

    ANYMASK_DEVICE Stage& stage(int n) { return (&first_stage)[n]; }
  };
  static_assert(sizeof(Shared) <= kShape.card && kValueDim <= kDim);

  ANYMASK_DEVICE ForwardKernel(const Params& params, Shared& shared)
      : params_(params), setting_(params.setting), shared_(shared) {}

  ANYMASK_DEVICE void run() {
    constexpr int kBlocksPerTile = planning::kTileCells / kCells;
    const auto [batch, head, rank] = params_.order.at(blockIdx.x);
    head_ = tile::Head::of(setting_, batch, head);
    const planning::Piece piece = setting_.plan.longest<Major::kQuery>(head_.band, head_.plane, rank / kBlocksPerTile);
    row_ = piece.tile * planning::kTileCells + rank % kBlocksPerTile;
    Walk walk(setting_.plan, row_);
    walk.start(head_, piece.cells);
    if (!walk.done()) attend(walk);
    store();
  }

 private:
  using Walk = tile::Walk<Major::kQuery, kCells>;
  using Softmax = tile::Softmax<Element>;

  ANYMASK_DEVICE void attend(Walk& walk) {
    const Range live_keys = setting_.plan.extent(head_.band, head_.batch).keys;
    const int kv_head = setting_.kv_head(head_.head);
    const auto load = [&](const Heads& tensor, auto& tile, int column) {
      tensor.load<kThreads>(tile, head_.batch, kv_head, column * kCell, live_keys);
    };
    const bool staged = params_.stages > 1;
    typename Walk::Stop stop = walk.next(head_);
    params_.q.load<kThreads>(shared_.q, head_.batch, head_.head, row_ * kCell, {0, setting_.shape.q_len});
    load(params_.k, shared_.stage(0).k, stop.index);
    if (staged) load(params_.v, shared_.stage(0).v, stop.index);

    for (int stage = 0;;) {
      auto& now = shared_.stage(stage);
      auto& next = shared_.stage(stage ^= staged);
      const bool more = !walk.done();
      uint32_t visible[kCells];
      const bool mixed = fetch_bits(stop, visible);
      wait_for_tiles();
      if (staged && more) load(params_.k, next.k, walk.next_index());
      if (!staged || more) load(params_.v, next.v, staged ? walk.next_index() : stop.index);

      tile::Accumulator<kCell> scores[kCells] = {};
      tile::add_product<kDim>(scores, tile::left(shared_.q, warp_row()), tile::right(now.k));
      if (!staged) {
        wait_for_tiles();
        if (more) load(params_.k, next.k, walk.next_index());
      }
      tile::Packed<kCell> weights[kCells];
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell)
        weigh(cell, stop.index, mixed, visible[cell], scores[cell], weights[cell]);
      tile::add_product<kCell>(out_, weights, tile::right<true>(now.v));
      if (!more) return;
      stop = walk.next(head_);
    }
  }

  ANYMASK_DEVICE static int warp_row() { return ptx::thread_index() / 32 * tile::kWarpRows; }

  ANYMASK_DEVICE tile::CellShare<Major::kQuery> share(int cell, int column) const {
    return {setting_, head_, row_ + cell, column, ptx::thread_in_warpgroup()};
  }

  /// Says whether any pair is hidden.
  ANYMASK_DEVICE bool fetch_bits(const typename Walk::Stop& stop, uint32_t (&visible)[kCells]) const {
    const bool mixed = stop.slots[0] != planning::kFullSlot || stop.slots[kCells - 1] != planning::kFullSlot;
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      visible[cell] = mixed ? share(cell, stop.index).visible(stop.slots[cell]) : planning::kAllVisible;
    }
    return mixed;
  }

  ANYMASK_DEVICE void weigh(int cell, int column, bool mixed, uint32_t visible, tile::Accumulator<kCell>& scores,
                            tile::Packed<kCell>& weights) {
    float unused[32], factor[2] = {1, 1};
    if constexpr (kWithOptions) share(cell, column).apply_options(scores, 0, visible, unused);
    if (mixed) tile::keep<32>(scores, visible, -kInfinity);
    if (softmax_[cell].weigh(scores, weights, factor, scale())) tile::scale_rows(out_[cell], factor);
    if (kWithOptions && setting_.dropout) tile::keep(weights, share(cell, column).kept());
  }

  ANYMASK_DEVICE float scale() const { return kWithOptions ? 1 : setting_.scoring.scale; }

  ANYMASK_DEVICE void store() {
    __syncwarp();
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      float factor[2];
      softmax_[cell].finish(factor, scale(), setting_, params_.lse, head_.batch, head_.head, row_ + cell);
      const int row = cell * kCell + warp_row();
      params_.out.store(shared_.q, row, 0, head_.batch, head_.head, row_ * kCell + row, out_[cell], factor);
    }
  }

  const Params& params_;
  const Setting& setting_;
  Shared& shared_;
  tile::Head head_;
  int row_;
  Softmax softmax_[kCells];
  tile::Accumulator<kValueDim> out_[kCells] = {};
};

}  // namespace anymask::portable
