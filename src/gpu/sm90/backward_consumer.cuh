// The consumers of the KV-major backward kernels. A CTA owns 128 keys, 64 for each consumer warpgroup, and streams 64
// queries at a time past them. S is computed transposed, so that P and dS are already laid out as the A operands of the
// dV and dK GEMMs:
//
//   Sᵀ = K Qᵀ      dPᵀ = V dOᵀ      dV += Pᵀ dO      dK += dSᵀ Q      dQ = dS K
//
// dQ needs the dS of all the CTA's keys, so the warpgroups exchange it through shared memory, and each computes half of
// dQ's columns. They do so one iteration late, which lets them drift half an iteration apart and fill each other's
// gaps:
//
//   tensor cores  | S | dP       | dV              | dQ of the iteration before | dK                          |
//   threads       |   | P from S | dS, to exchange |                            | stage dQ                    |
//
// A warpgroup whose mask tile is empty does only its share of dQ, which is then a GEMM over the other's keys alone.
//
// A wgmma with both operands in shared memory takes all of its bandwidth. So the threads' own reads and writes run
// beside dV and dK, whose A operands are in registers, and only the exponentials run beside the others.
//
// At head dim 128 a thread holds dK and dV (64 registers each) and at most 64 of the rest. Shared memory holds two
// stages of K and of Q with dO, and one each of V, the exchange and dQ, 32 KB apiece.
//
// Below head dim 128, half of dQ is too narrow a GEMM, so the warpgroups alternate at the whole of it.
//
// Wider heads have mainloops of their own (backward_wide.cuh).
#pragma once

#include "gpu/common/softmax_backward.cuh"
#include "gpu/sm90/addends.cuh"
#include "gpu/sm90/backward_state.cuh"

namespace anymask::sm90 {

/// `Outputs` is where the three gradients go, which each kernel decides.
template <class Config, class Outputs>
class BackwardConsumer {
 public:
  ANYMASK_DEVICE BackwardConsumer(const typename Config::Params& params, typename Config::Shared& shared, int warp,
                                  Outputs outputs)
      : params_(params),
        attn_(Config::attn(params)),
        shared_(shared),
        outputs_(outputs),
        warp_(warp),
        warpgroup_(warp / 4) {}

  ANYMASK_DEVICE void run() {
    for (;; ++kv_count_) {
      shared_.keys.wait(kv_count_);
      const auto& kv = shared_.kv_work[shared_.keys.stage(kv_count_)];
      if (!kv.exists()) break;
      shared_.values.wait(kv_count_);
      tile::clear(dk_);
      tile::clear(dv_);
      if constexpr (Config::kGathers) {
        mainloop(kv);
      } else if (kv.has_iterations) {
        mainloop(kv);
      } else {
        outputs_.finish_stores(kv_count_);
        shared_.values.release(kv_count_);
        epilogue(kv, outputs_.end_without_iterations(kv, dk_, dv_));
      }
    }
    if constexpr (kHasGradient) far_sum_.flush(params_.d_biases, attn_);
    wait_for_stores();
  }

 private:
  using Element = typename Config::Element;
  using Mod = typename Config::Mod;
  static constexpr bool kSharesKeys = Config::kSharesKeys, kIsTight = Config::kIsTight;
  static constexpr bool kDrops = Mod::kKind == ScoreModKind::kDropout, kCaps = Mod::kKind == ScoreModKind::kSoftcap;
  using OwnMod = OwnScoreMod<Mod::kKind, Element, Major::kKey>;
  static constexpr bool kHasGradient = requires { &OwnMod::add_gradient; };
  static constexpr int kShares = kSharesKeys ? 2 : 1;
  static constexpr int kQueries = kMaskTile / kShares;
  static constexpr int kKeyColumns = Config::kDim / kShares, kValueColumns = Config::kValueDim / kShares;
  static constexpr bool kAlternates = Config::kAlternatesDq, kHasAddends = Config::kHasAddends;
  static constexpr int kQueryColumns = kAlternates ? Config::kDim : kIsTight ? kSlabColumns : Config::kDim / 2;
  /// Whether there are registers to keep P in float32 until dS is made.
  static constexpr bool kKeepsP = Config::kDim <= 64 || kSharesKeys;

  /// Whether there are registers for K and V themselves, which halves what the S and dP GEMMs read from shared memory,
  /// and for reading LSE and delta an iteration ahead, where there are no addends.
  static constexpr bool kHoldsKeys = Config::kDim <= 64;
  /// Whether threads put the LSE into S's accumulator before the GEMM, so that it needs no registers of its own.
  static constexpr bool kPresets = !kHasAddends && !kKeepsP && !Mod::kIsRuntime && !kCaps;
  /// Whether the next queries come early enough to be waited for while dQ is.
  static constexpr bool kLooksEarly = Config::kQueryStages > 2;
  /// See gpu::recompute_p.
  static constexpr int kPace = 8;
  using Statistic = gpu::QueryStatistic<kQueries / 2>;
  using Scores = tile::Accumulator<kQueries>;
  using Packed = tile::Packed<kQueries>;
  using Dq = tile::Accumulator<kQueryColumns>;

  /// A bit for each warpgroup that has no dS in the exchange.
  static constexpr int kBothSkipped = 3;

  ANYMASK_DEVICE void mainloop(const auto& kv) {
    if constexpr (kSharesKeys) {
      mainloop_with_shared_keys();
      epilogue(kv, outputs_.end_sums(kv, dk_, dv_));
    } else {
      if constexpr (kHoldsKeys) {
        tile::read_rows(held_k_, k(), warp_row()), tile::read_rows(held_v_, v(), warp_row());
        shared_.values.release(kv_count_);
      }
      skipped_ = kBothSkipped;
      wait_for_iteration(count_, true);
      prefetch_row_data();
      while (ANYMASK_RARELY(ref_ == kEmptyRef) ? skip_iteration() : iterate_with_own_keys()) continue;
      const bool is_whole = outputs_.end_sums(kv, dk_, dv_);
      wait_for_exchange();
      if constexpr (kIsTight) {
        add_previous_dq(), epilogue(kv, is_whole);
      } else {
        Dq dq;
        issue_previous_dq_gemm(dq, first_dq_column());
        ptx::wgmma_wait<0>(dq);
        // The last dQ is staged after dK and dV, by when the dQ writer has sent the one before it.
        epilogue(kv, is_whole);
        if (owes_dq()) outputs_.put_dq(dq, count_ - 1, warp_ % 4, first_dq_column());
      }
    }
  }

  /// Returns whether the work tile has another iteration.
  ANYMASK_DEVICE bool iterate_with_own_keys() {
    if constexpr (kIsTight) return iterate_gemm_by_gemm();
    Scores dp;
    Packed p, ds;
    issue_qk_gemm();
    issue_dp_gemm(dp, 0);
    compute_p_and_ds<1>(p, ds, dp, [&] { issue_dv_gemm(p); });
    const bool more = !iteration().last;
    wait_for_exchange();
    write_exchange(ds, ds_column(count_));
    end_iteration<1>(more, [&] { issue_dk_gemm(ds); });
    ptx::wgmma_wait<0>(dk_, dv_);
    shared_.queries.release(count_ - 1);
    return more;
  }

  /// This iteration's queries see only the other warpgroup's keys, or this one's GEMMs are over.
  ANYMASK_DEVICE bool skip_iteration() {
    const bool more = !iteration().last;
    if constexpr (kIsTight) skips_ = iteration().skips, next_dq_tile_ = iteration().dq_tile;
    shared_.queries.release(count_);
    wait_for_exchange();
    end_iteration<0>(more, [] {});
    return more;
  }

  /// Computes the dQ of the iteration before, and prepares the next. `start_more` issues `kStarted` GEMMs.
  template <int kStarted, class StartMore>
  ANYMASK_DEVICE void end_iteration(bool more, StartMore start_more) {
    const int skips = skips_, dq_tile = next_dq_tile_;
    const auto meanwhile = [&] {
      start_more();
      if (!more && !kHoldsKeys) shared_.values.release(kv_count_);
      if constexpr (kLooksEarly) wait_for_iteration(count_ + 1, more);
    };
    if constexpr (kIsTight) {
      meanwhile(), add_previous_dq();
      dq_tile_ = dq_tile;
    } else if (owes_dq()) {
      Dq dq;
      issue_previous_dq_gemm(dq, first_dq_column());
      meanwhile();
      ptx::wgmma_wait<kStarted>(dq);
      outputs_.put_dq(dq, count_ - 1, warp_ % 4, first_dq_column());
    } else {
      meanwhile();
    }
    skipped_ = skips;
    shared_.exchanged.arrive_once();
    ++count_;
    if constexpr (!kLooksEarly) wait_for_iteration(count_, more);
    prefetch_row_data();
  }

  // In backward_wide.cuh.

  ANYMASK_DEVICE bool iterate_gemm_by_gemm();
  ANYMASK_DEVICE void add_previous_dq();
  ANYMASK_DEVICE void mainloop_with_shared_keys();
  template <int kHalf>
  ANYMASK_DEVICE void add_half_of_dq(const Dq& dq, int dq_tile);

  // From S and dP to P and dS.

  /// Makes P and dS while the S and dP GEMMs finish. `use_p` is called as soon as P exists, and issues `kStarted`
  /// GEMMs.
  template <int kStarted, class UseP>
  ANYMASK_DEVICE void compute_p_and_ds(Packed& p, Packed& ds, Scores& dp, UseP use_p) {
    const auto& rows = shared_.statistics[stage()];
    if constexpr (Mod::kIsRuntime) {
      const uint32_t kept = attn_.dropout ? fragment().kept() >> first_accumulator() : kAllVisible;
      ptx::wgmma_wait<0>(scores_, dp);
      gpu::compute_ds_with_score_mod<Element, Mod>(p, ds, scores_, dp, fragment(), visible_, kept, rows,
                                                   first_accumulator(), params_.d_biases);
      use_p();
    } else {
      if constexpr (!kHasAddends && !kPresets && !kHoldsKeys) lse_ = {rows.lse_log2 + query_};
      OwnMod mod;
      uint32_t kept = kAllVisible;
      if constexpr (!Mod::kIsIdentity) {
        mod.prepare(fragment(), params_.bias, shared_.bias[stage()], warp_ % 4 * kWarpRows, first_key());
        if constexpr (kDrops)
          kept = fragment().kept(), ptx::force_evaluation<1>(reinterpret_cast<float*>(&kept), params_.zero);
      }
      ptx::wgmma_wait<1>(scores_);
      mod.apply(scores_, attn_.score_options);
      if (ref_ != kFullRef) {
        if constexpr (Config::kGathers) {
          if (ANYMASK_RARELY(ref_ == kHugeRef)) iteration().huge.offset(scores_, attn_.score_options.scale);
        }
        tile::apply_mask<kQueries / 2>(scores_, visible_, -kInfinity);
      }
      // What dS is a multiple of: P before dropout, times a softcap's derivative.
      Packed weights;
      recompute_p(p, weights);
      if constexpr (kDrops) tile::apply_mask(p, kept);
      use_p();
      ptx::wgmma_wait<kStarted>(dp);
      compute_ds(ds, weights, dp, kept);
      if constexpr (kHasGradient) {
        if (params_.d_biases) mod.add_gradient(params_.d_biases, fragment(), visible_, dp, far_sum_);
      }
    }
  }

  /// The weights are also left in S, in float32.
  ANYMASK_DEVICE void recompute_p(Packed& p, Packed& weights) {
    const float scale = Mod::softmax_scale(attn_.score_options);
    if constexpr (kCaps) {
      gpu::recompute_capped_p<Element>(p, scores_, scale, lse_);
    } else if constexpr (kHasAddends || kPresets) {
      gpu::recompute_p<Element, kPace>(p, scores_, scale, gpu::Subtracted{}, params_.zero);
    } else {
      gpu::recompute_p<Element>(p, scores_, scale, lse_);
    }
    tile::round_to<Element, kQueries / 2>(weights, scores_);
  }

  /// For a bias's gradient, it is also left in dP, in float32.
  ANYMASK_DEVICE void compute_ds(Packed& ds, const Packed& weights, Scores& dp, uint32_t kept) {
    const auto pair = [&](int n) {
      return kKeepsP ? float2{scores_[n], scores_[n + 1]} : ptx::unpack<Element>(weights[n / 2]);
    };
    if constexpr (!kHasAddends) {
      if constexpr (!kHoldsKeys) delta_ = {shared_.statistics[stage()].delta + query_};
      if constexpr (kDrops) tile::apply_mask<32>(dp, kept, 0);
      gpu::compute_ds<Element>(ds, pair, dp, delta_, kDrops ? attn_.dropout.gain : 1);
    } else if constexpr (kKeepsP || kHasGradient) {
      gpu::compute_ds<Element>(ds, pair, dp, gpu::Subtracted{});
    } else {
      gpu::compute_ds<Element>(ds, weights, dp);
    }
  }

  /// Waits for an iteration's Q and dO, if there is one, and reads its descriptor.
  ANYMASK_DEVICE void wait_for_iteration(uint32_t n, bool exists) {
    if (exists) shared_.queries.wait(n);
    const auto& next = shared_.iterations[shared_.queries.stage(n)];
    ref_ = exists ? next.refs[warpgroup_] : kFullRef;
    if constexpr (!kIsTight) skips_ = next.skips;
  }

  /// Reads the LSE, delta and mask bits that an iteration needs, before its first GEMM.
  ANYMASK_DEVICE void prefetch_row_data() {
    const auto& rows = shared_.statistics[stage()];
    if constexpr (kPresets) gpu::preset_scores(scores_, {rows.lse_log2 + query_}, attn_.score_options.scale);
    if constexpr (kHoldsKeys && !kHasAddends && !Mod::kIsRuntime)
      lse_ = {rows.lse_log2 + query_}, delta_ = {rows.delta + query_};
    visible_ = kAllVisible;
    if (!ANYMASK_RARELY(ref_ != kFullRef)) return;
    if constexpr (Config::kGathers) {
      visible_ = iteration().visible(warp_);
    } else {
      visible_ = fragment().visible(ref_) >> first_accumulator();
    }
  }

  // The five GEMMs.

  /// K or V as the A operand.
  template <class Tile>
  ANYMASK_DEVICE decltype(auto) owned(const tile::Packed<Config::kDim>& held, const Tile& tile) const {
    if constexpr (kHoldsKeys) {
      return held;
    } else {
      return tile::k_major(tile, first_key());
    }
  }

  ANYMASK_DEVICE AddendPicker picker(AddendPicker::For which, int query) const {
    return {which, kIsTight ? ptx::thread_index() : threadIdx.x, kHoldsKeys ? 1 : count_ + query, params_.zero};
  }

  /// The step of a GEMM that adds to each of its queries, from `query` on.
  template <int kCount>
  ANYMASK_DEVICE auto adding(const AddendPicker& picker, float (&d)[kCount], int query) const {
    return [&, query] {
      if constexpr (kHasAddends) picker.add(d, shared_.statistics[stage()] + query);
    };
  }

  ANYMASK_DEVICE void issue_qk_gemm() {
    to_scores_ = picker(AddendPicker::For::kScores, 0);
    tile::issue_gemm<Config::kDim>(scores_, owned(held_k_, k()), tile::k_major(q(), share() * kQueries), kPresets,
                                   adding(to_scores_, scores_, share() * kQueries));
  }

  template <int kCount>
  ANYMASK_DEVICE void issue_dp_gemm(float (&dp)[kCount], int query) {
    to_dp_ = picker(AddendPicker::For::kDp, query);
    tile::issue_gemm<Config::kValueDim>(dp, owned(held_v_, v()), tile::k_major(d_out(), query), false,
                                        adding(to_dp_, dp, query));
  }

  template <class P>
  ANYMASK_DEVICE void issue_dv_gemm(const P& p) {
    tile::issue_gemm<kMaskTile>(dv_, p, tile::mn_major(d_out(), share() * kValueColumns), true);
  }

  template <class Ds>
  ANYMASK_DEVICE void issue_dk_gemm(const Ds& ds) {
    tile::issue_gemm<kMaskTile>(dk_, ds, tile::mn_major(q(), share() * kKeyColumns), true);
  }

  template <int kKeys>
  ANYMASK_DEVICE void issue_dq_gemm(Dq& dq, uint32_t n, int first_key, int column) {
    tile::issue_gemm<kKeys>(dq, tile::mn_major(shared_.exchange, ds_column(n), first_key),
                            tile::mn_major(k(), column, first_key), false);
  }

  /// It sums over the keys of the warpgroups that did not skip that iteration.
  ANYMASK_DEVICE void issue_previous_dq_gemm(Dq& dq, int column) {
    if (ANYMASK_RARELY(skipped_ != 0)) {
      issue_dq_gemm<kMaskTile>(dq, count_ - 1, (skipped_ & 1) * kMaskTile, column);
    } else {
      issue_dq_gemm<Config::kKeys>(dq, count_ - 1, 0, column);
    }
  }

  // This warpgroup's keys, its share of what the two divide, and the current iteration's buffers.

  ANYMASK_DEVICE int first_dq_column() const { return kAlternates ? 0 : warpgroup_ * kQueryColumns; }
  ANYMASK_DEVICE bool owes_dq() const { return skipped_ != kBothSkipped && (!kAlternates || count_ % 2 == warpgroup_); }
  ANYMASK_DEVICE int first_key() const { return kSharesKeys ? 0 : warpgroup_ * kMaskTile; }
  ANYMASK_DEVICE int share() const { return kSharesKeys ? warpgroup_ : 0; }
  ANYMASK_DEVICE int warp_row() const { return first_key() + warp_ % 4 * kWarpRows; }
  ANYMASK_DEVICE int first_accumulator() const { return share() * kQueries / 2; }
  ANYMASK_DEVICE static int ds_column(uint32_t n) { return n % 2 * kMaskTile; }
  ANYMASK_DEVICE uint32_t stage() const { return shared_.queries.stage(count_); }
  ANYMASK_DEVICE auto& k() const { return shared_.k[shared_.keys.stage(kv_count_)]; }
  ANYMASK_DEVICE auto& v() const { return shared_.v[shared_.values.stage(kv_count_)]; }
  ANYMASK_DEVICE auto& q() const { return shared_.q[stage()]; }
  ANYMASK_DEVICE auto& d_out() const { return shared_.d_out[stage()]; }
  ANYMASK_DEVICE const auto& iteration() const { return shared_.iterations[stage()]; }

  ANYMASK_DEVICE gpu::TileFragment<Major::kKey> fragment() const {
    return {attn_, iteration().head, iteration().row, iteration().column + first_key() / kMaskTile,
            ptx::thread_in_warpgroup()};
  }

  // The exchange of dS.

  ANYMASK_DEVICE void write_exchange(const Packed& pairs, int column) {
    tile::write_rows<kQueries>(shared_.exchange, warp_row(), column + share() * kQueries, pairs);
  }

  /// The proxy fence is the reader's: in the writer it would stall until the stores to shared memory were done.
  ANYMASK_DEVICE void wait_for_exchange() {
    if (ANYMASK_RARELY(skipped_ == kBothSkipped)) outputs_.finish_stores(kv_count_);
    shared_.exchanged.wait((count_ - 1) % 2);
    ptx::fence_proxy_async();
  }

  ANYMASK_DEVICE void epilogue(const auto& kv, bool is_whole) {
    outputs_.put_dk_and_dv(kv, is_whole, kv_count_, warp_row(), share(), dk_, dv_);
  }

  const typename Config::Params& params_;
  const AttentionParams& attn_;
  typename Config::Shared& shared_;
  Outputs outputs_;
  int warp_, warpgroup_;
  int query_ = gpu::first_query(first_accumulator());
  AddendPicker to_scores_, to_dp_;
  Statistic lse_, delta_;
  tile::Packed<Config::kDim> held_k_, held_v_;
  uint32_t kv_count_ = 0, count_ = 0;
  tile::Accumulator<kKeyColumns> dk_;
  tile::Accumulator<kValueColumns> dv_;
  FarSum far_sum_;
  Scores scores_;
  uint32_t visible_;
  int ref_, skips_, skipped_, dq_tile_, next_dq_tile_;
};

}  // namespace anymask::sm90
