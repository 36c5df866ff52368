// The backward kernel. A CTA owns 128 keys, 64 for each consumer warpgroup, and streams 64 queries at a time past them.
// S is computed transposed, so that P and dS are already laid out as the A operands of the dV and dK GEMMs:
//
//   Sᵀ = K Qᵀ      dPᵀ = V dOᵀ      dV += Pᵀ dO      dK += dSᵀ Q      dQ = dS K
//
// dQ needs the dS of all the CTA's keys, so the warpgroups exchange it through shared memory, and each computes half of
// dQ's columns. They do so one iteration late, which lets them drift half an iteration apart and fill each other's
// gaps:
//
//   tensor cores  | S | dP       | dV              | dQ of the iteration before | dK                          |
//   threads       |   | P from S | dS, to exchange |                            | stage dQ, preset the next S |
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
// At head dims 192 and 128, dK and dV take 160 registers. So a warpgroup waits for each GEMM in turn, and only the
// other fills its gaps. dQ comes a slab at a time, and is added by atomics, for want of room to stage it.
//
// At head dim 256, dK and dV of 64 keys fill both warpgroups, so they share one mask tile of keys. Each computes S for
// half of the queries, they exchange P as well, within the iteration, and each keeps half of dK's and dV's columns.
#pragma once

#include "gpu/common/gather.cuh"
#include "gpu/common/softmax_backward.cuh"
#include "gpu/sm90/backward_producer.cuh"
#include "gpu/sm90/backward_state.cuh"
#include "gpu/sm90/dq_writer.cuh"

namespace anymask::sm90 {

template <class Config>
class BackwardConsumer {
 public:
  ANYMASK_DEVICE BackwardConsumer(const typename Config::Params& params, typename Config::Shared& shared, int warp,
                                  typename Config::LongSum::Totals& totals)
      : params_(params),
        attn_(Config::attn(params)),
        shared_(shared),
        totals_(totals),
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
        finish_stores();
        shared_.values.release(kv_count_);
        LongSum(totals_, kv.parts_before).finish(dk_, dv_);
        epilogue(kv, combine_splits(kv.work));
      }
    }
    wait_for_stores();
  }

 private:
  using Element = typename Config::Element;
  using Mod = typename Config::Mod;
  using LongSum = typename Config::LongSum;
  static constexpr bool kSharesKeys = Config::kSharesKeys, kIsTight = Config::kIsTight;
  static constexpr bool kDrops = Mod::kKind == ScoreModKind::kDropout, kCaps = Mod::kKind == ScoreModKind::kSoftcap;
  using OwnMod = OwnScoreMod<Mod::kKind, Element, Major::kKey>;
  static constexpr int kShares = kSharesKeys ? 2 : 1;
  static constexpr int kQueries = kMaskTile / kShares;
  static constexpr int kKeyColumns = Config::kDim / kShares, kValueColumns = Config::kValueDim / kShares;
  static constexpr bool kAlternates = Config::kAlternatesDq;
  static constexpr int kQueryColumns = kAlternates ? Config::kDim : kIsTight ? kSlabColumns : Config::kDim / 2;
  /// Whether there are registers to keep P in float32 until dS is made.
  static constexpr bool kKeepsP = Config::kDim <= 64 || kSharesKeys;

  /// Whether there are registers for K and V themselves, which halves what the S and dP GEMMs read from shared memory,
  /// and for reading LSE and delta an iteration ahead.
  static constexpr bool kHoldsKeys = Config::kDim <= 64;
  /// Whether the LSE goes into S's accumulator before the GEMM, and so needs no registers of its own.
  static constexpr bool kPresets = !kKeepsP && !Mod::kIsRuntime && !kCaps;
  /// Whether the next queries come early enough to be waited for while dQ is.
  static constexpr bool kLooksEarly = Config::kQueryStages > 2;
  using Statistic = gpu::QueryStatistic<kQueries / 2>;
  using Scores = tile::Accumulator<kQueries>;
  using Packed = tile::Packed<kQueries>;
  using Dq = tile::Accumulator<kQueryColumns>;

  /// A bit for each warpgroup that has no dS in the exchange.
  static constexpr int kBothSkipped = 3;

  ANYMASK_DEVICE void mainloop(const auto& kv) {
    if constexpr (kSharesKeys) {
      mainloop_with_shared_keys();
      epilogue(kv, end_sums(kv));
    } else {
      if constexpr (kHoldsKeys) {
        tile::read_rows(held_k_, k(), warp_row()), tile::read_rows(held_v_, v(), warp_row());
        shared_.values.release(kv_count_);
      }
      skipped_ = kBothSkipped;
      wait_for_iteration(count_, true);
      prefetch_row_data();
      while (ANYMASK_RARELY(ref_ == kEmptyRef) ? skip_iteration() : iterate_with_own_keys()) continue;
      const bool is_whole = end_sums(kv);
      wait_for_exchange();
      if constexpr (kIsTight) return add_previous_dq(), epilogue(kv, is_whole);
      Dq dq;
      issue_previous_dq_gemm(dq, first_dq_column());
      ptx::wgmma_wait<0>(dq);
      // The last dQ is staged after dK and dV, by when the dQ writer has sent the one before it.
      epilogue(kv, is_whole);
      if (owes_dq()) stage_dq(dq, count_ - 1);
    }
  }

  /// Returns whether the work tile has another iteration.
  ANYMASK_DEVICE bool iterate_with_own_keys() {
    if constexpr (kIsTight) return iterate_gemm_by_gemm();
    Scores dp;
    Packed p, ds;
    issue_qk_gemm();
    issue_dp_gemm(dp);
    compute_p_and_ds<1>(p, ds, dp, [&] { issue_dv_gemm(p); });
    const bool more = !iteration().last;
    wait_for_exchange();
    write_exchange(ds, ds_column(count_));
    end_iteration<1>(more, [&] { issue_dk_gemm(ds); });
    ptx::wgmma_wait<0>(dk_, dv_);
    shared_.queries.release(count_ - 1);
    return more;
  }

  /// The same in 32 registers. dP comes in halves, and dS takes the place of P.
  ANYMASK_DEVICE bool iterate_gemm_by_gemm() {
    Packed p;
    issue_qk_gemm();
    ptx::wgmma_wait<0>(scores_);
    if (ref_ != kFullRef) tile::apply_mask<32>(scores_, visible_, -kInfinity);
    gpu::recompute_p<Element>(p, scores_, attn_.score_options.scale);
    issue_dv_gemm(p);
#pragma unroll
    for (int query = 0; query < kMaskTile; query += 32) {
      tile::Accumulator<32> dp;
      tile::issue_gemm<Config::kValueDim>(dp, tile::k_major(v(), first_key()), tile::k_major(d_out(), query), false);
      ptx::wgmma_wait<0>(dp, dv_);
      auto& half = reinterpret_cast<tile::Packed<32>&>(p[query / 4]);
      const auto pair = [&](int n) { return ptx::unpack<Element>(half[n / 2]); };
      gpu::compute_ds<Element>(half, pair, dp, {shared_.statistics[stage()].delta + query_ + query});
      ptx::force_evaluation<8>(reinterpret_cast<float*>(half), params_.zero);
    }
    issue_dk_gemm(p);
    wait_for_exchange();
    write_exchange(p, ds_column(count_));
    ptx::wgmma_wait<0>(dk_);
    return skip_iteration();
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
      stage_dq(dq, count_ - 1);
    } else {
      meanwhile();
    }
    skipped_ = skips;
    shared_.exchanged.arrive_once();
    ++count_;
    if constexpr (!kLooksEarly) wait_for_iteration(count_, more);
    prefetch_row_data();
  }

  /// The atomic adds to the dQ accumulator are the bound, so they are spread out: half run beside dV and dK, and half
  /// beside the next iteration's S and dP.
  ANYMASK_DEVICE void mainloop_with_shared_keys() {
    Scores dp;
    const auto start_iteration = [&] {
      shared_.queries.wait(count_);
      issue_qk_gemm();
      ref_ = iteration().refs[0];
      prefetch_row_data();
      issue_dp_gemm(dp);
    };
    for (start_iteration();;) {
      Packed p, ds;
      compute_p_and_ds<0>(p, ds, dp, [&] { write_exchange(p, ds_column(count_) + 2 * kMaskTile); });
      write_exchange(ds, ds_column(count_));
      ptx::fence_proxy_async();
      const int dq_tile = iteration().dq_tile;
      const bool more = !iteration().last;
      sync_consumers();

      Dq dq;
      issue_dq_gemm<kMaskTile>(dq, count_, 0, first_dq_column());
      issue_dv_gemm(tile::k_major(shared_.exchange, 0, ds_column(count_) + 2 * kMaskTile));
      issue_dk_gemm(tile::k_major(shared_.exchange, 0, ds_column(count_)));
      if (!more) shared_.values.release(kv_count_);
      shared_.dq_handoff.wait(count_);
      ptx::wgmma_wait<2>(dq);
      add_half_of_dq<0>(dq, dq_tile);
      ptx::wgmma_wait<0>(dk_, dv_);
      shared_.queries.release(count_++);
      if (!more) return add_half_of_dq<1>(dq, dq_tile);
      start_iteration();
      add_half_of_dq<1>(dq, dq_tile);
    }
  }

  /// Makes P and dS while the S and dP GEMMs finish. `use_p` is called as soon as P exists, and issues `kStarted`
  /// GEMMs.
  template <int kStarted, class UseP>
  ANYMASK_DEVICE void compute_p_and_ds(Packed& p, Packed& ds, Scores& dp, UseP use_p) {
    const auto& rows = shared_.statistics[stage()];
    const float scale = attn_.score_options.scale;
    if constexpr (Mod::kIsRuntime) {
      const uint32_t kept = attn_.dropout ? fragment().kept() >> first_accumulator() : kAllVisible;
      ptx::wgmma_wait<0>(scores_, dp);
      gpu::compute_ds_with_score_mod<Element, Mod>(p, ds, scores_, dp, fragment(), visible_, kept, rows,
                                                   first_accumulator(), params_.d_biases);
      use_p();
    } else {
      if constexpr (!kPresets && !kHoldsKeys) lse_ = {rows.lse_log2 + query_};
      OwnMod mod;
      uint32_t kept = kAllVisible;
      if constexpr (!Mod::kIsIdentity) {
        mod.prepare(fragment(), params_.bias, shared_.bias[stage()], warp_ % 4 * kWarpRows, first_key());
        if constexpr (kDrops)
          kept = fragment().kept(), ptx::force_evaluation<1>(reinterpret_cast<float*>(&kept), params_.zero);
      }
      ptx::wgmma_wait<1>(scores_);
      if constexpr (Config::kGathers) {
        if (ANYMASK_RARELY(ref_ == iteration().kHugeRef)) iteration().offset_huge_rows(scores_, scale);
      }
      mod.apply(scores_, attn_.score_options);
      if (ref_ != kFullRef) tile::apply_mask<kQueries / 2>(scores_, visible_, -kInfinity);
      // What dS is a multiple of: P before dropout, times a softcap's derivative.
      Packed weights;
      recompute_p(p, weights);
      if constexpr (kDrops) tile::apply_mask(p, kept);
      use_p();
      ptx::wgmma_wait<kStarted>(dp);
      if constexpr (!kHoldsKeys) delta_ = {rows.delta + query_};
      if constexpr (kDrops) tile::apply_mask<32>(dp, kept, 0);
      const auto pair = [&](int n) {
        return kKeepsP ? float2{scores_[n], scores_[n + 1]} : ptx::unpack<Element>(weights[n / 2]);
      };
      gpu::compute_ds<Element>(ds, pair, dp, delta_, kDrops ? attn_.dropout.gain : 1);
      if constexpr (requires { &OwnMod::add_gradient; }) {
        if (params_.d_biases) OwnMod::add_gradient(params_.d_biases, fragment(), visible_, dp);
      }
    }
  }

  /// The weights are also left in S, in float32.
  ANYMASK_DEVICE void recompute_p(Packed& p, Packed& weights) {
    const float scale = Mod::softmax_scale(attn_.score_options);
    if constexpr (kCaps) {
      gpu::recompute_capped_p<Element>(p, scores_, scale, lse_);
    } else if constexpr (kPresets) {
      gpu::recompute_p<Element>(p, scores_, scale);
    } else {
      gpu::recompute_p<Element>(p, scores_, scale, lse_);
    }
    tile::round_to<Element, kQueries / 2>(weights, scores_);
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
    if constexpr (kHoldsKeys && !Mod::kIsRuntime) lse_ = {rows.lse_log2 + query_}, delta_ = {rows.delta + query_};
    visible_ = kAllVisible;
    if (!ANYMASK_RARELY(ref_ != kFullRef)) return;
    if constexpr (Config::kGathers) {
      visible_ = iteration().visible(warpgroup_);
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

  ANYMASK_DEVICE void issue_qk_gemm() {
    tile::issue_gemm<Config::kDim>(scores_, owned(held_k_, k()), tile::k_major(q(), share() * kQueries), kPresets);
  }

  ANYMASK_DEVICE void issue_dp_gemm(Scores& dp) {
    tile::issue_gemm<Config::kValueDim>(dp, owned(held_v_, v()), tile::k_major(d_out(), share() * kQueries), false);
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

  // The exchange of dS, and the ways out for dQ, dK and dV.

  ANYMASK_DEVICE void write_exchange(const Packed& pairs, int column) {
    tile::write_rows<kQueries>(shared_.exchange, warp_row(), column + share() * kQueries, pairs);
  }

  ANYMASK_DEVICE static void sync_consumers() { ptx::NamedBarrier<1, 2 * kWarpgroupThreads>::sync(); }

  /// The proxy fence is the reader's: in the writer it would stall until the stores to shared memory were done.
  ANYMASK_DEVICE void wait_for_exchange() {
    if (ANYMASK_RARELY(skipped_ == kBothSkipped)) finish_stores();
    shared_.exchanged.wait((count_ - 1) % 2);
    ptx::fence_proxy_async();
  }

  ANYMASK_DEVICE void stage_dq(Dq& dq, uint32_t n) {
    if constexpr (Config::kGathers) {
      const int* rows = shared_.dq_rows[n % std::size(shared_.dq_rows)] + fragment_row(ptx::thread_in_warpgroup(), 0);
      add_to_sums(params_.dq_sums, 0, {rows[0], rows[8]}, first_dq_column(), params_.dq_sums.width, dq, true);
    } else {
      shared_.dq_handoff.wait(n);
      gpu::scatter_dq<Config::kSumColumns>(shared_.dq, warp_ % 4, first_dq_column(), dq,
                                           [](float4* to, auto... four) { *to = {four...}; });
      shared_.dq_handoff.release(n);
    }
  }

  /// The tensor may be narrower than the kernel, and its sums then end at `end_column`.
  template <int kCount>
  ANYMASK_DEVICE void add_to_sums(const gather::GradientSums& sums, int64_t first_row, const int (&rows)[2], int column,
                                  int end_column, float (&terms)[kCount], bool scales) const {
    if (scales) tile::scale_rows(terms, {attn_.score_options.scale, attn_.score_options.scale});
#pragma unroll
    for (int slab = 0; slab < 2 * kCount; slab += kSlabColumns) {
      const int absent = column + slab < end_column ? 0 : gather::kNoKey;
      gather::add_to_sums<gather::GradientSums::Order::kByFours>(
          sums, first_row, {rows[0] | absent, rows[1] | absent}, column + slab,
          reinterpret_cast<const tile::Accumulator<kSlabColumns>&>(terms[slab / 2]));
    }
  }

  /// Each warpgroup has a slab of dQ, and they take turns at the third.
  ANYMASK_DEVICE void add_previous_dq() {
    if (ANYMASK_RARELY(!owes_dq())) return;
    const int step = count_ % 2 == warpgroup_ ? 2 * kSlabColumns - first_dq_column() : Config::kDim;
#pragma unroll 1
    for (int column = first_dq_column(); column < Config::kDim; column += step) {
      Dq dq;
      issue_previous_dq_gemm(dq, column);
      shared_.dq_handoff.wait(count_ - 1);
      ptx::wgmma_wait<0>(dq);
      gpu::scatter_dq<Config::kDim>(gpu::dq_accumulator(params_.schedule, Config::kDim, dq_tile_), warp_ % 4, column,
                                    dq, ptx::red_add);
    }
    shared_.dq_handoff.release(count_ - 1);
  }

  template <int kHalf>
  ANYMASK_DEVICE void add_half_of_dq(const Dq& dq, int dq_tile) {
    constexpr int kColumns = kQueryColumns / 2;
    gpu::scatter_dq<Config::kDim>(gpu::dq_accumulator(params_.schedule, Config::kDim, dq_tile), warp_ % 4,
                                  first_dq_column() + kHalf * kColumns,
                                  reinterpret_cast<const tile::Accumulator<kColumns>*>(dq)[kHalf], ptx::red_add);
    if (kHalf == 1) shared_.dq_handoff.release(count_ - 1);
    ptx::end_basic_block(params_.zero);
  }

  /// Returns whether dK and dV are now whole.
  ANYMASK_DEVICE static bool end_sums(const auto& /*list*/) { return true; }

  ANYMASK_DEVICE bool end_sums(const BackwardWork& kv) {
    if (kv.work.splits == 1 && !kv.may_be_long) return true;
    if (kv.may_be_long) return LongSum(totals_, kv.parts_before).end_part(dk_, dv_), false;
    return combine_splits(kv.work);
  }

  ANYMASK_DEVICE bool combine_splits(const gpu::KvWorkTile& work) {
    return gpu::combine_splits<2 * kWarpgroupWarps>(params_.schedule, work, consumer_warp(), dk_, dv_);
  }

  /// That of an inverted list.
  ANYMASK_DEVICE void epilogue(const auto& work, bool /*is_whole*/) {
    const gather::GradientSums& sums = params_.args.sums;
    const int64_t first_row = sums.row(work.batch, work.kv_head, 0);
    const int top = work.list.column * kMaskTile + warp_row() + ptx::lane() / 4;
    const auto if_valid = [&](int key) { return work.list.valid.contains(key) ? key : gather::kNoKey; };
    const int keys[2] = {if_valid(top), if_valid(top + 8)};
    __syncwarp();
    shared_.keys.release(kv_count_);
    add_to_sums(sums, first_row, keys, 0, sums.value_column > 0 ? sums.value_column : sums.width, dk_, true);
    add_to_sums(sums, first_row, keys, sums.value_column, sums.width, dv_, false);
  }

  /// dK is staged where K was, and dV in the exchange.
  ANYMASK_DEVICE void epilogue(const BackwardWork& kv, bool is_whole) {
    const gpu::KvWorkTile& work = kv.work;
    sync_consumers();
    if (is_whole) {
      const int token = work.column * kMaskTile + warp_row();
      const int key_column = share() * kKeyColumns, value_column = share() * kValueColumns;
      const float scale = attn_.score_options.scale, gain = kDrops ? attn_.dropout.gain : 1;
      tile::write_scaled_rows<kValueColumns>(shared_.exchange, warp_row(), value_column, dv_, {gain, gain});
      tile::write_scaled_rows<kKeyColumns>(k(), warp_row(), key_column, dk_, {scale, scale});
      start_stores([&] {
        params_.dv.template store_rows<kValueColumns>(shared_.exchange, warp_row(), value_column, work.batch,
                                                      work.kv_head, token, value_column);
        params_.dk.template store_rows<kKeyColumns>(k(), warp_row(), key_column, work.batch, work.kv_head, token,
                                                    key_column);
      });
    }
    if constexpr (Config::kKeyStages == 1) {
      wait_for_stores();
      shared_.keys.release(kv_count_);
    }
  }

  /// With two stages of K, the last work tile's TMA stores are not waited for until this one is about to start. With
  /// one, the arrival of the new K shows that every warp's stores are over.
  ANYMASK_DEVICE void finish_stores() {
    if (!Config::kGathers && Config::kKeyStages > 1 && kv_count_ > 0) {
      wait_for_stores();
      shared_.keys.release(kv_count_ - 1);
    }
  }

  const typename Config::Params& params_;
  const AttentionParams& attn_;
  typename Config::Shared& shared_;
  typename Config::LongSum::Totals& totals_;
  int warp_, warpgroup_;
  int query_ = gpu::first_query(first_accumulator());
  Statistic lse_, delta_;
  tile::Packed<Config::kDim> held_k_, held_v_;
  uint32_t kv_count_ = 0, count_ = 0;
  tile::Accumulator<kKeyColumns> dk_;
  tile::Accumulator<kValueColumns> dv_;
  Scores scores_;
  uint32_t visible_;
  int ref_, skips_, skipped_, dq_tile_, next_dq_tile_;
};

template <class Variant>
struct BackwardKernel {
  using Config = BackwardConfig<Variant>;
  using Params = BackwardParams;
  using Shared = typename Config::Shared;
  static constexpr CtaShape kCta = Config::kCta;
  static constexpr int kConsumerWarps = kCta.consumer_warps();

  static void launch(Executor& executor, const BackwardProblem& problem, const Target& target) {
    // A variant for a special case has no twin of its own.
    constexpr BackwardShape kGeneral = Config::kDim <= 64    ? kBackward64
                                       : Config::kDim <= 128 ? kBackward128
                                                             : kBackward256;
    using General = gpu::Built<typename Variant::Element, 90, kGeneral, kRuntime, 0, Variant::kSharedBytes>;
    const gpu::BackwardSchedules schedules =
        gpu::schedule_backward(executor, target, problem, {Config::kKvMaskTiles, Config::kSumColumns},
                               {kGeneral.kv_mask_tiles, kGeneral.dim}, target.sm_count, !problem.deterministic);
    const auto map = [&](const Tensor& x, int rows = kMaskTile) {
      return TmaTensor(x, rows, problem.attn.plan.permutation);
    };
    Params params{map(problem.q),
                  map(problem.k),
                  map(problem.v),
                  map(problem.d_out),
                  map(problem.dk, kWarpRows),
                  map(problem.dv, kWarpRows),
                  BiasSource::make(Variant::Mod::kKind, executor, problem.attn, kMaskTile),
                  problem.attn,
                  {},
                  problem.preprocess.statistics,
                  problem.d_biases};
    gpu::launch_backward<Variant, General>([&]<class Own>(Own, gpu::RunsIf condition) {
      params.condition = condition,
      params.schedule = condition == gpu::RunsIf::kNoneHuge ? schedules.own : schedules.general;
      launch_ctas<BackwardKernel<Own>>(executor, min(params.schedule.work_count, target.sm_count), params,
                                       gpu::Start::kEarly);
    });
    if (problem.deterministic) gpu::postprocess_dq(executor, problem, schedules, gpu::DqOrder::kByFours);
  }

  /// Each of a call's kernels is launched while the one before it runs, so that an unwanted one adds next to no time.
  ANYMASK_DEVICE static bool is_wanted(const Params& params) {
    ptx::griddep_wait();
    if (params.condition == gpu::RunsIf::kNoneHuge) ptx::griddep_launch_dependents();
    return gpu::is_wanted(params.condition, params.schedule);
  }

  ANYMASK_DEVICE static void init(const Params& params, Shared& shared) {
    for (const TmaTensor* tensor : {&params.k, &params.q, &params.d_out, &params.v}) ptx::prefetch(tensor->map);
    shared.keys.init(kConsumerWarps);
    shared.values.init(kConsumerWarps);
    shared.queries.init(kConsumerWarps);
    shared.queued_kv.init(1);
    shared.queued_iterations.init(2);
    shared.dq_handoff.init(Config::kAlternatesDq ? kWarpgroupWarps : kConsumerWarps);
    shared.exchanged.init(kConsumerWarps);
    shared.landed.init(1);
    shared.ended.init(1);
    shared.postprocessor_stopped.init(1);
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp == 3) {
      BackwardScheduler<Config>(params, shared).run();
    } else if (warp == 2) {
      BackwardLoader<Config>(params, shared).run();
    } else if (params.schedule.deterministic) {
      DqWriter<Config>(params, shared).run_deterministic(warp);
    } else {
      warp == 0 ? DqWriter<Config>(params, shared).run() : DqPostprocessor<Config>(params, shared).run();
    }
  }

  ANYMASK_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    typename Config::LongSum::Totals totals;
    BackwardConsumer<Config>(params, shared, warp, totals).run();
    if (!params.schedule.deterministic) DqPostprocessor<Config>(params, shared).convert_the_rest(consumer_warp());
  }
};

}  // namespace anymask::sm90
