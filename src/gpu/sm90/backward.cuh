// The backward kernel. A block owns 128 keys, 64 for each math warpgroup, and streams 64 queries at a time past them.
// Scores are computed transposed, so that P and dS are already laid out as the left operands of dV and dK:
//
//   Sᵀ = K Qᵀ      dPᵀ = V dOᵀ      dV += Pᵀ dO      dK += dSᵀ Q      dQ = dS K
//
// dQ needs the dS of all the block's keys, so the warpgroups exchange it through shared memory, and each computes half
// of dQ's columns. They do so one step late, which lets them drift half a step apart and fill each other's gaps:
//
//   tensor cores  | S | dP       | dV           | dQ of the step before | dK                          |
//   threads       |   | P from S | dS, offer it |                       | stage dQ, preset the next S |
//
// A warpgroup whose cell is empty does only its share of dQ, and that is then a product over the other's keys alone.
//
// A product with both operands in shared memory takes all of its bandwidth. So the threads' own reads and writes run
// beside dV and dK, whose left operands are in registers, and only the exponentials run beside the others.
//
// At head dim 128 a thread holds dK and dV (64 registers each) and at most 64 of the rest. Shared memory holds two
// stages of K and of Q with dO, and one each of V, the exchange and dQ, 32 KB apiece.
//
// At head dim 64, half of dQ is too narrow a product, so the warpgroups take turns at the whole of it.
//
// At head dim 256, dK and dV of 64 keys fill both warpgroups, so they share one cell of keys. Each scores half of the
// queries, they exchange P as well, within the step, and each keeps half of the columns of dK and dV.
#pragma once

#include "gpu/common/softmax_backward.cuh"
#include "gpu/sm90/backward_producer.cuh"
#include "gpu/sm90/backward_state.cuh"
#include "gpu/sm90/dq_writer.cuh"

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
      shared_.values.wait(item_);
      tile::clear(dk_);
      tile::clear(dv_);
      if (item.has_steps) {
        run_steps(item.work);
      } else {
        finish_stores();
        shared_.values.release(item_);
        store(item.work, join(item.work));
      }
    }
    wait_for_stores();
  }

 private:
  using Element = typename Config::Element;
  static constexpr bool kSharesKeys = Config::kSharesKeys, kWithOptions = Config::kWithOptions;
  static constexpr int kShares = kSharesKeys ? 2 : 1;
  static constexpr int kQueries = kCell / kShares;
  static constexpr int kKeyColumns = Config::kDim / kShares, kValueColumns = Config::kValueDim / kShares;
  static constexpr bool kAlternates = Config::kAlternatesDq;
  static constexpr int kQueryColumns = kAlternates ? Config::kDim : Config::kDim / 2;
  /// Whether there are registers to keep P unrounded until dS is made.
  static constexpr bool kKeepsWeights = Config::kDim != 128;

  /// Whether there are registers for K and V themselves, which halves what S and dP read from shared memory, and for
  /// reading a step's statistics ahead of it.
  static constexpr bool kHoldsKeys = Config::kDim == 64;
  /// Whether `lse` goes in before the product, which takes no registers of its own.
  static constexpr bool kPresets = Config::kDim == 128 && !kWithOptions;
  /// Whether the next queries come early enough to be waited for while dQ is.
  static constexpr bool kLooksEarly = Config::kQueryStages > 2;
  using Statistic = tile::OfQueries<kQueries / 2>;
  using Scores = tile::Accumulator<kQueries>;
  using Packed = tile::Packed<kQueries>;
  using Dq = tile::Accumulator<kQueryColumns>;

  /// A bit for each warpgroup that has no dS in the exchange.
  static constexpr int kNoneOffered = 3;

  ANYMASK_DEVICE void run_steps(const gpu::KeyWork& work) {
    if constexpr (kSharesKeys) {
      run_with_shared_keys();
      store(work, join(work));
    } else {
      if constexpr (kHoldsKeys) {
        tile::read_rows(held_k_, k(), warp_row()), tile::read_rows(held_v_, v(), warp_row());
        shared_.values.release(item_);
      }
      skipped_ = kNoneOffered;
      look_at(n_, true);
      get_ready();
      while (ANYMASK_RARELY(slot_ == planning::kEmptySlot) ? skip_step() : step_with_own_keys()) continue;
      const bool is_whole = join(work);
      Dq dq;
      wait_for_exchange();
      start_dq_before(dq);
      ptx::wgmma_wait<0>(dq);
      // The last dQ comes after dK and dV, by when the one before it has left.
      store(work, is_whole);
      if (owes_dq()) stage_dq(dq, n_ - 1);
    }
  }

  /// Says whether the item has another step.
  ANYMASK_DEVICE bool step_with_own_keys() {
    Scores d_weights;
    Packed weights, d_scores;
    start_scores();
    start_d_weights(d_weights);
    differentiate<1>(weights, d_scores, d_weights, [&] { start_dv(weights); });
    const bool more = !step().last;
    wait_for_exchange();
    offer(d_scores, d_scores_column(n_));
    end_step<1>(more, [&] { start_dk(d_scores); });
    ptx::wgmma_wait<0>(dk_, dv_);
    shared_.queries.release(n_ - 1);
    return more;
  }

  /// The step's queries see only the other warpgroup's keys.
  ANYMASK_DEVICE bool skip_step() {
    const bool more = !step().last;
    shared_.queries.release(n_);
    wait_for_exchange();
    end_step<0>(more, [] {});
    return more;
  }

  /// Sees to the dQ of the step before, and gets ready for the next. `start_more` starts `kStarted` products.
  template <int kStarted, class StartMore>
  ANYMASK_DEVICE void end_step(bool more, StartMore start_more) {
    const int skips = skips_;
    const auto meanwhile = [&] {
      start_more();
      if (!more && !kHoldsKeys) shared_.values.release(item_);
      if constexpr (kLooksEarly) look_at(n_ + 1, more);
    };
    if (owes_dq()) {
      Dq dq;
      start_dq_before(dq);
      meanwhile();
      ptx::wgmma_wait<kStarted>(dq);
      stage_dq(dq, n_ - 1);
    } else {
      meanwhile();
    }
    skipped_ = skips;
    shared_.exchanged.arrive_once();
    ++n_;
    if constexpr (!kLooksEarly) look_at(n_, more);
    get_ready();
  }

  /// The adds to dQ's sums are the bound, so they are spread out: half run beside dV and dK, and half beside the next
  /// step's S and dP.
  ANYMASK_DEVICE void run_with_shared_keys() {
    Scores d_weights;
    const auto start_step = [&] {
      shared_.queries.wait(n_);
      start_scores();
      slot_ = step().slots[0];
      get_ready();
      start_d_weights(d_weights);
    };
    for (start_step();;) {
      Packed weights, d_scores;
      differentiate<0>(weights, d_scores, d_weights, [&] { offer(weights, d_scores_column(n_) + 2 * kCell); });
      offer(d_scores, d_scores_column(n_));
      ptx::publish_shared_writes();
      const int cell = step().cell;
      const bool more = !step().last;
      sync_math_warps();

      Dq dq;
      start_dq<kCell>(dq, n_, 0);
      start_dv(tile::k_major(shared_.exchange, 0, d_scores_column(n_) + 2 * kCell));
      start_dk(tile::k_major(shared_.exchange, 0, d_scores_column(n_)));
      if (!more) shared_.values.release(item_);
      shared_.dq_turns.wait(n_);
      ptx::wgmma_wait<2>(dq);
      add_half_of_dq<0>(dq, cell);
      ptx::wgmma_wait<0>(dk_, dv_);
      shared_.queries.release(n_++);
      if (!more) return add_half_of_dq<1>(dq, cell);
      start_step();
      add_half_of_dq<1>(dq, cell);
    }
  }

  /// Makes P and dS from the running S and dP. `use_weights` is called as soon as there is a P, and starts `kStarted`
  /// products.
  template <int kStarted, class UseWeights>
  ANYMASK_DEVICE void differentiate(Packed& weights, Packed& d_scores, Scores& d_weights, UseWeights use_weights) {
    const RowStatistics& rows = shared_.statistics[stage()];
    const float scale = setting_.scoring.scale;
    if constexpr (kWithOptions) {
      const uint32_t kept = setting_.dropout ? cell_share().kept() >> first_accumulator() : planning::kAllVisible;
      ptx::wgmma_wait<0>(scores_, d_weights);
      tile::differentiate_with_options<Element>(weights, d_scores, scores_, d_weights, cell_share(), visible_, kept,
                                                rows, first_accumulator(), params_.d_bias);
      use_weights();
    } else {
      if constexpr (kSharesKeys) lse_ = {rows.lse_in_bits + query_};
      ptx::wgmma_wait<1>(scores_);
      if (slot_ != planning::kFullSlot) tile::keep<kQueries / 2>(scores_, visible_, -kInfinity);
      if constexpr (kPresets) {
        tile::recompute_weights<Element>(weights, scores_, scale);
      } else {
        tile::recompute_weights<Element>(weights, scores_, scale, lse_);
      }
      use_weights();
      ptx::wgmma_wait<kStarted>(d_weights);
      if constexpr (!kHoldsKeys) delta_ = {rows.delta + query_};
      const auto pair = [&](int n) {
        return kKeepsWeights ? float2{scores_[n], scores_[n + 1]} : ptx::unpack<Element>(weights[n / 2]);
      };
      tile::differentiate<Element>(d_scores, pair, d_weights, delta_);
    }
  }

  /// Waits for a step, if there is one, and reads its slots.
  ANYMASK_DEVICE void look_at(uint32_t n, bool exists) {
    if (exists) shared_.queries.wait(n);
    const BackwardStep& next = shared_.steps[shared_.queries.stage(n)];
    slot_ = exists ? next.slots[group_] : planning::kFullSlot;
    skips_ = next.skips;
  }

  /// Reads what step n_ needs before its first product.
  ANYMASK_DEVICE void get_ready() {
    const RowStatistics& rows = shared_.statistics[stage()];
    if constexpr (kPresets) tile::preset_scores(scores_, {rows.lse_in_bits + query_}, setting_.scoring.scale);
    if constexpr (kHoldsKeys && !kWithOptions) lse_ = {rows.lse_in_bits + query_}, delta_ = {rows.delta + query_};
    visible_ = planning::kAllVisible;
    if (ANYMASK_RARELY(slot_ != planning::kFullSlot)) visible_ = cell_share().visible(slot_) >> first_accumulator();
  }

  // The five products.

  /// K or V as the left operand.
  template <class Tile>
  ANYMASK_DEVICE decltype(auto) owned(const tile::Packed<Config::kDim>& held, const Tile& tile) const {
    if constexpr (kHoldsKeys) {
      return held;
    } else {
      return tile::k_major(tile, first_key());
    }
  }

  ANYMASK_DEVICE void start_scores() {
    tile::start_product<Config::kDim>(scores_, owned(held_k_, k()), tile::k_major(q(), share() * kQueries), kPresets);
  }

  ANYMASK_DEVICE void start_d_weights(Scores& d_weights) {
    tile::start_product<Config::kValueDim>(d_weights, owned(held_v_, v()), tile::k_major(d_out(), share() * kQueries),
                                           false);
  }

  template <class Weights>
  ANYMASK_DEVICE void start_dv(const Weights& weights) {
    tile::start_product<kCell>(dv_, weights, tile::mn_major(d_out(), share() * kValueColumns), true);
  }

  template <class DScores>
  ANYMASK_DEVICE void start_dk(const DScores& d_scores) {
    tile::start_product<kCell>(dk_, d_scores, tile::mn_major(q(), share() * kKeyColumns), true);
  }

  template <int kKeys>
  ANYMASK_DEVICE void start_dq(Dq& dq, uint32_t n, int first_key) {
    tile::start_product<kKeys>(dq, tile::mn_major(shared_.exchange, d_scores_column(n), first_key),
                               tile::mn_major(k(), first_dq_column(), first_key), false);
  }

  /// That of the step before, from the keys that had a part in it.
  ANYMASK_DEVICE void start_dq_before(Dq& dq) {
    if (ANYMASK_RARELY(skipped_ != 0)) {
      start_dq<kCell>(dq, n_ - 1, (skipped_ & 1) * kCell);
    } else {
      start_dq<Config::kKeys>(dq, n_ - 1, 0);
    }
  }

  // This warpgroup's keys, its share of what the two divide, and the buffers of step n_.

  ANYMASK_DEVICE int first_dq_column() const { return kAlternates ? 0 : group_ * kQueryColumns; }
  ANYMASK_DEVICE bool owes_dq() const { return skipped_ != kNoneOffered && (!kAlternates || n_ % 2 == group_); }
  ANYMASK_DEVICE int first_key() const { return kSharesKeys ? 0 : group_ * kCell; }
  ANYMASK_DEVICE int share() const { return kSharesKeys ? group_ : 0; }
  ANYMASK_DEVICE int warp_row() const { return first_key() + warp_ % 4 * tile::kWarpRows; }
  ANYMASK_DEVICE int first_accumulator() const { return share() * kQueries / 2; }
  ANYMASK_DEVICE static int d_scores_column(uint32_t n) { return n % 2 * kCell; }
  ANYMASK_DEVICE uint32_t stage() const { return shared_.queries.stage(n_); }
  ANYMASK_DEVICE auto& k() const { return shared_.k[shared_.keys.stage(item_)]; }
  ANYMASK_DEVICE auto& v() const { return shared_.v[shared_.values.stage(item_)]; }
  ANYMASK_DEVICE auto& q() const { return shared_.q[stage()]; }
  ANYMASK_DEVICE auto& d_out() const { return shared_.d_out[stage()]; }
  ANYMASK_DEVICE const BackwardStep& step() const { return shared_.steps[stage()]; }

  ANYMASK_DEVICE tile::CellShare<Major::kKey> cell_share() const {
    return {setting_, step().head, step().row, step().column + first_key() / kCell, ptx::thread_in_warpgroup()};
  }

  // Handing things on.

  ANYMASK_DEVICE void offer(const Packed& pairs, int column) {
    tile::write_rows<kQueries>(shared_.exchange, warp_row(), column + share() * kQueries, pairs);
  }

  ANYMASK_DEVICE static void sync_math_warps() { ptx::NamedBarrier<1, 2 * kGroupThreads>::sync(); }

  /// The fence is the reader's, since a writer's would have to wait for its writes.
  ANYMASK_DEVICE void wait_for_exchange() {
    if (ANYMASK_RARELY(skipped_ == kNoneOffered)) finish_stores();
    shared_.exchanged.wait((n_ - 1) % 2);
    ptx::publish_shared_writes();
  }

  ANYMASK_DEVICE void stage_dq(const Dq& dq, uint32_t n) {
    shared_.dq_turns.wait(n);
    gpu::scatter_dq<Config::kDim>(shared_.dq, warp_ % 4, first_dq_column(), dq,
                                  [](float4* to, auto... four) { *to = {four...}; });
    shared_.dq_turns.release(n);
  }

  template <int kHalf>
  ANYMASK_DEVICE void add_half_of_dq(const Dq& dq, int cell) {
    constexpr int kColumns = kQueryColumns / 2;
    gpu::scatter_dq<Config::kDim>(gpu::dq_sums(params_.work, Config::kDim, cell), warp_ % 4,
                                  first_dq_column() + kHalf * kColumns,
                                  reinterpret_cast<const tile::Accumulator<kColumns>*>(dq)[kHalf], ptx::add_to_global);
    if (kHalf == 1) shared_.dq_turns.release(n_ - 1);
    ptx::end_basic_block(params_.zero);
  }

  ANYMASK_DEVICE bool join(const gpu::KeyWork& work) {
    return gpu::join_parts<2 * kGroupWarps>(params_.work, work, warp_, dk_, dv_);
  }

  /// dK is staged where K was, and dV in the exchange.
  ANYMASK_DEVICE void store(const gpu::KeyWork& work, bool is_whole) {
    sync_math_warps();
    if (is_whole) {
      const int token = work.column * kCell + warp_row();
      const int key_column = share() * kKeyColumns, value_column = share() * kValueColumns;
      const float scale = setting_.scoring.scale;
      tile::write_scaled_rows<kValueColumns>(shared_.exchange, warp_row(), value_column, dv_, {1, 1});
      tile::write_scaled_rows<kKeyColumns>(k(), warp_row(), key_column, dk_, {scale, scale});
      start_stores([&] {
        const Destination dv{params_.dv, work.batch, work.kv_head, token, value_column};
        const Destination dk{params_.dk, work.batch, work.kv_head, token, key_column};
        send_rows<kValueColumns>(dv, shared_.exchange, warp_row(), value_column);
        send_rows<kKeyColumns>(dk, k(), warp_row(), key_column);
      });
    }
    if constexpr (Config::kKeyStages == 1) {
      wait_for_stores();
      shared_.keys.release(item_);
    }
  }

  /// With a second stage of keys, the last item's stores are not waited for until this item is about to start.
  /// With one, that the new keys have come shows that every warp's stores are over.
  ANYMASK_DEVICE void finish_stores() {
    if (Config::kKeyStages > 1 && item_ > 0) {
      wait_for_stores();
      shared_.keys.release(item_ - 1);
    }
  }

  const BackwardParams& params_;
  const Setting& setting_;
  typename Config::Shared& shared_;
  int warp_, group_;
  int query_ = tile::first_query(first_accumulator());
  Statistic lse_, delta_;
  tile::Packed<Config::kDim> held_k_, held_v_;
  uint32_t item_ = 0, n_ = 0;
  tile::Accumulator<kKeyColumns> dk_;
  tile::Accumulator<kValueColumns> dv_;
  Scores scores_;
  uint32_t visible_;
  int slot_, skips_, skipped_;
};

template <class Config>
struct BackwardKernel {
  using Params = BackwardParams;
  using Shared = typename Config::Shared;
  static constexpr BlockShape kBlock = Config::kBlock;
  static constexpr int kMathWarps = kBlock.math_warps();

  ANYMASK_DEVICE static void prepare(const Params& params, Shared& shared) {
    for (const HeadsMap* tensor : {&params.k, &params.q, &params.d_out, &params.v}) ptx::prefetch(tensor->map);
    shared.keys.init(kMathWarps);
    shared.values.init(kMathWarps);
    shared.queries.init(kMathWarps);
    shared.queued_items.init(1);
    shared.queued_steps.init(2);
    shared.dq_turns.init(Config::kAlternatesDq ? kGroupWarps : kMathWarps);
    shared.exchanged.init(kMathWarps);
    shared.landed.init(1);
    shared.ended.init(1);
    shared.keeper_stopped.init(1);
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp == 3) {
      BackwardScheduler<Config>(params, shared).run();
    } else if (warp == 2) {
      BackwardLoader<Config>(params, shared).run();
    } else if (params.work.deterministic) {
      DqDelivery<Config>(params, shared).run_in_turns(warp);
    } else {
      warp == 0 ? DqDelivery<Config>(params, shared).run() : DqKeeper<Config>(params, shared).run();
    }
  }

  ANYMASK_DEVICE static void compute(const Params& params, Shared& shared, int warp) {
    BackwardMath<Config>(params, shared, warp).run();
    if (!params.work.deterministic) DqKeeper<Config>(params, shared).round_the_rest(warp);
  }
};

}  // namespace anymask::hopper
