// The forward kernel. A CTA runs one flat mainloop over all its work tiles, 128 queries by up to 128 keys at a time:
//
//   tile scheduler  --descriptors-->  K loader   --Q, K-->  two consumer warpgroups, 64 queries each
//   (forward_producer.cuh)            V loaders  --V----->  (forward_consumer.cuh)
#pragma once

#include "gpu/sm90/forward_consumer.cuh"
#include "gpu/sm90/forward_producer.cuh"

namespace anymask::sm90 {

/// All of a forward kernel but its launch.
template <class Config>
struct ForwardCta {
  using Params = typename Config::Params;
  using Shared = typename Config::Shared;
  static constexpr CtaShape kCta = Config::kCta;
  /// The work tiles that each CTA should have in the last set of heads (gpu/common/raster_order.h).
  static constexpr int kLastTilesPerCta = 4;

  ANYMASK_DEVICE static void init(const Params& params, Shared& shared) {
    for (const TmaTensor* tensor : {&params.q, &params.k, &params.v, &params.out}) ptx::prefetch(tensor->map);
    shared.iterations.init(1);
    shared.queries.init(kCta.consumer_warps());
    shared.keys.init(kCta.consumer_warps());
    shared.values.init(kCta.consumer_warps());
    for (ptx::Mbarrier& landed : shared.values_landed) landed.init(1);
    shared.counter_open.init(1);
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    // A warp's number decides its quarter of the SM, and the tile schedulers of an SM's CTAs should not share one.
    if constexpr (kCta.ctas_per_sm > 1) warp = (warp + blockIdx.x * kCta.ctas_per_sm / gridDim.x) % kWarpgroupWarps;
    if (warp == 0) ForwardScheduler<Config>(params, shared).run();
    if (warp == 1) load_queries_and_keys<Config>(params, shared);
    if (warp >= 2) load_values<Config>(params, shared, warp - 2);
  }

  ANYMASK_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    ForwardConsumer<Config>(params, shared, warp).run();
  }
};

template <class Variant>
struct ForwardKernel : ForwardCta<ForwardConfig<Variant>> {
  using Config = ForwardConfig<Variant>;
  using Cta = ForwardCta<Config>;

  static void launch(Executor& executor, const ForwardProblem& problem, const Target& target) {
    const AttentionParams& attn = problem.attn;
    const int room = target.sm_count * Cta::kCta.ctas_per_sm;
    const gpu::RasterOrder order = gpu::forward_order(attn, Config::kWarpgroups, Cta::kLastTilesPerCta * room);
    const int ctas = min(order.work_count(), room);
    // Tensors that this variant does not read as FP8 are dequantised first.
    const auto input = [&](const Tensor& x, bool takes_float8, const View& descales, int group) {
      const bool is_wider = x.dtype == DType::kFloat8E4M3 && !takes_float8;
      return TmaTensor(is_wider ? gpu::dequantise(executor, x, descales, group) : x, kMaskTile, attn.plan.permutation);
    };
    const auto& [of_q, of_k, of_v] = problem.descales;
    launch_ctas<ForwardKernel>(
        executor, ctas,
        {input(problem.q, Config::kFloat8, of_q, attn.group()),
         input(problem.k, Config::kFloat8, of_k, 1),
         input(problem.v, Config::kFloat8Probs, of_v, 1),
         {problem.out, kWarpRows, attn.plan.permutation},
         BiasSource::make(Config::Mod::kKind, executor, attn, Config::kQTile),
         Config::kFloat8Probs ? gpu::transpose_values(executor, attn, problem.v, Config::kValueDim) : nullptr,
         attn,
         problem.lse,
         problem.max_score,
         problem.descales,
         order,
         TileCounter(executor, order.work_count(), ctas),
         0,
         Config::Mod::softmax_scale(attn.score_options) * kLog2E},
        Config::kFloat8Probs ? gpu::Start::kEarly : gpu::Start::kInOrder);
  }
};

}  // namespace anymask::sm90
