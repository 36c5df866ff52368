// The forward pass over a union of lists, for MLA: V is K's first 512 columns. As in decode.cuh, 64 rows of O fill both
// consumer warpgroups, and the first hands P to the second:
//
//   warpgroup 0   | S = Q Kᵀ | softmax | O += P V, left half  | S = Q Kᵀ | ...
//   warpgroup 1                          | O += P V, right half |
//
// Q and two stages of K take 72 KB apiece, so a stage is refilled while just one iteration runs. To lengthen that time,
// each half of K has a pipeline of its own: the left is free sooner, and the right is needed later.
#pragma once

#include "gpu/sm90/gather_source.cuh"
#include "gpu/sm90/handover.cuh"
#include "gpu/tile/softmax.cuh"

namespace anymask::sm90 {

template <class Variant>
struct GatherMlaKernel {
  using Element = typename Variant::Element;
  using Params = gather::ForwardArgs;
  static constexpr CtaShape kCta{.producer_registers = 56};
  static constexpr int kDim = Variant::kShape.dim, kHalf = Variant::kShape.value_dim / 2,
                       kStages = Variant::kShape.stages;
  using Out = tile::Accumulator<kHalf>;

  struct Shared {
    tile::SharedTile<Element, kMaskTile, kDim> q;
    tile::SharedTile<Element, kMaskTile, kHalf> left[kStages];
    tile::SharedTile<Element, kMaskTile, kDim - kHalf> right[kStages];
    Handover handovers[kWarpgroupWarps];
    /// They come with the left half.
    RowBits<kMaskTile> bits[kStages];
    tile::Pipeline<1> queries;
    tile::Pipeline<kStages> lefts, rights;
  };

  static void launch(Executor& executor, const gather::ForwardProblem& problem, const Target& target) {
    const Params params(problem, kMaskTile);
    launch_ctas<GatherMlaKernel>(executor, min(params.schedule.count(), target.sm_count), params);
  }

  ANYMASK_DEVICE static void init(const Params& /*params*/, Shared& shared) {
    shared.queries.init(kWarpgroupWarps, kWarpgroupWarps);
    shared.lefts.init(kWarpgroupWarps, kWarpgroupWarps), shared.rights.init(kWarpgroupWarps, kWarpgroupWarps);
    for (Handover& handover : shared.handovers) handover.init();
  }

  ANYMASK_DEVICE static void produce(const Params& args, Shared& shared, int warp) {
    with_steps<kMaskTile, 1>(args.call, [&]<class Cursor> {
      uint32_t count = 0, q_count = 0;
      for_each_work_tile(args, [&](int index, const gather::WorkTile& work) {
        Cursor cursor(args.call, work, warp);
#pragma unroll 1
        for (int n = 0; n < work.iterations(); ++n, ++count) {
          const GatheredSteps<1> step = cursor.next();
          const GatheredSource<Cursor> source(args, work, step.key);
          const uint32_t stage = shared.lefts.stage(count);
          shared.lefts.acquire(count);
          source.load(shared.left[stage], args.kv.k, warp, shared.lefts.full(count));
          shared.bits[stage].write(step.bits[0]);
          __syncwarp();
          shared.lefts.publish(count);
          shared.rights.acquire(count);
          source.template load<kHalf>(shared.right[stage], args.kv.k, warp, shared.rights.full(count));
          shared.rights.publish(count);
          if (ANYMASK_RARELY(n == 0)) load_queries(&shared.q, shared.queries, q_count++, args, work, warp);
          if (ANYMASK_RARELY(n == max(work.iterations() - kPrefetchedEarly, 0)))
            prefetch_next_work_tile(args, index, args.q);
        }
      });
    });
  }

  ANYMASK_DEVICE static void consume(const Params& args, Shared& shared, int warp) {
    warp < kWarpgroupWarps ? consume_as<true>(args, shared, warp)
                           : consume_as<false>(args, shared, warp - kWarpgroupWarps);
  }

 private:
  /// Iterations before the end of a work tile at which the next one's Q starts for L2.
  static constexpr int kPrefetchedEarly = 4;

  template <bool kLeads>
  ANYMASK_DEVICE static void consume_as(const Params& args, Shared& shared, int warp) {
    const int warp_row = warp * kWarpRows;
    Handover& handover = shared.handovers[warp];
    uint32_t count = 0, q_count = 0;
    for_each_work_tile(args, [&](int index, const gather::WorkTile& begun) {
      const uint32_t end = count + begun.iterations();
      Out out = {};
      tile::Softmax<Element, 12> softmax(ptx::opaque_zero());
      if constexpr (kLeads) {
        tile::Packed<kMaskTile> p;
        shared.queries.wait(q_count);
        lead<true>(args, shared, warp_row, handover, count, q_count, count + 1 == end, softmax, p, out);
        while (++count != end)
          lead<false>(args, shared, warp_row, handover, count, q_count, count + 1 == end, softmax, p, out);
        tile::issue_gemm<kMaskTile>(out, p, tile::mn_major(shared.left[shared.lefts.stage(count - 1)]), true);
        ptx::wgmma_wait<0>(out);
        shared.lefts.release(count - 1);
      } else {
        do follow(shared, handover, count, q_count, out);
        while (++count != end);
      }

      const gather::WorkTile work = args.schedule.at(args.call, index);  // again, to spare the mainloop its registers
      float factor[2];
      if constexpr (kLeads)
        args.finish_rows(factor, softmax, args.call.attn.score_options.scale, work, work.rows.begin + warp_row);
      kLeads ? handover.give(count + q_count++, factor, nullptr) : handover.take(count + q_count++, factor, nullptr);
      args.store<Element>(work, work.rows.begin + warp_row, kLeads ? 0 : kHalf, out, factor);
    });
  }

  /// It issues the PV GEMM of the iteration before, and its own QK GEMM right behind that.
  template <bool kIsFirst, class Softmax>
  ANYMASK_DEVICE static void lead(const Params& args, Shared& shared, int warp_row, Handover& handover, uint32_t count,
                                  uint32_t q_count, bool is_last, Softmax& softmax, tile::Packed<kMaskTile>& p,
                                  Out& out) {
    const uint32_t stage = shared.lefts.stage(count);
    tile::Accumulator<kMaskTile> scores;
    if constexpr (!kIsFirst)
      tile::issue_gemm<kMaskTile>(out, p, tile::mn_major(shared.left[shared.lefts.stage(count - 1)]), true);
    shared.lefts.wait(count);
    tile::issue_gemm<kSlabColumns>(scores, tile::k_major(shared.q), tile::k_major(shared.left[stage]), false);
    if constexpr (!kIsFirst) ptx::wgmma_wait<1>(out), shared.lefts.release(count - 1);
    tile::issue_gemm<kHalf - kSlabColumns>(scores, tile::k_major(shared.q, 0, kSlabColumns),
                                           tile::k_major(shared.left[stage], 0, kSlabColumns), true);
    shared.rights.wait(count);
    tile::issue_gemm<kDim - kHalf>(scores, tile::k_major(shared.q, 0, kHalf), tile::k_major(shared.right[stage]), true);
    const uint32_t visible = shared.bits[stage].word(warp_row);
    const bool is_partial = __any_sync(ptx::kAllLanes, visible != kAllVisible);
    ptx::wgmma_wait<0>(scores);
    if (is_last) shared.queries.release(q_count);
    if (is_partial) tile::apply_mask<32>(scores, visible, -kInfinity);

    float factor[2] = {1, 1};
    const bool needs_rescale = softmax.template step<0, 32>(scores, true, visible, p, factor,
                                                            args.call.attn.score_options.scale * kLog2E, nullptr);
    handover.give(count + q_count, factor, p);
    if (ANYMASK_RARELY(needs_rescale)) tile::scale_rows(out, factor);
  }

  ANYMASK_DEVICE static void follow(Shared& shared, Handover& handover, uint32_t count, uint32_t q_count, Out& out) {
    float factor[2];
    tile::Packed<kMaskTile> p;
    shared.rights.wait(count);
    handover.take(count + q_count, factor, p);
    if (ANYMASK_RARELY(__any_sync(ptx::kAllLanes, factor[0] != 1 || factor[1] != 1))) tile::scale_rows(out, factor);
    tile::issue_gemm<kMaskTile>(out, p, tile::mn_major(shared.right[shared.rights.stage(count)]), true);
    ptx::wgmma_wait<0>(out);
    shared.rights.release(count);
  }
};

}  // namespace anymask::sm90
