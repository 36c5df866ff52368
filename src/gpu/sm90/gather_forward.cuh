// The forward pass over a union of lists, up to head dim 256. Its consumers are those of forward.cuh, which see only an
// iteration's descriptor. That has the mask bits of each row, and comes with the keys.
#pragma once

#include "gpu/sm90/forward.cuh"
#include "gpu/sm90/gather_source.cuh"

namespace anymask::sm90 {

struct GatherForwardParams {
  KvMaps maps;
  gather::ForwardArgs args;
  /// As in ForwardParams.
  uint32_t zero = 0;
  float scale_log2 = args.call.attn.score_options.scale * kLog2E;
};

template <class Variant>
struct GatherForwardConfig : ForwardConfig<Variant> {
  using Dense = ForwardConfig<Variant>;
  using Params = GatherForwardParams;
  static constexpr bool kGathers = true;

  struct Iteration {
    ForwardIteration::ForWarpgroup warpgroups[2];
    gather::WorkTile work, ended;
    RowBits<Dense::kQTile> bits[Dense::kKvMaskTiles];
  };

  struct Shared {
    typename Dense::Queries q[Dense::kQueryStages];
    typename Dense::Keys k[Dense::kKeyStages];
    typename Dense::Values v[Dense::kKeyStages];
    /// Consumers read a descriptor until they start the iteration after it.
    Iteration ring[Dense::kKeyStages + 1];
    tile::Pipeline<Dense::kQueryStages> queries;
    tile::Pipeline<Dense::kKeyStages> keys, values;

    ANYMASK_DEVICE Iteration& iteration(uint32_t n) { return ring[n % std::size(ring)]; }
  };

  ANYMASK_DEVICE static const AttentionParams& attn(const Params& params) { return params.args.call.attn; }
};

template <class Config>
class GatherForwardProducer {
 public:
  ANYMASK_DEVICE GatherForwardProducer(const GatherForwardParams& params, typename Config::Shared& shared, int warp)
      : maps_(params.maps), args_(params.args), shared_(shared), warp_(warp) {}

  ANYMASK_DEVICE void run() {
    for_each_work_tile(args_, [&](int index, const gather::WorkTile& work) {
      const int iterations = ceil_div(work.iterations(), kSteps);
#pragma unroll 1
      for (int n = 0; n < iterations; ++n, ++count_) {
        const Source source(args_, work, n, warp_);
        load_keys(work, n, source,
                  (n == 0 ? ForwardIteration::kFirst : 0) | (n == iterations - 1 ? ForwardIteration::kLast : 0));
        prefetch_step(args_.call, work, work.step(kSteps * (n + 1))),
            prefetch_step(args_.call, work, work.step(kSteps * (n + 2) - 1));
        load_values();
        last_source_ = source;
        if (n > 0) continue;
        shared_.queries.acquire(q_count_);
        load_rows(shared_.q[shared_.queries.stage(q_count_)], args_, args_.q, work, warp_,
                  shared_.queries.full(q_count_));
        shared_.queries.publish(q_count_++);
        prefetch_next_work_tile(args_, index, args_.q);
      }
    });
    shared_.keys.acquire(count_);
    describe(kFullRef, kEmptyRef, ForwardIteration::kFirst | ForwardIteration::kEnd);
    shared_.keys.publish(count_);
    load_values();
    shared_.queries.acquire(q_count_);
    shared_.queries.publish(q_count_);
    ptx::cp_async_commit(), ptx::cp_async_wait<0>();
  }

 private:
  static constexpr int kSteps = Config::kKvMaskTiles;
  using Source = GatheredSource<kSteps>;

  ANYMASK_DEVICE void load_keys(const gather::WorkTile& work, int n, const Source& source, int flags) {
    gather::KeyBits bits[kSteps];
    MaskRef refs[2] = {kEmptyRef, kEmptyRef};
#pragma unroll
    for (int half = 0; half < kSteps; ++half) {
      const int step = work.step(kSteps * n + half);
      bits[half] = RowBits<Config::kQTile>::find(args_.call, work, step);
      if (warp_ == 0) refs[half] = ref_of(work, step);
    }
    shared_.keys.acquire(count_);
    source.load(shared_.k[shared_.keys.stage(count_)], args_.kv.k, maps_.exist, maps_.k, warp_,
                shared_.keys.full(count_));
    typename Config::Iteration& iteration = shared_.iteration(count_);
#pragma unroll
    for (int half = 0; half < kSteps; ++half) iteration.bits[half].write(bits[half]);
    describe(refs[0], refs[1], flags);
    if (warp_ == 0 && (flags & ForwardIteration::kLast)) iteration.work = work;
    __syncwarp();
    shared_.keys.publish(count_);
  }

  /// Even lanes speak for the first consumer warpgroup, and odd ones for the second. Only the state counts.
  ANYMASK_DEVICE MaskRef ref_of(const gather::WorkTile& work, int step) const {
    const int warpgroup = ptx::lane() % 2;
    if (step == gather::kNoStep || warpgroup * kMaskTile >= work.rows.size()) return kEmptyRef;
    const gather::Unions& unions = args_.call.unions;
    const uint32_t state =
        unions.tiles != nullptr ? unions.tile(work.index, step).states[warpgroup] : uint32_t{kPartial};
    return state == kEmpty ? kEmptyRef : state == kFull ? kFullRef : 0;
  }

  ANYMASK_DEVICE void describe(MaskRef first, MaskRef last, int flags) {
    if (warp_ != 0) return;
    typename Config::Iteration& iteration = shared_.iteration(count_);
    if (count_ > 0 && (flags & ForwardIteration::kFirst)) {
      iteration.ended = shared_.iteration(count_ - 1).work;
      flags |= ForwardIteration::kEndsTile;
    }
    iteration.warpgroups[ptx::lane() % 2] = ForwardIteration::for_warpgroup<Config>(first, last, flags, 1, skipped_);
    __syncwarp();
  }

  /// V's count n is for iteration n - 1, since that is when its PV GEMM runs.
  ANYMASK_DEVICE void load_values() {
    shared_.values.acquire(count_);
    if (count_ > 0)
      last_source_.load(shared_.v[shared_.values.stage(count_)], args_.kv.v, maps_.exist, maps_.v, warp_,
                        shared_.values.full(count_));
    shared_.values.publish(count_);
  }

  const KvMaps& maps_;
  const gather::Args& args_;
  typename Config::Shared& shared_;
  int warp_;
  uint32_t count_ = 0, q_count_ = 0;
  int skipped_ = 0;
  Source last_source_;
};

template <class Variant>
struct GatherForwardKernel {
  using Config = GatherForwardConfig<Variant>;
  using Params = GatherForwardParams;
  using Shared = typename Config::Shared;
  static constexpr CtaShape kCta{.producer_registers = 56};

  static void launch(Executor& executor, const gather::ForwardProblem& problem, const Target& target) {
    const Params params{{problem, Config::kKvTile}, {problem, Config::kQTile}};
    launch_ctas<GatherForwardKernel>(executor, min(params.args.schedule.count(), target.sm_count), params);
  }

  ANYMASK_DEVICE static void init(const Params& /*params*/, Shared& shared) {
    shared.queries.init(kCta.consumer_warps(), kWarpgroupWarps);
    shared.keys.init(kCta.consumer_warps(), kWarpgroupWarps);
    shared.values.init(kCta.consumer_warps(), kWarpgroupWarps);
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    GatherForwardProducer<Config>(params, shared, warp).run();
  }

  ANYMASK_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    ForwardConsumer<Config>(params, shared, warp).run();
  }
};

}  // namespace anymask::sm90
