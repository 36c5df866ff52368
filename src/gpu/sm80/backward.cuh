// The backward kernel. A block owns one or two cells of keys, 16 keys for each warp, and streams cells of queries
// past them. As on Hopper, scores are transposed, so that P and dS stay in registers for dV and dK:
//
//   | wait | dPᵀ = V dOᵀ | Sᵀ = K Qᵀ | Pᵀ, dSᵀ | dV += Pᵀ dO | exchange dS | dQ = dS K, add it | dK += dSᵀ Q |
//
// With two stages, the next Q and dO are copied from the start of the step; with one, dO is copied from the exchange
// on, and Q at the end. Of two warps that share a scheduler, the second starts its copies later and does dK before dQ,
// so that one has products to issue while the other copies or adds.
//
// At head dim 256, dK and dV take two warps for each 16 keys. Each scores half of the queries, and they exchange P too.
//
// A compact shape keeps just three buffers: V is copied again in each step, to where Q will be, and dS goes where dO
// was. It has no room to exchange P, so there both warps score all the queries.
#pragma once

#include <type_traits>

#include "gpu/common/backward_schedule.cuh"
#include "gpu/common/softmax_backward.cuh"
#include "gpu/sm80/cta.cuh"

namespace anymask::portable {

struct BackwardParams {
  Heads q, k, v, d_out, dk, dv;
  Setting setting;
  gpu::BackwardWork work;
  const RowStatistics* statistics;
  View d_bias;
  int stages;
};

template <class Element, int kShapeIndex, bool kWithOptions, Generation kGeneration>
class BackwardKernel {
  static constexpr BackwardShape kShape = kBackwardShapes[kShapeIndex];
  static constexpr int kDim = kShape.dim, kKeyCells = kShape.key_cells, kShares = kShape.column_shares;
  static constexpr bool kCompact = kShape.compact;
  static constexpr int kKeys = kKeyCells * kCell, kColumns = kDim / kShares, kWarps = 4 * kKeyCells * kShares;
  static_assert(kShape.value_dim == kDim && (!kCompact || kKeyCells == 1));
  using Keys = tile::SharedTile<Element, kKeys, kDim>;
  static constexpr bool kSharesScores = kShares > 1 && !kCompact;
  static constexpr int kQueries = kSharesScores ? kCell / kShares : kCell;
  /// dSᵀ, and then Pᵀ if scores are shared.
  using Exchange = tile::SharedTile<Element, kKeys, (kSharesScores ? 2 : 1) * kCell>;

  struct QueryStage {
    tile::SharedTile<Element, kCell, kDim> q, d_out;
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
  static_assert(sizeof(Shared) <= kShape.card);

  ANYMASK_DEVICE BackwardKernel(const Params& params, Shared& shared)
      : params_(params), setting_(params.setting), shared_(shared) {}

  ANYMASK_DEVICE void run() {
    const int ticket = claim();
    gpu::KeyWork work = gpu::KeyWork::of(setting_, params_.work, ticket);
    if (!work.exists()) return;
    column_ = work.column;
    kv_head_ = work.kv_head;
    for (int head = work.heads.begin, loaded = false; head < work.heads.end; ++head) {
      head_ = tile::Head::of(setting_, work.batch, head);
      Walk walk(setting_.plan, column_);
      walk.start(head_, work.rows);
      if (walk.done()) continue;
      live_queries_ = live().queries;
      if (!loaded) load_keys(params_.k, shared_.k);
      if (!loaded && !kCompact) load_keys(params_.v, values());
      loaded = true;
      if constexpr (!kCompact) {
        if (params_.stages == 1) __syncthreads();
        load_stage(walk.next_index());
      }
      while (!walk.done()) step(walk);
    }
    store(gpu::KeyWork::of(setting_, params_.work, ticket));
  }

 private:
  using Walk = tile::Walk<Major::kKey, kKeyCells>;

  /// Blocks wait for those with earlier tickets, which must therefore be the ones that started earlier.
  ANYMASK_DEVICE int claim() const {
    int& place = *reinterpret_cast<int*>(&shared_);
    if (threadIdx.x == 0) place = atomicAdd(params_.work.next_ticket, 1);
    __syncthreads();
    const int ticket = place;
    __syncthreads();
    return ticket;
  }

  ANYMASK_DEVICE void step(Walk& walk) {
    const typename Walk::Stop stop = walk.next(head_);
    const bool staged = params_.stages > 1;
    const int cell = setting_.unit(head_.batch, head_.head) * setting_.plan.rows + stop.index;
    const int own_cell = warp_row() / kCell,
              slot = stop.slots[0] + (stop.slots[kKeyCells - 1] - stop.slots[0]) * own_cell;
    const tile::CellShare<Major::kKey> share{setting_, head_, stop.index, column_ + own_cell,
                                             ptx::thread_in_warpgroup()};
    const RowStatistics& rows = params_.statistics[cell];
    const bool mixed = slot != planning::kFullSlot;
    const int first_query = kSharesScores ? first_column() / kColumns * kQueries : 0, first = first_query / 2;
    const uint32_t visible = mixed ? share.visible(slot) >> first : planning::kAllVisible;
    QueryStage& now = stage(stage_);
    stage_ ^= staged;

    tile::Accumulator<kQueries> scores[1] = {}, d_weights[1] = {};
    if constexpr (kCompact) {
      __syncthreads();
      load_keys(params_.v, values());
      load_queries(params_.d_out, now.d_out, stop.index);
    }
    wait_for_tiles();
    const bool copies = staged && !walk.done();
    if (copies && !is_second()) load_stage(walk.next_index());
    if constexpr (!kWithOptions)
      tile::preset_scores(scores[0], {rows.lse_in_bits + tile::first_query(first)}, setting_.scoring.scale);
    tile::add_product<kDim>(d_weights, tile::left(values(), warp_row()), tile::right(now.d_out, first_query));
    if constexpr (kCompact) {
      __syncthreads();
      load_queries(params_.q, now.q, stop.index);
      wait_for_tiles();
    }
    if (copies && is_second()) load_stage(walk.next_index());
    tile::add_product<kDim>(scores, tile::left(shared_.k, warp_row()), tile::right(now.q, first_query));

    tile::Packed<kQueries> weights[1], d_scores[1];
    const bool owns_scores = kSharesScores || first_column() == 0;
    if constexpr (kWithOptions) {
      const uint32_t kept = setting_.dropout ? share.kept() >> first : planning::kAllVisible;
      tile::differentiate_with_options<Element>(weights[0], d_scores[0], scores[0], d_weights[0], share, visible, kept,
                                                rows, first, params_.d_bias, owns_scores);
    } else {
      if (mixed) tile::keep<kQueries / 2>(scores[0], visible, -kInfinity);
      tile::recompute_weights<Element>(weights[0], scores[0], setting_.scoring.scale);
      const auto pair = [&](int n) { return float2{scores[0][n], scores[0][n + 1]}; };
      tile::differentiate<Element>(d_scores[0], pair, d_weights[0], {rows.delta + tile::first_query(first)});
    }

    const auto d_outs = tile::right<true>(now.d_out, first_column()),
               queries = tile::right<true>(now.q, first_column());
    if constexpr (kSharesScores) {
      tile::write_rows<kQueries>(exchange(), warp_row(), kCell + first_query, weights[0]);
    } else {
      tile::add_product<kCell>(dv_, weights, d_outs);
    }
    if constexpr (kCompact) __syncthreads();
    if (owns_scores) tile::write_rows<kQueries>(exchange(), warp_row(), first_query, d_scores[0]);
    __syncthreads();
    const bool refills = !kCompact && !staged && !walk.done();
    if (refills && !kSharesScores) load_queries(params_.d_out, now.d_out, walk.next_index());
    if constexpr (!kSharesScores) {
      if (is_second()) tile::add_product<kCell>(dk_, d_scores, queries);
    }
    add_dq(stop.index, cell);
    if constexpr (kSharesScores) {
      tile::add_product<kCell>(dv_, tile::left(exchange(), warp_row(), kCell), d_outs);
      tile::add_product<kCell>(dk_, tile::left(exchange(), warp_row()), queries);
    } else {
      if (!is_second()) tile::add_product<kCell>(dk_, d_scores, queries);
    }
    if (!refills) return;
    __syncthreads();
    kSharesScores ? load_stage(walk.next_index()) : load_queries(params_.q, now.q, walk.next_index());
  }

  /// Each warp takes 16 queries, and a share of the columns.
  ANYMASK_DEVICE void add_dq(int row, int cell) const {
    constexpr int kOwnColumns = kDim / (kWarps / 4), kAtOnce = kDim == 128 ? 64 : 32;
    const bool in_turns = params_.work.deterministic;
    const gpu::Turnstile turnstile(params_.work.dq_turns[in_turns ? cell : 0]);
    const int turn = in_turns ? gpu::dq_turn<kKeyCells>(setting_.plan, head_, row, column_) : 0;
    if (in_turns) turnstile.wait_for(turn);
#pragma unroll 1
    for (int part = 0; part < kOwnColumns; part += kAtOnce) {
      const int column = warp() / 4 * kOwnColumns + part;
      tile::Accumulator<kAtOnce> dq[1] = {};
      tile::add_product<kKeys>(dq, tile::left<true>(exchange(), warp() % 4 * tile::kWarpRows),
                               tile::right<true>(shared_.k, column));
      gpu::add_dq_by_floats<kDim>(params_.work, cell, warp() % 4, column, dq[0]);
    }
    if (!in_turns) return;
    __syncthreads();
    if (warp() == 0) turnstile.pass_on(turn);
  }

  /// dK is staged where K was, and dV where V was.
  ANYMASK_DEVICE void store(const gpu::KeyWork& work) {
    __syncthreads();
    if (!gpu::join_parts<kWarps>(params_.work, work, warp(), dk_[0], dv_[0])) return;
    const float scale = setting_.scoring.scale;
    const int token = work.column * kCell + warp_row();
    params_.dk.store(shared_.k, warp_row(), first_column(), work.batch, work.kv_head, token, dk_[0], {scale, scale});
    params_.dv.store(values(), warp_row(), first_column(), work.batch, work.kv_head, token, dv_[0], {1, 1});
  }

  ANYMASK_DEVICE planning::Extent live() const { return setting_.plan.extent(head_.band, head_.batch); }

  ANYMASK_DEVICE void load_keys(const Heads& tensor, Keys& tile) const {
    tensor.load<kThreads>(tile, head_.batch, kv_head_, column_ * kCell, live().keys);
  }

  template <class Tile>
  ANYMASK_DEVICE void load_queries(const Heads& tensor, Tile& tile, int row) const {
    tensor.load<kThreads>(tile, head_.batch, head_.head, row * kCell, live_queries_);
  }

  ANYMASK_DEVICE void load_stage(int row) const {
    const auto* rows = params_.statistics + (setting_.unit(head_.batch, head_.head) * setting_.plan.rows + row);
    if (ptx::thread_index() < sizeof(*rows) / 32)
      ptx::prefetch(reinterpret_cast<const std::byte*>(rows) + 32 * ptx::thread_index());
    load_queries(params_.q, stage(stage_).q, row);
    load_queries(params_.d_out, stage(stage_).d_out, row);
  }

  ANYMASK_DEVICE static int warp() { return ptx::thread_index() / 32; }
  ANYMASK_DEVICE static bool is_second() { return kWarps > 4 && warp() >= 4; }
  ANYMASK_DEVICE static int warp_row() { return warp() % (4 * kKeyCells) * tile::kWarpRows; }
  ANYMASK_DEVICE static int first_column() { return kShares == 1 ? 0 : warp() / (4 * kKeyCells) * kColumns; }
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
  const Setting& setting_;
  Shared& shared_;
  tile::Head head_;
  Range live_queries_;
  int kv_head_, column_, stage_ = 0;
  tile::Accumulator<kColumns> dk_[1] = {}, dv_[1] = {};
};

}  // namespace anymask::portable
