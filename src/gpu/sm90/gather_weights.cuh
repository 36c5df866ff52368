// `index_weights`: it recomputes P over a union of lists, and adds it up for each list. The consumer warpgroups have
// the same 64 rows, and alternate at the steps.
#pragma once

#include "gpu/sm90/gather_source.cuh"

namespace anymask::sm90 {

struct GatherWeightsParams {
  KvMaps maps;
  gather::WeightsArgs args;
};

template <class Variant>
struct GatherWeightsKernel {
  using Params = GatherWeightsParams;
  static constexpr CtaShape kCta{.producer_registers = 88};
  static constexpr int kDim = Variant::kShape.dim, kStages = Variant::kShape.stages;
  static_assert(kStages % 2 == 0, "each stage is one warpgroup's");

  struct Shared {
    tile::SharedTile<typename Variant::Element, kMaskTile, kDim> q, k[kStages];
    RowBits<kMaskTile> bits[kStages];
    tile::Pipeline<1> queries;
    tile::Pipeline<kStages> keys;
  };

  static void launch(Executor& executor, const gather::WeightsProblem& problem, const Target& target) {
    const Params params{{gather::Inputs{problem.call, problem.q, problem.k, problem.k}, kMaskTile},
                        gather::WeightsArgs(problem)};
    launch_ctas<GatherWeightsKernel>(executor, min(params.args.schedule.count(), target.sm_count), params);
  }

  ANYMASK_DEVICE static void init(const Params& /*params*/, Shared& shared) {
    shared.queries.init(kCta.consumer_warps(), kWarpgroupWarps);
    shared.keys.init(kWarpgroupWarps, kWarpgroupWarps);
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    const gather::Args& args = params.args;
    uint32_t count = 0, q_count = 0;
    for_each_work_tile(args, [&](int index, const gather::WorkTile& work) {
#pragma unroll 1
      for (int n = 0; n < work.steps.size(); ++n, ++count) {
        const GatheredSource<1> source(args, work, n, warp);
        const gather::KeyBits bits = RowBits<kMaskTile>::find(args.call, work, work.step(n));
        const uint32_t stage = shared.keys.stage(count);
        prefetch_step(args.call, work, work.step(n + 4));
        shared.keys.acquire(count);
        source.load(shared.k[stage], args.kv.k, params.maps.exist, params.maps.k, warp, shared.keys.full(count));
        shared.bits[stage].write(bits);
        __syncwarp();
        shared.keys.publish(count);
        if (n > 0) continue;
        shared.queries.acquire(q_count);
        load_rows(shared.q, args, args.q, work, warp, shared.queries.full(q_count));
        shared.queries.publish(q_count++);
        prefetch_next_work_tile(args, index, args.q);
      }
    });
    ptx::cp_async_commit(), ptx::cp_async_wait<0>();
  }

  ANYMASK_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    const gather::WeightsArgs& args = params.args;
    const int warp_row = warp % kWarpgroupWarps * kWarpRows, warpgroup = warp / kWarpgroupWarps;
    uint32_t count = 0, q_count = 0;
    for_each_work_tile(args, [&](int /*index*/, const gather::WorkTile& work) {
      const int steps = work.steps.size();
      if (steps == 0) return;
      const gather::RowValues rows(args.call, args.statistics, work, work.rows.begin + warp_row);
      const gather::ListAdder adder(args, work, work.rows.begin + warp_row);
      shared.queries.wait(q_count);
      for (int n = (count ^ warpgroup) % 2; n < steps; n += 2) {
        const uint32_t stage = shared.keys.stage(count + n);
        tile::Accumulator<kMaskTile> scores;
        shared.keys.wait(count + n), ptx::fence_proxy_async();
        tile::issue_gemm<kDim>(scores, tile::k_major(shared.q), tile::k_major(shared.k[stage]), false);
        const uint32_t visible = shared.bits[stage].word(warp_row);
        ptx::wgmma_wait<0>(scores);
        shared.keys.release(count + n);
        if (n + 2 >= steps) shared.queries.release(q_count);
        const float scale = args.call.attn.score_options.scale;
#pragma unroll
        for (int at = 0; at < 32; ++at)
          scores[at] = (visible >> at & 1) != 0 ? rows.p(__fmul_rn(scores[at], scale), at) : 0;
        adder.add(work.step(n), scores);
      }
      if (steps == 1 && (count ^ warpgroup) % 2 == 1) shared.queries.release(q_count);
      count += steps, ++q_count;
    });
  }
};

}  // namespace anymask::sm90
