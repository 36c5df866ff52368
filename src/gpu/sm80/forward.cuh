// The forward kernel. A CTA of four warps owns one or two mask tiles of queries, and takes 64 keys at a time:
//
//   two stages   | wait | load the next K and V | S = Q Kᵀ, softmax |                       | O += P V |
//   one stage    | wait | load V                | S = Q Kᵀ, softmax | wait, load the next K | O += P V |
//
// Warp w has rows 16w to 16w + 15 of each mask tile, which is how a plan's words are laid out. At head dim 128 a thread
// holds O (128 registers) and S (64), and two CTAs share an SM.
#pragma once

#include "gpu/common/forward.cuh"
#include "gpu/sm80/cta.cuh"

namespace anymask::sm80 {

struct ForwardParams {
  AsyncTensor q, k, v, out;
  AttentionParams attn;
  View lse;
  gpu::RasterOrder order;
  int stages;
};

template <class Variant>
class ForwardKernel {
  using Element = typename Variant::Element;
  using Mod = typename Variant::Mod;
  static constexpr ForwardShape kShape = Variant::kShape;
  static constexpr int kDim = kShape.dim, kValueDim = kShape.value_dim;

 public:
  static constexpr int kMaskTiles = kShape.q_mask_tiles, kThreads = 128, kCtasPerSm = kShape.ctas_per_sm;
  using Params = ForwardParams;

  struct Shared {
    struct Stage {
      tile::SharedTile<Element, kMaskTile, kDim> k;
      tile::SharedTile<Element, kMaskTile, kValueDim> v;
    };
    tile::SharedTile<Element, kMaskTiles * kMaskTile, kDim> q;  // and at the end, O
    Stage first_stage;

    ANYMASK_DEVICE Stage& stage(int n) { return (&first_stage)[n]; }
  };
  static_assert(sizeof(Shared) <= Variant::kSharedBytes && kValueDim <= kDim);

  static void launch(Executor& executor, const ForwardProblem& problem, const Target& target) {
    constexpr int kLastTilesPerSm = 6;
    const gpu::RasterOrder order = gpu::forward_order(problem.attn, kMaskTiles, kLastTilesPerSm * target.sm_count);
    const int stages = stages_for<Shared>(target, kThreads);
    gpu::launch<run_cta<ForwardKernel>>(
        executor, order.work_count(), kThreads, bytes_with<Shared>(stages),
        Params{problem.q, problem.k, problem.v, problem.out, problem.attn, problem.lse, order, stages});
  }

  ANYMASK_DEVICE ForwardKernel(const Params& params, Shared& shared)
      : params_(params), attn_(params.attn), shared_(shared) {}

  ANYMASK_DEVICE void run() {
    constexpr int kCtasPerTile = kMaskTilesPerTile / kMaskTiles;
    const auto [batch, head, rank] = params_.order.at(blockIdx.x);
    head_ = attn_.head_mask(batch, head);
    const planning::WorkTile work = attn_.plan.longest<Major::kQuery>(head_, rank / kCtasPerTile);
    row_ = work.tile * kMaskTilesPerTile + rank % kCtasPerTile;
    Tiles tiles(attn_.plan, row_);
    tiles.start(head_, work.mask_tiles);
    if (!tiles.done()) mainloop(tiles);
    epilogue();
  }

 private:
  using Tiles = TileIterator<Major::kQuery, kMaskTiles>;
  using Softmax = tile::Softmax<Element>;
  using LongSum = tile::LongSum<Element, kMaskTiles * kValueDim / 2>;

  ANYMASK_DEVICE void mainloop(Tiles& tiles) {
    const Range valid_keys = attn_.plan.valid_ranges(head_.band, head_.batch).keys;
    const int kv_head = attn_.kv_head(head_.head);
    const auto load = [&](const AsyncTensor& tensor, auto& tile, int column) {
      tensor.load<kThreads>(tile, head_.batch, kv_head, column * kMaskTile, valid_keys);
    };
    const bool staged = params_.stages > 1;
    auto kv = tiles.next(head_);
    params_.q.load<kThreads>(shared_.q, head_.batch, head_.head, row_ * kMaskTile, {0, attn_.shape.q_len});
    load(params_.k, shared_.stage(0).k, kv.index);
    if (staged) load(params_.v, shared_.stage(0).v, kv.index);

    typename LongSum::Totals totals;
    LongSum long_sum(totals);
    auto& all_out = reinterpret_cast<tile::Accumulator<kMaskTiles * kValueDim>&>(out_);
    for (int stage = 0;;) {
      auto& now = shared_.stage(stage);
      auto& next = shared_.stage(stage ^= staged);
      const bool more = !tiles.done();
      uint32_t visible[kMaskTiles];
      const bool partial = fetch_bits(kv, visible);
      wait_for_tiles();
      if (staged && more) load(params_.k, next.k, tiles.next_index());
      if (!staged || more) load(params_.v, next.v, staged ? tiles.next_index() : kv.index);

      tile::Accumulator<kMaskTile> scores[kMaskTiles] = {};
      tile::warp_gemm<kDim>(scores, tile::operand_a(shared_.q, warp_row()), tile::operand_b(now.k));
      if (!staged) {
        wait_for_tiles();
        if (more) load(params_.k, next.k, tiles.next_index());
      }
      tile::Packed<kMaskTile> p[kMaskTiles];
#pragma unroll
      for (int m = 0; m < kMaskTiles; ++m) softmax_step(m, kv.index, partial, visible[m], scores[m], p[m], long_sum);
      tile::warp_gemm<kMaskTile>(out_, p, tile::operand_b<true>(now.v));
      if (!more) return long_sum.finish(all_out);
      long_sum.count(all_out);
      kv = tiles.next(head_);
    }
  }

  ANYMASK_DEVICE static int warp_row() { return ptx::thread_index() / 32 * kWarpRows; }

  ANYMASK_DEVICE gpu::TileFragment<Major::kQuery> fragment(int m, int column) const {
    return {attn_, head_, row_ + m, column, ptx::thread_in_warpgroup()};
  }

  /// Says whether any pair is hidden.
  ANYMASK_DEVICE bool fetch_bits(const typename Tiles::Tile& kv, uint32_t (&visible)[kMaskTiles]) const {
    const bool partial = kv.refs[0] != kFullRef || kv.refs[kMaskTiles - 1] != kFullRef;
#pragma unroll
    for (int m = 0; m < kMaskTiles; ++m) {
      visible[m] = partial ? fragment(m, kv.index).visible(kv.refs[m]) : kAllVisible;
    }
    return partial;
  }

  ANYMASK_DEVICE void softmax_step(int m, int column, bool partial, uint32_t visible,
                                   tile::Accumulator<kMaskTile>& scores, tile::Packed<kMaskTile>& p,
                                   const LongSum& long_sum) {
    float rescale[2] = {1, 1};
    fragment(m, column).template modify<Mod>(scores, visible);
    if (partial) tile::apply_mask<32>(scores, visible, -kInfinity);
    if (softmax_[m].step(scores, p, rescale, scale()))
      tile::scale_rows(out_[m], rescale), long_sum.scale_rows(rescale, Range{0, kValueDim / 2} + m * kValueDim / 2);
    if (!Mod::kIsIdentity && attn_.dropout) tile::apply_mask(p, fragment(m, column).kept());
  }

  ANYMASK_DEVICE float scale() const { return Mod::softmax_scale(attn_.score_options); }

  ANYMASK_DEVICE void epilogue() {
    __syncwarp();
#pragma unroll
    for (int m = 0; m < kMaskTiles; ++m) {
      float rescale[2];
      gpu::finish_rows(rescale, softmax_[m], scale(), attn_, params_.lse,
                       {head_.batch, head_.head, {0, attn_.shape.q_len}, row_ + m});
      const int row = m * kMaskTile + warp_row();
      params_.out.store(shared_.q, row, 0, head_.batch, head_.head, row_ * kMaskTile + row, out_[m], rescale);
    }
  }

  const Params& params_;
  const AttentionParams& attn_;
  Shared& shared_;
  HeadMask head_;
  int row_;
  Softmax softmax_[kMaskTiles];
  tile::Accumulator<kValueDim> out_[kMaskTiles] = {};
};

}  // namespace anymask::sm80
