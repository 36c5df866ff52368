// The backward kernel. A CTA owns one or two mask tiles of keys, 16 keys for each warp, and streams 64 queries at a
// time past them. As on sm90, S is transposed, so that P and dS stay in registers for the dV and dK GEMMs:
//
//   | wait | dPᵀ = V dOᵀ | Sᵀ = K Qᵀ | Pᵀ, dSᵀ | dV += Pᵀ dO | exchange dS | dQ = dS K, add it | dK += dSᵀ Q |
//
// With two stages, the next Q and dO are loaded from the start of the iteration; with one, dO is loaded from the
// exchange on, and Q at the end. Of two warps that share a warp scheduler, the second starts its loads later and does
// dK before dQ, so that one has GEMMs to issue while the other loads or adds.
//
// At head dim 256, dK and dV take two warps for each 16 keys. Each has half of the queries, and they exchange P too.
//
// A compact variant keeps just three buffers: V is loaded again in each iteration, to where Q will be, and dS goes
// where dO was. It has no room to exchange P, so there both warps compute S for all the queries.
#pragma once

#include <type_traits>

#include "gpu/common/backward_schedule.cuh"
#include "gpu/common/softmax_backward.cuh"
#include "gpu/sm80/cta.cuh"

namespace anymask::sm80 {

struct BackwardParams {
  AsyncTensor q, k, v, d_out, dk, dv;
  AttentionParams attn;
  gpu::BackwardSchedule schedule;
  const RowStatistics* statistics;
  BiasGradients d_biases;
  int stages;
  gpu::RunsIf condition;
};

template <class Variant>
class BackwardKernel {
  using Element = typename Variant::Element;
  using Mod = typename Variant::Mod;
  static constexpr BackwardShape kShape = Variant::kShape;
  static constexpr int kDim = kShape.dim, kKvMaskTiles = kShape.kv_mask_tiles, kShares = kShape.column_shares;
  static constexpr bool kCompact = kShape.compact;
  static constexpr int kKeys = kKvMaskTiles * kMaskTile, kColumns = kDim / kShares, kWarps = 4 * kKvMaskTiles * kShares;
  static_assert(kShape.value_dim == kDim && (!kCompact || kKvMaskTiles == 1));
  using Keys = tile::SharedTile<Element, kKeys, kDim>;
  static constexpr bool kSharesScores = kShares > 1 && !kCompact;
  static constexpr int kQueries = kSharesScores ? kMaskTile / kShares : kMaskTile;
  /// dSᵀ, and then Pᵀ if scores are shared.
  using Exchange = tile::SharedTile<Element, kKeys, (kSharesScores ? 2 : 1) * kMaskTile>;

  struct QueryStage {
    tile::SharedTile<Element, kMaskTile, kDim> q, d_out;
  };
  struct RoomyShared {
    using Stage = QueryStage;
    Keys k, v;
    Exchange exchange;
    Stage first_stage;
  };
  struct CompactShared {
    using Stage = QueryStage;
    Keys k;
    Stage first_stage;
  };

 public:
  static constexpr int kThreads = 32 * kWarps;
  using Params = BackwardParams;
  using Shared = std::conditional_t<kCompact, CompactShared, RoomyShared>;
  static_assert(sizeof(Shared) <= Variant::kSharedBytes);

  static void launch(Executor& executor, const BackwardProblem& problem, const Target& target) {
    constexpr gpu::BackwardTiling kTiling{kKvMaskTiles, kDim};
    const auto schedules =
        gpu::schedule_backward(executor, target, problem, kTiling, kTiling, target.sm_count * 256 / kThreads);
    const gpu::BackwardSchedule& schedule = schedules.own;
    const int stages = kCompact ? 1 : stages_for<Shared>(target, kThreads);
    gpu::launch_backward<Variant>([&]<class Own>(Own, gpu::RunsIf condition) {
      gpu::launch<run_cta<BackwardKernel<Own>>>(
          executor, schedule.work_count, kThreads, bytes_with<Shared>(stages),
          Params{problem.q, problem.k, problem.v, problem.d_out, problem.dk, problem.dv, problem.attn, schedule,
                 problem.preprocess.statistics, problem.d_biases, stages, condition});
    });
    gpu::postprocess_dq(executor, problem, schedules, gpu::DqOrder::kByFloats);
  }

  ANYMASK_DEVICE BackwardKernel(const Params& params, Shared& shared)
      : params_(params), attn_(params.attn), shared_(shared) {}

  ANYMASK_DEVICE void run() {
    if (!gpu::is_wanted(params_.condition, params_.schedule)) return;
    const int work_index = claim();
    gpu::KvWorkTile work = gpu::KvWorkTile::of(attn_, params_.schedule, work_index);
    if (!work.exists()) return;
    column_ = work.column;
    kv_head_ = work.kv_head;
    typename LongSum::Totals totals;
    LongSum long_sum(totals);
    for (int head = work.heads.begin, loaded = false; head < work.heads.end; ++head) {
      head_ = attn_.head_mask(work.batch, head);
      Tiles tiles(attn_.plan, column_);
      tiles.start(head_, work.rows);
      if (tiles.done()) continue;
      valid_queries_ = valid().queries;
      if (!loaded) load_keys(params_.k, shared_.k);
      if (!loaded && !kCompact) load_keys(params_.v, values());
      loaded = true;
      if constexpr (!kCompact) {
        if (params_.stages == 1) __syncthreads();
        load_stage(tiles.next_index());
      }
      while (!tiles.done()) iterate(tiles), long_sum.count(dk_[0], dv_[0]);
    }
    long_sum.finish(dk_[0], dv_[0]);
    epilogue(gpu::KvWorkTile::of(attn_, params_.schedule, work_index));
  }

 private:
  using Tiles = TileIterator<Major::kKey, kKvMaskTiles>;
  using LongSum = tile::LongSum<Element, kColumns>;

  /// CTAs wait for those with earlier work tiles, which must therefore be the ones that started earlier.
  ANYMASK_DEVICE int claim() const {
    int& place = *reinterpret_cast<int*>(&shared_);
    if (threadIdx.x == 0) place = atomicAdd(params_.schedule.next_work, 1);
    __syncthreads();
    const int work_index = place;
    __syncthreads();
    return work_index;
  }

  ANYMASK_DEVICE void iterate(Tiles& tiles) {
    const auto q_tile = tiles.next(head_);
    const bool staged = params_.stages > 1;
    const int dq_tile = attn_.q_tile_index(head_.batch, head_.head, q_tile.index);
    const int own_half = warp_row() / kMaskTile,
              ref = q_tile.refs[0] + (q_tile.refs[kKvMaskTiles - 1] - q_tile.refs[0]) * own_half;
    const gpu::TileFragment<Major::kKey> fragment{attn_, head_, q_tile.index, column_ + own_half,
                                                  ptx::thread_in_warpgroup()};
    const RowStatistics& rows = params_.statistics[dq_tile];
    const bool partial = ref != kFullRef;
    const int first_query = kSharesScores ? first_column() / kColumns * kQueries : 0, first = first_query / 2;
    const uint32_t visible = partial ? fragment.visible(ref) >> first : kAllVisible;
    QueryStage& now = stage(stage_);
    stage_ ^= staged;

    tile::Accumulator<kQueries> scores[1] = {}, dp[1] = {};
    if constexpr (kCompact) {
      __syncthreads();
      load_keys(params_.v, values());
      load_queries(params_.d_out, now.d_out, q_tile.index);
    }
    wait_for_tiles();
    const bool copies = staged && !tiles.done();
    if (copies && !is_second()) load_stage(tiles.next_index());
    if constexpr (Mod::kIsIdentity)
      gpu::preset_scores(scores[0], {rows.lse_log2 + gpu::first_query(first)}, attn_.score_options.scale);
    tile::warp_gemm<kDim>(dp, tile::operand_a(values(), warp_row()), tile::operand_b(now.d_out, first_query));
    if constexpr (kCompact) {
      __syncthreads();
      load_queries(params_.q, now.q, q_tile.index);
      wait_for_tiles();
    }
    if (copies && is_second()) load_stage(tiles.next_index());
    tile::warp_gemm<kDim>(scores, tile::operand_a(shared_.k, warp_row()), tile::operand_b(now.q, first_query));

    tile::Packed<kQueries> p[1], ds[1];
    const bool owns_scores = kSharesScores || first_column() == 0;
    if constexpr (!Mod::kIsIdentity) {
      const uint32_t kept = attn_.dropout ? fragment.kept() >> first : kAllVisible;
      gpu::compute_ds_with_score_mod<Element, Mod>(p[0], ds[0], scores[0], dp[0], fragment, visible, kept, rows, first,
                                                   params_.d_biases, owns_scores);
    } else {
      if (partial) tile::apply_mask<kQueries / 2>(scores[0], visible, -kInfinity);
      gpu::recompute_p<Element>(p[0], scores[0], attn_.score_options.scale);
      const auto pair = [&](int n) { return float2{scores[0][n], scores[0][n + 1]}; };
      gpu::compute_ds<Element>(ds[0], pair, dp[0], {rows.delta + gpu::first_query(first)});
    }

    const auto d_outs = tile::operand_b<true>(now.d_out, first_column()),
               queries = tile::operand_b<true>(now.q, first_column());
    if constexpr (kSharesScores) {
      tile::write_rows<kQueries>(exchange(), warp_row(), kMaskTile + first_query, p[0]);
    } else {
      tile::warp_gemm<kMaskTile>(dv_, p, d_outs);
    }
    if constexpr (kCompact) __syncthreads();
    if (owns_scores) tile::write_rows<kQueries>(exchange(), warp_row(), first_query, ds[0]);
    __syncthreads();
    const bool refills = !kCompact && !staged && !tiles.done();
    if (refills && !kSharesScores) load_queries(params_.d_out, now.d_out, tiles.next_index());
    if constexpr (!kSharesScores) {
      if (is_second()) tile::warp_gemm<kMaskTile>(dk_, ds, queries);
    }
    add_dq(q_tile.index, dq_tile);
    if constexpr (kSharesScores) {
      tile::warp_gemm<kMaskTile>(dv_, tile::operand_a(exchange(), warp_row(), kMaskTile), d_outs);
      tile::warp_gemm<kMaskTile>(dk_, tile::operand_a(exchange(), warp_row()), queries);
    } else {
      if (!is_second()) tile::warp_gemm<kMaskTile>(dk_, ds, queries);
    }
    if (!refills) return;
    __syncthreads();
    kSharesScores ? load_stage(tiles.next_index()) : load_queries(params_.q, now.q, tiles.next_index());
  }

  /// Each warp takes 16 queries, and a share of the columns.
  ANYMASK_DEVICE void add_dq(int row, int dq_tile) const {
    constexpr int kOwnColumns = kDim / (kWarps / 4), kAtOnce = kDim == 128 ? 64 : 32;
    const bool ordered = params_.schedule.deterministic;
    const gpu::OrderedSemaphore semaphore(params_.schedule.dq_semaphores[ordered ? dq_tile : 0]);
    if (ordered) semaphore.wait_for(gpu::dq_position<kKvMaskTiles>(attn_.plan, head_, row, column_));
#pragma unroll 1
    for (int part = 0; part < kOwnColumns; part += kAtOnce) {
      const int column = warp() / 4 * kOwnColumns + part;
      tile::Accumulator<kAtOnce> dq[1] = {};
      tile::warp_gemm<kKeys>(dq, tile::operand_a<true>(exchange(), warp() % 4 * kWarpRows),
                             tile::operand_b<true>(shared_.k, column));
      gpu::add_dq_by_floats<kDim>(params_.schedule, dq_tile, warp() % 4, column, dq[0]);
    }
    if (!ordered) return;
    __syncthreads();
    if (warp() == 0) semaphore.pass_on(column_ / kKvMaskTiles);
  }

  /// dK is staged where K was, and dV where V was.
  ANYMASK_DEVICE void epilogue(const gpu::KvWorkTile& work) {
    __syncthreads();
    if (!gpu::combine_splits<kWarps>(params_.schedule, work, warp(), dk_[0], dv_[0])) return;
    const float scale = attn_.score_options.scale;
    const int token = work.column * kMaskTile + warp_row();
    params_.dk.store(shared_.k, warp_row(), first_column(), work.batch, work.kv_head, token, dk_[0], {scale, scale});
    params_.dv.store(values(), warp_row(), first_column(), work.batch, work.kv_head, token, dv_[0], {1, 1});
  }

  ANYMASK_DEVICE planning::ValidRanges valid() const { return attn_.plan.valid_ranges(head_.band, head_.batch); }

  ANYMASK_DEVICE void load_keys(const AsyncTensor& tensor, Keys& tile) const {
    tensor.load<kThreads>(tile, head_.batch, kv_head_, column_ * kMaskTile, valid().keys);
  }

  template <class Tile>
  ANYMASK_DEVICE void load_queries(const AsyncTensor& tensor, Tile& tile, int row) const {
    tensor.load<kThreads>(tile, head_.batch, head_.head, row * kMaskTile, valid_queries_);
  }

  ANYMASK_DEVICE void load_stage(int row) const {
    const auto* rows = params_.statistics + attn_.q_tile_index(head_.batch, head_.head, row);
    if (ptx::thread_index() < sizeof(*rows) / 32)
      ptx::prefetch(reinterpret_cast<const std::byte*>(rows) + 32 * ptx::thread_index());
    load_queries(params_.q, stage(stage_).q, row);
    load_queries(params_.d_out, stage(stage_).d_out, row);
  }

  ANYMASK_DEVICE static int warp() { return ptx::thread_index() / 32; }
  ANYMASK_DEVICE static bool is_second() { return kWarps > 4 && warp() >= 4; }
  ANYMASK_DEVICE static int warp_row() { return warp() % (4 * kKvMaskTiles) * kWarpRows; }
  ANYMASK_DEVICE static int first_column() { return kShares == 1 ? 0 : warp() / (4 * kKvMaskTiles) * kColumns; }
  ANYMASK_DEVICE QueryStage& stage(int n) const { return (&shared_.first_stage)[n]; }

  ANYMASK_DEVICE Keys& values() const {
    if constexpr (kCompact) {
      return stage(0).q;
    } else {
      return shared_.v;
    }
  }

  ANYMASK_DEVICE Exchange& exchange() const {
    if constexpr (kCompact) {
      return reinterpret_cast<Exchange&>(stage(0).d_out);
    } else {
      return shared_.exchange;
    }
  }

  const Params& params_;
  const AttentionParams& attn_;
  Shared& shared_;
  HeadMask head_;
  Range valid_queries_;
  int kv_head_, column_, stage_ = 0;
  tile::Accumulator<kColumns> dk_[1] = {}, dv_[1] = {};
};

}  // namespace anymask::sm80
