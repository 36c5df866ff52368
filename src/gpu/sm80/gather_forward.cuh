// The forward pass over a union of lists (gather_slabs.cuh).
#pragma once

#include "gpu/sm80/gather_slabs.cuh"
#include "gpu/tile/softmax.cuh"

namespace anymask::sm80 {

struct GatherForwardParams {
  gather::ForwardArgs args;
  Float8Inputs float8;
  int shares;
};

template <class Variant>
struct GatherForwardKernel {
  using Element = typename Variant::Element;
  using Params = GatherForwardParams;
  using Stream = SlabStream<Element>;
  using Shared = typename Stream::Stages;
  static constexpr int kThreads = kGatherThreads, kSlabs = 4;

  static void launch(Executor& executor, const gather::ForwardProblem& problem, const Target& /*target*/) {
    const Params params{{problem, kMaskTile}, Float8Inputs(problem), ceil_div(problem.results.dim, kSlabs * kMaskTile)};
    gpu::launch<run_cta<GatherForwardKernel>>(executor, params.args.schedule.count() * params.shares, kThreads,
                                              sizeof(Shared), params);
  }

  ANYMASK_DEVICE void run() {
    const gather::ForwardArgs& args = params.args;
    const gather::WorkTile work = args.schedule.at(args.call, blockIdx.x / params.shares);
    if (work.rows.empty()) return;
    const int first_row = work.rows.begin + Stream::warp_row(), key_slabs = slabs_of(args.kv.k, params.float8.kv);
    const Range own = share_of(slabs_of(args.kv.v, params.float8.kv), blockIdx.x % params.shares, kSlabs);
    Stream stream(args, params.float8, work, {key_slabs, 0, {}, own}, shared);

    tile::Softmax<Element> softmax;
    tile::Accumulator<kMaskTile> out[kSlabs][1] = {};
    auto& all_out = reinterpret_cast<tile::Accumulator<kSlabs * kMaskTile>&>(out);
    using LongSum = tile::LongSum<Element, kSlabs * kMaskTile / 2>;
    typename LongSum::Totals totals;
    LongSum long_sum(totals);
    for (int iteration = 0; iteration < work.iterations(); ++iteration) {
      tile::Accumulator<kMaskTile> scores[1], unused;
      const GatheredScores pairs{args, work, work.step(iteration), first_row, scores[0], unused};
      stream.multiply(scores, key_slabs);
      pairs.modify_and_mask();
      tile::Packed<kMaskTile> p[1];
      float rescale[2] = {1, 1};
      if (softmax.step(scores[0], p[0], rescale, 1)) tile::scale_rows(all_out, rescale), long_sum.scale_rows(rescale);
      if (args.call.attn.dropout) tile::apply_mask(p[0], pairs.kept());
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (slab < own.size()) tile::warp_gemm<kMaskTile>(out[slab], p, tile::operand_b<true>(stream.next().keys));
      }
      long_sum.count(all_out);
    }
    long_sum.finish(all_out);

    float factor[2];
    args.finish_rows(factor, softmax, 1, work, first_row, own.begin == 0);
    args.store<Element>(work, first_row, own.begin * kMaskTile, all_out, factor);
  }

  const Params& params;
  Shared& shared;
};

}  // namespace anymask::sm80
