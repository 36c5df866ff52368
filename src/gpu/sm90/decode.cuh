// The decode kernel. A CTA works through its stream-K range (attention/stream_k.h), 64 keys in each iteration. Each
// consumer warpgroup has 64 of a Q tile's GQA-packed rows, and the two fill each other's gaps:
//
//   warpgroup 0   | S = Q Kᵀ | softmax  | O += P V | S = Q Kᵀ | ...
//   warpgroup 1              | S = Q Kᵀ | softmax  | O += P V | ...
//
// With 64 rows or fewer the second is idle, unless the tile is split anyway; then they alternate at its keys. An
// iteration takes less time than memory takes to deliver its keys, so decode runs at the speed of memory even though
// most of its rows are padding. The producers run 128 KB ahead, across work-tile boundaries.
//
// In MLA, 64 rows of O fill both warpgroups, 256 columns each. The first computes P and hands it to the second. Shared
// memory holds Q and two stages of K, 72 KB apiece.
//
//   warpgroup 0   | S = Q Kᵀ | softmax | O += P V, left half  |
//   warpgroup 1                        | O += P V, right half |
//
// With an FP8 cache, the second warpgroup uses its wait to make V fit for wgmma (float8_values.cuh).
#pragma once

#include "gpu/sm90/decode_producer.cuh"
#include "gpu/sm90/float8_values.cuh"
#include "gpu/tile/long_sum.cuh"
#include "gpu/tile/softmax.cuh"

namespace anymask::sm90 {

template <class Config>
class DecodeConsumer {
  static constexpr int kColumns = Config::kMla ? Config::kValueDim / 2 : Config::kValueDim;

 public:
  using LongSum = tile::LongSum<typename Config::Probability, kColumns / 2>;

  ANYMASK_DEVICE DecodeConsumer(const DecodeKernelParams& params, typename Config::Shared& shared, int warp,
                                typename LongSum::Totals& totals)
      : args_(params.args), shared_(shared), warp_(warp), warpgroup_(warp / 4), totals_(totals) {}

  ANYMASK_DEVICE void run() {
    shared_.for_each_work_tile([&](const decode::WorkTile& work, uint32_t n_work) {
      shared_.queries.wait(n_work);
      const uint32_t end = count_ + work.iterations.size();
      alternates_ = kHoldsQueries && args_.schedule.splits_per_cta == 2 && work.split != decode::WorkTile::kUnsplit;
      if (first_row() >= work.tile.rows.size()) {
        shared_.queries.release(n_work);
        for (; count_ != end; ++count_) shared_.kv_tiles.wait(count_), shared_.kv_tiles.release(count_);
        return;
      }
      tile::clear(out_);
      float factor[2];
      kMla&& warpgroup_ == 1 ? follow(work, n_work, end, factor) : lead(work, n_work, end, factor);
      epilogue(work, factor);
    });
  }

 private:
  using Element = typename Config::Element;
  using P = uint32_t[Config::kProbabilityWords];
  static constexpr bool kFloat8 = Config::kFloat8;
  /// With an FP8 cache: the converted V is there; and both warpgroups are done with it.
  using Converted = ptx::NamedBarrier<2, 2 * kWarpgroupThreads>;
  using Used = ptx::NamedBarrier<3, 2 * kWarpgroupThreads>;
  static constexpr bool kMla = Config::kMla, kHoldsQueries = Config::kHoldsQueries;

  ANYMASK_DEVICE bool has_score_mod() const { return !Config::kFast && args_.has_score_mod; }
  ANYMASK_DEVICE int first_row() const { return kMla || alternates_ ? 0 : warpgroup_ * kMaskTile; }
  ANYMASK_DEVICE int split(const decode::WorkTile& work) const { return work.split + (alternates_ ? warpgroup_ : 0); }
  ANYMASK_DEVICE int warp_row() const { return first_row() + warp_ % 4 * kWarpRows; }
  ANYMASK_DEVICE int first_column() const { return kMla ? warpgroup_ * kColumns : 0; }

  ANYMASK_DEVICE void lead(const decode::WorkTile& work, uint32_t n_work, uint32_t end, float (&factor)[2]) {
    // Pacing keeps few exponentials in flight, where O leaves few registers.
    tile::Softmax<typename Config::Probability, kHoldsQueries ? 0 : 12> softmax(ptx::opaque_zero());
    tile::Packed<Config::kDim> held;
    if constexpr (kHoldsQueries) tile::read_rows(held, shared_.q, warp_row()), shared_.queries.release(n_work);
    if constexpr (!kHoldsQueries) ptx::fence_proxy_async();
    const bool has_rows = warp_row() < work.tile.rows.size();
    const float descale = kFloat8 ? args_.call.descales.of_qk(work.tile.request.batch, work.tile.kv_head) : 1;
    mainloop(work, end, [&] {
      tile::Accumulator<kMaskTile> scores;
      wait_for_kv();
      if (alternates_ && count_ % 2 != warpgroup_) return;
      const auto keys = tile::k_major(shared_.k[shared_.kv_tiles.stage(count_)]);
      if constexpr (kHoldsQueries) {
        tile::issue_gemm<Config::kDim>(scores, held, keys, false);
      } else {
        tile::issue_gemm<Config::kDim>(scores, tile::k_major(shared_.q, first_row()), keys, false);
      }
      const int kv_tile = work.kv_tiles.at(work.iterations.end - (end - count_));
      const bool partial = !work.full.contains(kv_tile);
      ptx::wgmma_wait<0>(scores);
      if constexpr (kFloat8) tile::scale_rows(scores, {descale, descale});
      if (ANYMASK_RARELY(partial || has_score_mod())) modify_and_mask(work, kv_tile, partial, scores);
      if constexpr (kFloat8) shared_.kv_tiles.release(count_);
      factor[0] = factor[1] = 1;
      P p = {};
      const bool needs_rescale = has_rows && softmax.step(scores, p, factor, args_.scale());
      if constexpr (kMla) handover().give(count_ + n_work, factor, p);
      if constexpr (kFloat8) Converted::sync();
      pv_gemm(work, end, p, needs_rescale, factor);
      if constexpr (kFloat8) Used::arrive();
    });
    if constexpr (!kHoldsQueries) shared_.queries.release(n_work);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SoftmaxState own = softmax.row(half, args_.scale());
      const int index = row_index(work, half);
      factor[half] = index < work.tile.rows.end ? args_.outputs.finish_row(args_.call, work.tile, split(work), index,
                                                                           own, ptx::lane() % 4 == 0)
                                                : 0;
    }
    if constexpr (kMla) handover().give(count_ + n_work, factor, nullptr);
  }

  ANYMASK_DEVICE void follow(const decode::WorkTile& work, uint32_t n_work, uint32_t end, float (&factor)[2]) {
    if constexpr (kMla) {
      shared_.queries.release(n_work);
      mainloop(work, end, [&] {
        wait_for_kv();
        if constexpr (kFloat8) convert(work, end);
        P p;
        handover().take(count_ + n_work, factor, p);
        pv_gemm(work, end, p, __any_sync(ptx::kAllLanes, factor[0] != 1 || factor[1] != 1), factor);
        if constexpr (kFloat8) Used::sync();
      });

      handover().take(count_ + n_work, factor, nullptr);
    }
  }

  /// The parts of the long sum are counted back from `end`, so that it takes no register to tell where one ends.
  template <class Iterate>
  ANYMASK_DEVICE void mainloop(const decode::WorkTile& work, uint32_t end, Iterate iterate) {
    const auto ends_part = [&] { return (end - count_) % LongSum::kPart == 0; };
    while (count_ != end) {
      // An inner loop is faster, where there are registers for it.
      do {
        iterate();
        if constexpr (!kFloat8) shared_.kv_tiles.release(count_);
        ++count_;
      } while (kHoldsQueries && !ends_part());
      if (ANYMASK_RARELY(ends_part() && count_ != end)) long_sum(work, end - count_ + 1).end_part(out_);
    }
    if (work.iterations.size() > LongSum::kPart) long_sum(work, 1).finish(out_);
  }

  /// As it stands in the iteration from which so many are `left`.
  ANYMASK_DEVICE LongSum long_sum(const decode::WorkTile& work, uint32_t left) const {
    return LongSum(totals_, (work.iterations.size() - 1) / LongSum::kPart - (left - 1) / LongSum::kPart);
  }

  ANYMASK_DEVICE void wait_for_kv() {
    shared_.kv_tiles.wait(count_);
    if (!Config::kFast && args_.contiguous_keys == 0) ptx::fence_proxy_async();
  }

  ANYMASK_DEVICE void modify_and_mask(const decode::WorkTile& work, int kv_tile, bool partial,
                                      tile::Accumulator<kMaskTile>& scores) {
    const uint32_t visible = partial ? decode::fragment_word<kMaskTile>(bits(work, 0), bits(work, 1)) : kAllVisible;
    if (has_score_mod()) modify(work, kv_tile, visible, scores);
    if (!partial) return;
    tile::apply_mask<32>(scores, visible, -kInfinity);
    if (kFloat8 || !zero_invalid_values(work, kv_tile)) return;
    kMla || warpgroup_ == 0 ? ptx::NamedBarrier<2, 128>::sync() : ptx::NamedBarrier<3, 128>::sync();
  }

  /// A few at a time, since registers are short. Where O is wide, the loop is not unrolled, which puts the others in
  /// local memory meanwhile.
  ANYMASK_DEVICE void modify(const decode::WorkTile& work, int kv_tile, uint32_t visible,
                             tile::Accumulator<kMaskTile>& scores) const {
    constexpr int kAtOnce = Config::kDim <= 64 ? 32 : kHoldsQueries ? 16 : 8, kUnrolled = kHoldsQueries ? 2 : 1;
    float own[32 / kAtOnce][kAtOnce];
#pragma unroll
    for (int n = 0; n < 32; ++n) own[n / kAtOnce][n % kAtOnce] = scores[n];
#pragma unroll kUnrolled
    for (int n = 0; n < 32; n += kAtOnce) {
      decode::modify_scores(own[n / kAtOnce], visible >> n, args_.call, work.tile, work.tile.rows.begin + warp_row(),
                            kv_tile * kMaskTile + 2 * n);
    }
#pragma unroll
    for (int n = 0; n < 32; ++n) scores[n] = own[n / kAtOnce][n % kAtOnce];
  }

  /// The scores of the keys that this zeroes are masked, so it does not matter that the QK GEMM may be reading them.
  ANYMASK_DEVICE void convert(const decode::WorkTile& work, uint32_t end) {
    if (zero_invalid_values(work, work.kv_tiles.at(work.iterations.end - (end - count_)))) __syncwarp();
    convert_values(shared_.converted, shared_.k[shared_.kv_tiles.stage(count_)], warp_ % 4 * kWarpRows);
    ptx::fence_proxy_async();
    shared_.kv_tiles.release(count_);
    Converted::sync();
  }

  /// Each warp takes 16 keys. Were it left to the loaders, they could not run ahead. Returns whether there were any.
  ANYMASK_DEVICE bool zero_invalid_values(const decode::WorkTile& work, int kv_tile) {
    if (work.bounds.bits(kv_tile) == ~decode::KeyBits{0}) return false;
    auto& values = shared_.v(shared_.kv_tiles.stage(count_));
    const int first = warp_ % 4 * kWarpRows, first_key = kv_tile * kMaskTile + first;
    const Range hidden = (work.bounds.hidden - first_key) & Range{0, kWarpRows};
    zero_invalid_rows(values, first, kWarpRows, work.bounds.outer - first_key);
    if constexpr (!Config::kFast) zero_invalid_rows(values, first + hidden.begin, hidden.size(), {});
    ptx::fence_proxy_async();
    return true;
  }

  ANYMASK_DEVICE decode::KeyBits bits(const decode::WorkTile& work, int half) const {
    const decode::DecodeParams& call = args_.call;
    return shared_.bits[shared_.kv_tiles.stage(count_)]
                       [call.token_of(work.tile, row_index(work, half)) - call.tokens(work.tile).begin];
  }

  ANYMASK_DEVICE void pv_gemm(const decode::WorkTile& work, uint32_t end, const P& p, bool needs_rescale,
                              const float (&factor)[2]) {
    if (ANYMASK_RARELY(needs_rescale)) tile::scale_rows(out_, factor), long_sum(work, end - count_).scale_rows(factor);
    if constexpr (Config::kFloat8Probs) {
      tile::issue_gemm<kMaskTile>(out_, p, tile::k_major(shared_.converted, first_column()), true);
    } else if constexpr (kFloat8) {
      tile::issue_gemm<kMaskTile>(out_, p, tile::mn_major(shared_.converted, first_column()), true);
    } else {
      tile::issue_gemm<kMaskTile>(out_, p, tile::mn_major(shared_.v(shared_.kv_tiles.stage(count_)), first_column()),
                                  true);
    }
    ptx::wgmma_wait<0>(out_);
  }

  ANYMASK_DEVICE auto& handover() const { return shared_.more[warp_ % 4]; }

  ANYMASK_DEVICE int row_index(const decode::WorkTile& work, int half) const {
    return work.tile.rows.begin + warp_row() + fragment_row(ptx::lane(), 2 * half);
  }

  /// GQA-packed rows are not a box that TMA could store, so each thread writes its own.
  ANYMASK_DEVICE void epilogue(const decode::WorkTile& work, const float (&factor)[2]) const {
    const decode::Outputs& outputs = args_.outputs;
    const int first = first_column() + fragment_column(ptx::lane(), 0), left = outputs.dim - first;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = row_index(work, half);
      if (index >= work.tile.rows.end) continue;
      const auto each_pair = [&](auto write) {
#pragma unroll
        for (int column = 0; column < kColumns; column += 8) {
          if (column < left) write(column / 2, out_[column / 2 + 2 * half], out_[column / 2 + 2 * half + 1]);
        }
      };
      if (work.split != decode::WorkTile::kUnsplit) {
        auto* to = reinterpret_cast<float2*>(outputs.partial_row(work.tile, split(work), index) + first);
        each_pair([&](int at, float low, float high) { to[at] = {low, high}; });
      } else {
        const int64_t row = decode::DecodeParams::offset(outputs.out, work.tile, args_.call.row(work.tile, index));
        auto* to = reinterpret_cast<uint32_t*>(outputs.out.as<Element>() + row + first);
        each_pair([&](int at, float low, float high) {
          to[at] = ptx::pack<Element>(low * factor[half], high * factor[half]);
        });
      }
    }
  }

  const decode::DecodeArgs& args_;
  typename Config::Shared& shared_;
  int warp_, warpgroup_;
  typename LongSum::Totals& totals_;
  /// Whether the warpgroups have the same rows, and each takes every second iteration into a partial result of its own.
  bool alternates_;
  uint32_t count_ = 0;
  tile::Accumulator<kColumns> out_;
};

template <class Variant>
struct DecodeKernel {
  using Config = DecodeConfig<Variant>;
  using Params = DecodeKernelParams;
  using Shared = typename Config::Shared;
  static constexpr CtaShape kCta{Config::kShape.producer_registers};
  static constexpr int kConsumerWarps = kCta.consumer_warps();

  static void launch(Executor& executor, const decode::Problem& problem, const Target& target) {
    const int rows = problem.call.attn.shape.q_len * problem.call.group;
    const bool alternates = Config::kHoldsQueries && rows <= kMaskTile && !problem.batch_invariant;
    const auto args = decode::DecodeArgs::make(executor, problem, Config::kRows, target.sm_count, alternates ? 2 : 1);
    const auto map = [&](const Tensor& x) {
      return args.contiguous_keys == 0 ? TmaTensor() : TmaTensor(x, args.contiguous_keys);
    };
    launch_ctas<DecodeKernel>(
        executor, args.schedule.ctas(),
        {map(problem.k), map(problem.v), args, rows > Config::kRows ? ptx::Reuse::kLikely : ptx::Reuse::kNone});
    gpu::combine_splits_early(executor, args.call, args.schedule, args.outputs);
  }

  ANYMASK_DEVICE static void init(const Params& params, Shared& shared) {
    ptx::griddep_launch_dependents();
    if (const View& lengths = params.args.call.requests.bands.kv_lengths) ptx::prefetch(lengths.data);
    if (params.args.contiguous_keys != 0) ptx::prefetch(params.k.map), ptx::prefetch(params.v.map);
    shared.found.init(decode::kLoadWarps);
    shared.work_tiles.init(kConsumerWarps + kLoaders + 1);
    shared.queries.init(kConsumerWarps);
    shared.kv_tiles.init(kConsumerWarps, kLoaders + 1);
    if constexpr (Config::kMla) {
      for (auto& box : shared.more) box.init();
    }
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp < kLoaders) load_kv<Config>(params, shared, 32 * warp);
    if (warp == kLoaders) compute_mask_bits<Config>(params.args.call, shared);
    if (warp == kLoaders + 1) schedule_work<Config>(params.args, shared);
  }

  ANYMASK_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    if (warp >= 4) {
      shared.finder.template find<Config::kPath>(params.args, ptx::NamedBarrier<1, decode::kLoadThreads>::sync);
      shared.found.arrive_once();
    }
    typename DecodeConsumer<Config>::LongSum::Totals totals;
    DecodeConsumer<Config>(params, shared, warp, totals).run();
  }
};

}  // namespace anymask::sm90
