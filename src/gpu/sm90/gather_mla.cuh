// The forward pass over a union of lists, for wide heads. In MLA, V is K's first 512 columns. As in decode.cuh, 64 rows
// of O fill both consumer warpgroups, and the first hands P to the second. It does so late, which gives the tensor
// cores work during its next softmax:
//
//   warpgroup 0   | O += P V of n - 1, left half | S = Q Kᵀ of n | softmax of n                  |
//   warpgroup 1                                                  | O += P V of n - 1, right half |
//
// Q and two stages of K take 72 KB apiece, so the right half of a stage is refilled in just half an iteration. To make
// the most of that, each of its two quarters has a pipeline of its own, and the QK GEMM takes them last.
//
// Where V is a tensor of its own, it takes the second stage. L2 is then the bound, so P is handed over at once.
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
  /// K's columns past V's, which carry the rotary embedding.
  static constexpr int kRotary = kDim - 2 * kHalf, kQuarter = kHalf / 2;
  using Out = tile::Accumulator<kHalf>;
  static constexpr bool kOwnValues = (Variant::kTraits & kVAliasesK) == 0;

  /// An iteration's counts in the pipelines.
  ANYMASK_DEVICE static uint32_t of_keys(uint32_t count) { return kOwnValues ? 2 * count : count; }
  ANYMASK_DEVICE static uint32_t of_values(uint32_t count) { return of_keys(count) + kOwnValues; }

  struct Shared {
    tile::SharedTile<Element, kMaskTile, kDim> q;
    tile::SharedTile<Element, kMaskTile, kHalf> left[kStages];
    tile::SharedTile<Element, kMaskTile, kQuarter> right[kStages][2];
    /// These and the bits come with the left half.
    tile::SharedTile<Element, kMaskTile, kSlabColumns> rotary[kStages];
    RowBits<kMaskTile> bits[kStages];
    Handover<> handovers[kWarpgroupWarps];
    WorkQueue queue;
    tile::Pipeline<1> queries;
    tile::Pipeline<kStages> lefts, rights[2];
  };

  static void launch(Executor& executor, const gather::ForwardProblem& problem, const Target& target) {
    const Params params(problem, kMaskTile);
    launch_ctas<GatherMlaKernel>(executor, min(params.schedule.count(), target.sm_count), params);
  }

  ANYMASK_DEVICE static void init(const Params& /*params*/, Shared& shared) {
    shared.queue.init(kWarpgroupWarps + kCta.consumer_warps());
    shared.queries.init(kWarpgroupWarps, kWarpgroupWarps);
    for (auto* keys : {&shared.lefts, shared.rights, shared.rights + 1}) keys->init(kWarpgroupWarps, kWarpgroupWarps);
    for (Handover<>& handover : shared.handovers) handover.init();
  }

  ANYMASK_DEVICE static void produce(const Params& args, Shared& shared, int warp) {
    with_steps<kMaskTile, 1>(args.call, [&]<class Cursor> {
      uint32_t count = 0, q_count = 0;
      WorkTiles tiles(args, shared.queue);
      tiles.for_each([&](int /*index*/, const gather::WorkTile& work) {
        Cursor cursor(args.call, work, warp);
#pragma unroll 1
        for (int n = 0; n < work.iterations(); ++n, ++count) {
          const GatheredSteps<1> step = cursor.next();
          const GatheredSource<Cursor> source(args, work, step.key);
          const auto load = [&](const gpu::AsyncTensor& tensor, uint32_t own) {
            const uint32_t stage = shared.lefts.stage(own);
            shared.lefts.acquire(own);
            source.load(shared.left[stage], tensor, warp, shared.lefts.full(own));
            if constexpr (kRotary > 0)
              source.template load<2 * kHalf>(shared.rotary[stage], tensor, warp, shared.lefts.full(own));
            shared.bits[stage].template write<Cursor>(step.bits[0]);
            __syncwarp();
            shared.lefts.publish(own);
            const auto load_quarter = [&]<int kNumber> {
              tile::Pipeline<kStages>& stages = shared.rights[kNumber];
              stages.acquire(own);
              source.template load<kHalf + kNumber * kQuarter>(shared.right[stage][kNumber], tensor, warp,
                                                               stages.full(own));
              stages.publish(own);
            };
            load_quarter.template operator()<0>(), load_quarter.template operator()<1>();
          };
          load(args.kv.k, of_keys(count));
          if (ANYMASK_RARELY(n == 0)) load_queries(&shared.q, shared.queries, q_count++, args, work, warp);
          if constexpr (kOwnValues) load(args.kv.v, of_values(count));
          if (is_near_end(n, work.iterations())) prefetch_work_tile(args, tiles.next(), args.q);
        }
      });
    });
  }

  ANYMASK_DEVICE static void consume(const Params& args, Shared& shared, int warp) {
    warp < kWarpgroupWarps ? consume_as<true>(args, shared, warp)
                           : consume_as<false>(args, shared, warp - kWarpgroupWarps);
  }

 private:
  template <bool kLeads>
  ANYMASK_DEVICE static void consume_as(const Params& args, Shared& shared, int warp) {
    const int warp_row = warp * kWarpRows;
    Handover<>& handover = shared.handovers[warp];
    uint32_t count = 0, q_count = 0;
    Out out;
    float normaliser[2];
    int ended = -1;
    // Work tiles are looked up again, to spare the mainloop its registers.
    const auto epilogue = [&] {
      if (ended >= 0) {
        const gather::WorkTile work = args.schedule.at(args.call, ended);
        args.store<Element>(work, work.rows.begin + warp_row, kLeads ? 0 : kHalf, out, normaliser);
      }
      tile::clear(out);
    };
    WorkTiles<false>(args, shared.queue).for_each([&](int index, const gather::WorkTile& begun) {
      const uint32_t end = count + begun.iterations();
      if constexpr (kLeads) {
        Lead lead{args, shared, warp_row, handover, q_count};
        shared.queries.wait(q_count);
        lead.iterate(count, count + 1 == end, out, epilogue);
        while (++count != end) lead.iterate(count, count + 1 == end, out, nullptr);
        if constexpr (!kOwnValues) lead.give(count - 1);
        lead.issue_pv_gemm(count - 1, out);
        const gather::WorkTile work = args.schedule.at(args.call, index);
        args.finish_rows(normaliser, lead.softmax, args.call.attn.score_options.scale, work,
                         work.rows.begin + warp_row);
        handover.give(count + q_count++, normaliser, nullptr);
        ptx::wgmma_wait<0>(out);
        shared.lefts.release(of_values(count - 1));
      } else {
        epilogue();
        do follow(shared, handover, count, q_count, out);
        while (++count != end);
        handover.take(count + q_count++, normaliser, nullptr);
      }
      ended = index;
    });
    epilogue();
  }

  /// A warp of the first warpgroup, within one work tile.
  struct Lead {
    const Params& args;
    Shared& shared;
    int warp_row;
    Handover<>& handover;
    uint32_t q_count;
    tile::Softmax<Element, 12> softmax = ptx::opaque_zero();
    tile::Packed<kMaskTile> p;
    float rescale[2];

    ANYMASK_DEVICE void give(uint32_t count) const { handover.give(count + q_count, rescale, p); }

    ANYMASK_DEVICE void issue_pv_gemm(uint32_t count, Out& out) const {
      if constexpr (kOwnValues) shared.lefts.wait(of_values(count));
      tile::issue_gemm<kMaskTile>(out, p, tile::mn_major(shared.left[shared.lefts.stage(of_values(count))]), true);
    }

    /// A work tile's first iteration has no PV GEMM, and runs the last one's `epilogue` beside its QK GEMM instead.
    template <class Epilogue>
    ANYMASK_DEVICE void iterate(uint32_t count, bool is_last, Out& out, Epilogue epilogue) {
      constexpr bool kIsFirst = !std::is_null_pointer_v<Epilogue>;
      const uint32_t keys_count = of_keys(count), stage = shared.lefts.stage(keys_count);
      tile::Accumulator<kMaskTile> scores;
      const auto issue_qk_gemm = [&]<int kDepth>(int column, const auto& keys, int key_column = 0) {
        tile::issue_gemm<kDepth>(scores, tile::k_major(shared.q, 0, column), tile::k_major(keys, 0, key_column),
                                 column > 0);
      };

      if constexpr (!kIsFirst) issue_pv_gemm(count - 1, out);
      if constexpr (!kIsFirst && kOwnValues) ptx::wgmma_wait<0>(out), shared.lefts.release(of_values(count - 1));
      shared.lefts.wait(keys_count);
      issue_qk_gemm.template operator()<kQuarter>(0, shared.left[stage]);
      const uint32_t visible = shared.bits[stage].word(warp_row);
      if constexpr (!kIsFirst && !kOwnValues) ptx::wgmma_wait<1>(out), shared.lefts.release(count - 1);
      issue_qk_gemm.template operator()<kQuarter>(kQuarter, shared.left[stage], kQuarter);
      if constexpr (kRotary > 0) issue_qk_gemm.template operator()<kRotary>(2 * kHalf, shared.rotary[stage]);
      const bool is_partial = __any_sync(ptx::kAllLanes, visible != kAllVisible);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        shared.rights[n].wait(keys_count);
        issue_qk_gemm.template operator()<kQuarter>(kHalf + n * kQuarter, shared.right[stage][n]);
      }
      if constexpr (kIsFirst) {
        epilogue();
      } else if constexpr (!kOwnValues) {
        give(count - 1);
      }
      ptx::wgmma_wait<0>(scores);
      if constexpr (kOwnValues)
        shared.lefts.release(keys_count), shared.rights[0].release(keys_count), shared.rights[1].release(keys_count);
      if (is_last) shared.queries.release(q_count);
      if (ANYMASK_RARELY(is_partial)) tile::apply_mask<32>(scores, visible, -kInfinity);
      rescale[0] = rescale[1] = 1;
      const float scale_log2 = args.call.attn.score_options.scale * kLog2E;
      if (ANYMASK_RARELY((softmax.template step<0, 32>(scores, true, visible, p, rescale, scale_log2, nullptr))))
        tile::scale_rows(out, rescale);
      if constexpr (kOwnValues) give(count);
    }
  };

  /// The lead has waited for K by the time that it hands P over.
  ANYMASK_DEVICE static void follow(Shared& shared, Handover<>& handover, uint32_t count, uint32_t q_count, Out& out) {
    float rescale[2];
    tile::Packed<kMaskTile> p;
    auto& quarters = reinterpret_cast<tile::Accumulator<kQuarter>(&)[2]>(out);
    handover.take(count + q_count, rescale, p);
    if (ANYMASK_RARELY(__any_sync(ptx::kAllLanes, rescale[0] != 1 || rescale[1] != 1))) tile::scale_rows(out, rescale);
    const uint32_t own = of_values(count);
    const auto& values = shared.right[shared.lefts.stage(own)];
    if constexpr (kOwnValues) shared.rights[0].wait(own), shared.rights[1].wait(own);
    tile::issue_gemm<kMaskTile>(quarters[0], p, tile::mn_major(values[0]), true);
    tile::issue_gemm<kMaskTile>(quarters[1], p, tile::mn_major(values[1]), true);
    ptx::wgmma_wait<1>(quarters[0]), shared.rights[0].release(own);
    ptx::wgmma_wait<0>(quarters[1]), shared.rights[1].release(own);
  }
};

}  // namespace anymask::sm90
