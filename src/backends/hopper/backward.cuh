// The backward kernel. A block owns 128 keys, 64 for each math warpgroup, and streams 64 queries at a time past them.
// Scores are computed transposed, so that P and dS are already laid out as the left operands of dV and dK.
//
// One step of a math warpgroup; each stretch of thread work hides behind a product:
//
//   tensor cores  | dPᵀ = V dOᵀ | dV += Pᵀ dO | dK += dSᵀ Q  | dQ = dS K | Sᵀ = K Qᵀ of the next step |
//   threads       | Pᵀ from Sᵀ  | dSᵀ         | exchange dSᵀ |           | add dQ to global memory    |
//
// dQ needs the dS of all the block's keys, so the warpgroups exchange it through shared memory, and each computes half
// of dQ's columns. At head dim 128 a thread holds dK and dV (64 registers each), and at most 64 of the rest.
//
// At head dim 256, dK and dV of 64 keys fill both warpgroups. They then share one cell of keys: each scores half of
// the queries, they exchange P as well, and each keeps half of the columns of dK and dV.
#pragma once

#include "backends/hopper/backward_producer.cuh"
#include "backends/hopper/backward_state.cuh"
#include "tile/score_gradients.cuh"

namespace anymask::hopper {

template <class Config>
class BackwardMath {
 public:
  ANYMASK_DEVICE BackwardMath(const BackwardParams& params, typename Config::Shared& shared, int warp)
      : params_(params), setting_(params.setting), shared_(shared), warp_(warp), group_(warp / 4) {}

  ANYMASK_DEVICE void run() {
    for (;; ++item_) {
      shared_.keys.wait(item_);
      const BackwardItem& item = shared_.items[shared_.keys.stage(item_)];
      if (!item.work.exists()) break;
      if (item.has_steps) {
        shared_.queries.wait(n_);
        start_scores(n_);
        fetch_bits();
        ptx::wgmma_wait<0>(scores_);
      }
      // The last item's stores have had time to read the stage that they were staged in.
      if (Config::kKeyStages > 1 && item_ > 0) release_keys(item_ - 1);
      tile::clear(dk_);
      tile::clear(dv_);
      for (bool more = item.has_steps; more;) more = step();
      store(item.work);
      if (Config::kKeyStages == 1) release_keys(item_);
    }
    wait_for_stores();
  }

 private:
  using Element = typename Config::Element;
  static constexpr bool kSharesKeys = Config::kKeyCells == 1;
  static constexpr int kShares = kSharesKeys ? 2 : 1;
  static constexpr int kQueries = kCell / kShares;
  static constexpr int kKeyColumns = Config::kDim / kShares, kValueColumns = Config::kValueDim / kShares;
  static constexpr int kQueryColumns = Config::kDim / 2;
  using Packed = tile::Packed<kQueries>;

  // This warpgroup's keys, and its share of what the two divide.
  ANYMASK_DEVICE int first_key() const { return kSharesKeys ? 0 : group_ * kCell; }
  ANYMASK_DEVICE int share() const { return kSharesKeys ? group_ : 0; }
  ANYMASK_DEVICE int warp_row() const { return first_key() + warp_ % 4 * tile::kWarpRows; }
  ANYMASK_DEVICE int first_accumulator() const { return share() * kQueries / 2; }

  ANYMASK_DEVICE auto& k() const { return shared_.k[shared_.keys.stage(item_)]; }
  ANYMASK_DEVICE auto& v() const { return shared_.v[shared_.keys.stage(item_)]; }
  ANYMASK_DEVICE uint32_t stage() const { return shared_.queries.stage(n_); }

  ANYMASK_DEVICE tile::CellShare<Major::kKey> cell() const {
    const BackwardStep& step = shared_.steps[stage()];
    return {setting_, step.head, step.row, step.column + first_key() / kCell, ptx::thread_in_warpgroup()};
  }

  ANYMASK_DEVICE void start_scores(uint32_t n) {
    tile::start_product<Config::kDim>(scores_, tile::k_major(k(), first_key()),
                                      tile::k_major(shared_.q[shared_.queries.stage(n)], share() * kQueries), false);
  }

  ANYMASK_DEVICE void fetch_bits() {
    const int slot = shared_.steps[stage()].slots[group_];
    mixed_ = slot != planning::kFullSlot;
    visible_ = mixed_ ? cell().visible(slot) >> first_accumulator() : planning::kAllVisible;
  }

  /// Starts with this step's scores, and ends with the next one's, if it returns true.
  ANYMASK_DEVICE bool step() {
    const auto& q = shared_.q[stage()];
    const auto& d_out = shared_.d_out[stage()];
    const RowStatistics& rows = shared_.statistics[stage()];
    auto& exchange = shared_.exchange[n_ % 2];
    tile::Accumulator<kQueries> d_weights;
    Packed weights, d_scores;
    const auto start_dv = [&](const auto& left) {
      tile::start_product<kCell>(dv_, left, tile::mn_major(d_out, share() * kValueColumns), true);
    };
    const auto start_dk = [&](const auto& left) {
      tile::start_product<kCell>(dk_, left, tile::mn_major(q, share() * kKeyColumns), true);
    };

    tile::start_product<Config::kValueDim>(d_weights, tile::k_major(v(), first_key()),
                                           tile::k_major(d_out, share() * kQueries), false);
    if constexpr (Config::kWithOptions) {
      const uint32_t kept = setting_.dropout ? cell().kept() >> first_accumulator() : planning::kAllVisible;
      ptx::wgmma_wait<0>(d_weights);
      tile::differentiate_with_options<Element>(weights, d_scores, scores_, d_weights, cell(), visible_, kept, rows,
                                                first_accumulator(), params_.d_bias);
      if constexpr (!kSharesKeys) start_dv(weights);
    } else {
      if (mixed_) tile::keep<kQueries / 2>(scores_, visible_, -kInfinity);
      tile::recompute_weights<Element>(weights, scores_, rows, first_accumulator(), setting_.scoring.scale);
      if constexpr (!kSharesKeys) start_dv(weights);
      ptx::wgmma_wait<kSharesKeys ? 0 : 1>(d_weights);
      tile::differentiate<Element>(d_scores, weights, d_weights, rows, first_accumulator());
    }

    tile::write_rows<kQueries>(exchange[0], warp_row(), share() * kQueries, d_scores);
    if constexpr (kSharesKeys) {
      tile::write_rows<kQueries>(exchange[1], warp_row(), share() * kQueries, weights);
    } else {
      start_dk(d_scores);
    }
    ptx::publish_shared_writes();
    ptx::sync_threads<1, kMathThreads>();

    tile::Accumulator<kQueryColumns> dq;
    tile::start_product<Config::kKeys>(dq, tile::mn_major(exchange[0]), tile::mn_major(k(), group_ * kQueryColumns), false);
    const int dq_cell = shared_.steps[stage()].cell;
    const bool more = !shared_.steps[stage()].last;
    // After the last step, the next scores are of stale queries, and unused.
    const auto start_next_scores = [&] {
      if (more) shared_.queries.wait(n_ + 1);
      start_scores(n_ + 1);
    };
    const auto release_queries = [&] {
      ptx::wgmma_wait<1>(dk_, dv_);
      shared_.queries.release(n_);
    };
    if constexpr (kSharesKeys) {
      start_dv(tile::k_major(exchange[1]));
      start_dk(tile::k_major(exchange[0]));
      ptx::wgmma_wait<2>(dq);
      add_dq(dq_cell, dq);
      start_next_scores();
      release_queries();
    } else {
      release_queries();
      start_next_scores();
      ptx::wgmma_wait<1>(dq);
      add_dq(dq_cell, dq);
    }
    ++n_;
    if (more) fetch_bits();
    ptx::wgmma_wait<0>(scores_);
    return more;
  }

  ANYMASK_DEVICE void add_dq(int cell, const tile::Accumulator<kQueryColumns>& dq) {
    if (params_.work.deterministic) shared_.turns.wait(n_);
    gpu::add_dq<Config::kDim>(params_.work, cell, warp_ % 4, group_ * kQueryColumns, dq);
    if (params_.work.deterministic) shared_.turns.release(n_);
  }

  /// dK and dV are staged where K and V were.
  ANYMASK_DEVICE void store(const gpu::KeyWork& work) {
    ptx::sync_threads<1, kMathThreads>();
    if (!gpu::join_parts<kMathWarps>(setting_, params_.work, work, warp_, dk_, dv_)) return;
    const int token = work.column * kCell + warp_row();
    const int key_column = share() * kKeyColumns, value_column = share() * kValueColumns;
    const float scale = setting_.scoring.scale;
    store_rows<kKeyColumns>({params_.dk, work.batch, work.kv_head, token, key_column}, k(), warp_row(), key_column, dk_,
                            {scale, scale});
    store_rows<kValueColumns>({params_.dv, work.batch, work.kv_head, token, value_column}, v(), warp_row(), value_column,
                              dv_, {1, 1});
  }

  ANYMASK_DEVICE void release_keys(uint32_t item) {
    wait_for_stores();
    shared_.keys.release(item);
  }

  const BackwardParams& params_;
  const Setting& setting_;
  typename Config::Shared& shared_;
  int warp_, group_;
  uint32_t item_ = 0, n_ = 0;
  tile::Accumulator<kKeyColumns> dk_;
  tile::Accumulator<kValueColumns> dv_;
  tile::Accumulator<kQueries> scores_;
  uint32_t visible_;
  bool mixed_;
};

template <class Config>
struct BackwardKernel {
  using Params = BackwardParams;
  using Shared = typename Config::Shared;

  ANYMASK_DEVICE static void prepare(const Params& params, Shared& shared) {
    shared.keys.init(kMathWarps);
    shared.queries.init(kMathWarps + (params.work.deterministic ? 1 : 0));
    shared.turns.init(kMathWarps);
    shared.landed.init(1);
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp == kTurnWarps) BackwardLoader<Config>(params, shared).run();
    if (warp < kTurnWarps && params.work.deterministic) keep_turns<Config>(params, shared, warp);
  }

  ANYMASK_DEVICE static void compute(const Params& params, Shared& shared, int warp) {
    BackwardMath<Config>(params, shared, warp).run();
  }
};

}  // namespace anymask::hopper
