// The backward kernel. A CTA owns one or two mask tiles of keys, and streams 64 queries at a time past them. As on
// sm90, S is transposed, so that P and dS can stay in registers for the dV and dK GEMMs:
//
//   | wait | dPᵀ = V dOᵀ | Sᵀ = K Qᵀ | Pᵀ, dSᵀ | dV += Pᵀ dO | dK += dSᵀ Q | exchange dS | dQ = dS K, add it |
//
// Every warp loads its own operands, so the bound is shared memory's bandwidth, and a warp's share of each GEMM should
// be nearly square. It therefore has 16 keys of each mask tile, and takes 32 queries at a time if there are two.
//
// Above head dim 64, dK and dV take two warps for the same keys. Each has half of the queries for S, and half of the
// columns for dK and dV, so they exchange P too. The two share a warp scheduler. So that one has GEMMs to issue while
// the other loads or adds, the first loads after S and the second before, and the second does dQ first.
//
// With two stages, the next Q and dO are loaded beside S; with one, beside dQ.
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
  static constexpr int kKeys = kKvMaskTiles * kMaskTile, kColumns = kDim / kShares, kWarps = 4 * kShares;
  static_assert(kShape.value_dim == kDim && (!kCompact || kKvMaskTiles == 1));
  using Keys = tile::SharedTile<Element, kKeys, kDim>;
  static constexpr bool kSharesScores = kShares > 1 && !kCompact;
  static constexpr int kQueries = kSharesScores || kKvMaskTiles > 1 ? kMaskTile / 2 : kMaskTile;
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
    // At head dim 64, a score modifier leaves registers for only one mask tile.
    using General =
        std::conditional_t<kDim == 64, gpu::Built<Element, Variant::kArch, kBackward64, kRuntime, 0, gpu::kSmallGpu>,
                           typename Variant::WithRuntimeScoreMod>;
    const auto schedules =
        gpu::schedule_backward(executor, target, problem, {kKvMaskTiles, kDim}, {kDim == 64 ? 1 : kKvMaskTiles, kDim},
                               target.sm_count * 256 / kThreads);
    gpu::launch_backward<Variant, General>([&]<class Own>(Own, gpu::RunsIf condition) {
      using OwnShared = typename BackwardKernel<Own>::Shared;
      const gpu::BackwardSchedule& schedule = condition == gpu::RunsIf::kNoneHuge ? schedules.own : schedules.general;
      const int stages = kCompact ? 1 : stages_for<OwnShared>(target, kThreads);
      gpu::launch<run_cta<BackwardKernel<Own>>>(
          executor, schedule.work_count, kThreads, bytes_with<OwnShared>(stages),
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
      while (!tiles.done()) iterate(tiles), long_sum.count(all(dk_), all(dv_));
    }
    long_sum.finish(all(dk_), all(dv_));
    epilogue(gpu::KvWorkTile::of(attn_, params_.schedule, work_index));
  }

 private:
  using Tiles = TileIterator<Major::kKey, kKvMaskTiles>;
  using LongSum = tile::LongSum<Element, kKvMaskTiles * kColumns>;
  using Gradient = tile::Accumulator<kColumns>[kKvMaskTiles];
  using Packed = tile::Packed<kQueries>[kKvMaskTiles];

  ANYMASK_DEVICE static auto& all(Gradient& own) {
    return reinterpret_cast<tile::Accumulator<kKvMaskTiles * kColumns>&>(own);
  }

  /// CTAs wait for those with earlier work tiles, which must therefore be the ones that started earlier.
  ANYMASK_DEVICE int claim() const {
    int& place = *reinterpret_cast<int*>(&shared_);
    if (threadIdx.x == 0) place = atomicAdd(params_.schedule.next_work, 1);
    __syncthreads();
    const int work_index = place;
    __syncthreads();
    return work_index;
  }

  /// What a thread knows of an iteration's 64 queries.
  struct Queries {
    int row, dq_tile;
    QueryStage& stage;
    bool partial;
    uint32_t visible[kKvMaskTiles];
  };

  ANYMASK_DEVICE void iterate(Tiles& tiles) {
    const auto [row, refs] = tiles.next(head_);
    const bool staged = params_.stages > 1;
    Queries now{row, attn_.q_tile_index(head_.batch, head_.head, row), stage(stage_),
                refs[0] != kFullRef || refs[kKvMaskTiles - 1] != kFullRef};
#pragma unroll
    for (int m = 0; m < kKvMaskTiles; ++m)
      now.visible[m] = now.partial ? fragment(row, m).visible(refs[m]) : kAllVisible;
    stage_ ^= staged;
    if constexpr (kCompact) {
      __syncthreads();
      load_keys(params_.v, values());
      load_queries(params_.d_out, now.stage.d_out, row);
    }
    wait_for_tiles();
    const bool prefetches = staged && !tiles.done(), refills = !kCompact && !staged && !tiles.done();
    if (prefetches && (!kSharesScores || is_second())) load_stage(tiles.next_index());

    if constexpr (kSharesScores) {
      const int first = first_column() / kColumns * kQueries;
      Packed p, ds;
      compute_p_and_ds(p, ds, now, first);
      write_exchange(p, kMaskTile + first), write_exchange(ds, first);
      if (prefetches && !is_second()) load_stage(tiles.next_index());
      int dq_turn = staged && is_second() ? 0 : 1;
      ptx::fence_registers(dq_turn);
      __syncthreads();
#pragma unroll 1
      for (int turn = 0; turn < 2; ++turn) {
        if (turn == dq_turn) {
          add_dq(now);
          continue;
        }
        add_product<kMaskTile>(dv_, tile::operand_a(exchange(), warp_row(), kMaskTile), now.stage.d_out, 0);
        add_product<kMaskTile>(dk_, tile::operand_a(exchange(), warp_row()), now.stage.q, 0);
        if (refills) __syncthreads(), load_stage(tiles.next_index());
      }
    } else {
#pragma unroll 1
      for (int first = 0; first < kMaskTile; first += kQueries) {
        Packed p, ds;
        compute_p_and_ds(p, ds, now, first);
        add_product<kQueries>(dv_, p, now.stage.d_out, first);
        if constexpr (kCompact) __syncthreads();
        if (first_column() == 0) write_exchange(ds, first);
        add_product<kQueries>(dk_, ds, now.stage.q, first);
      }
      __syncthreads();
      if (refills) load_stage(tiles.next_index());
      add_dq(now);
    }
    if (!params_.schedule.deterministic) return;
    __syncthreads();
    if (warp() == 0) semaphore(now).pass_on(column_ / kKvMaskTiles);
  }

  /// For the queries from `first_query` on.
  ANYMASK_DEVICE void compute_p_and_ds(Packed& p, Packed& ds, const Queries& now, int first_query) const {
    const RowStatistics& rows = params_.statistics[now.dq_tile];
    const int first = first_query / 2, query = gpu::first_query(first);
    const float scale = attn_.score_options.scale;
    tile::Accumulator<kQueries> scores[kKvMaskTiles] = {}, dp[kKvMaskTiles] = {};
    if constexpr (Mod::kIsIdentity) {
      const gpu::QueryStatistic<kQueries / 2> lse(rows.lse_log2 + query);
#pragma unroll
      for (int m = 0; m < kKvMaskTiles; ++m) gpu::preset_scores(scores[m], lse, scale);
    }
    tile::warp_gemm<kDim>(dp, tile::operand_a(values(), warp_row()), tile::operand_b(now.stage.d_out, first_query));
    if constexpr (kCompact) {
      __syncthreads();
      load_queries(params_.q, now.stage.q, now.row);
      wait_for_tiles();
    }
    tile::warp_gemm<kDim>(scores, tile::operand_a(shared_.k, warp_row()), tile::operand_b(now.stage.q, first_query));

    if constexpr (Mod::kIsIdentity) {
      const gpu::QueryStatistic<kQueries / 2> delta(rows.delta + query);
#pragma unroll
      for (int m = 0; m < kKvMaskTiles; ++m) {
        if (now.partial) tile::apply_mask<kQueries / 2>(scores[m], now.visible[m] >> first, -kInfinity);
      }
#pragma unroll
      for (int m = 0; m < kKvMaskTiles; ++m) {
        gpu::recompute_p<Element>(p[m], scores[m], scale);
        gpu::compute_ds<Element>(ds[m], [&](int n) { return float2{scores[m][n], scores[m][n + 1]}; }, dp[m], delta);
      }
    } else {
#pragma unroll
      for (int m = 0; m < kKvMaskTiles; ++m) {
        const uint32_t kept = attn_.dropout ? fragment(now.row, m).kept() >> first : kAllVisible;
        gpu::compute_ds_with_score_mod<Element, Mod>(p[m], ds[m], scores[m], dp[m], fragment(now.row, m),
                                                     now.visible[m] >> first, kept, rows, first, params_.d_biases,
                                                     kSharesScores || first_column() == 0);
      }
    }
  }

  /// dV += Pᵀ dO, or dK += dSᵀ Q, over so many queries from `first` on.
  template <int kDepth, class Left, class Tile>
  ANYMASK_DEVICE static void add_product(Gradient& sums, const Left& left, const Tile& right, int first) {
    tile::warp_gemm<kDepth>(sums, left, tile::operand_b<true>(right, first_column(), first));
  }

  ANYMASK_DEVICE void write_exchange(const Packed& pairs, int column) const {
#pragma unroll
    for (int m = 0; m < kKvMaskTiles; ++m)
      tile::write_rows<kQueries>(exchange(), m * kMaskTile + warp_row(), column, pairs[m]);
  }

  /// Each warp takes two sets of 16 queries, and a share of the columns.
  ANYMASK_DEVICE void add_dq(const Queries& now) const {
    constexpr int kOwnColumns = kDim / (kWarps / 2), kAtOnce = 32;
    if (params_.schedule.deterministic)
      semaphore(now).wait_for(gpu::dq_position<kKvMaskTiles>(attn_.plan, head_, now.row, column_));
#pragma unroll 1
    for (int part = 0; part < kOwnColumns; part += kAtOnce) {
      const int column = warp() / 2 * kOwnColumns + part;
      tile::Accumulator<kAtOnce> dq[2] = {};
      tile::warp_gemm<kKeys, 2 * kWarpRows>(dq, tile::operand_a<true>(exchange(), warp() % 2 * kWarpRows),
                                            tile::operand_b<true>(shared_.k, column));
#pragma unroll
      for (int m = 0; m < 2; ++m)
        gpu::add_dq_by_floats<kDim>(params_.schedule, now.dq_tile, warp() % 2 + 2 * m, column, dq[m]);
    }
  }

  ANYMASK_DEVICE gpu::OrderedSemaphore semaphore(const Queries& now) const {
    return gpu::OrderedSemaphore(params_.schedule.dq_semaphores[now.dq_tile]);
  }

  ANYMASK_DEVICE gpu::TileFragment<Major::kKey> fragment(int row, int m) const {
    return {attn_, head_, row, column_ + m, ptx::thread_in_warpgroup()};
  }

  /// dK is staged where K was, and dV where V was.
  ANYMASK_DEVICE void epilogue(const gpu::KvWorkTile& work) {
    __syncthreads();
    if (!gpu::combine_splits<kWarps>(params_.schedule, work, warp(), all(dk_), all(dv_))) return;
    const float scale = attn_.score_options.scale;
#pragma unroll
    for (int m = 0; m < kKvMaskTiles; ++m) {
      const int row = m * kMaskTile + warp_row(), token = work.column * kMaskTile + row;
      params_.dk.store(shared_.k, row, first_column(), work.batch, work.kv_head, token, dk_[m], {scale, scale});
      params_.dv.store(values(), row, first_column(), work.batch, work.kv_head, token, dv_[m], {1, 1});
    }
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
    if (ptx::thread_index() < sizeof(FloatStatistics) / 32)
      ptx::prefetch(reinterpret_cast<const std::byte*>(rows) + 32 * ptx::thread_index());
    load_queries(params_.q, stage(stage_).q, row);
    load_queries(params_.d_out, stage(stage_).d_out, row);
  }

  ANYMASK_DEVICE static int warp() { return ptx::thread_index() / 32; }
  ANYMASK_DEVICE static bool is_second() { return kWarps > 4 && warp() >= 4; }
  ANYMASK_DEVICE static int warp_row() { return warp() % 4 * kWarpRows; }
  ANYMASK_DEVICE static int first_column() { return kShares == 1 ? 0 : warp() / 4 * kColumns; }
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
  Gradient dk_ = {}, dv_ = {};
};

}  // namespace anymask::sm80
