// The plain forward kernel (slabs.cuh).
#pragma once

#include "gpu/generic/slabs.cuh"
#include "gpu/tile/long_sum.cuh"
#include "gpu/tile/softmax.cuh"

namespace anymask::generic {

struct ForwardParams {
  gather::ForwardArgs args;
  Streaming streaming;
  int shares;
};

template <class Variant>
struct ForwardKernel {
  using Element = typename Variant::Element;
  using Params = ForwardParams;
  using Math = MathOf<Variant>;
  using Shared = SharedSlabs<Math, 1>;
  /// A CTA's slabs of O.
  static constexpr int kThreads = generic::kThreads,
                       kSlabs = Variant::kShape.instruction == Instruction::kMmaSync ? 4 : 2;

  static void launch(Executor& executor, const gather::ForwardProblem& problem, const Target& target) {
    const Streaming streaming(problem, Shared::stages_for(target));
    const Params params{{problem, kMaskTile}, streaming, ceil_div(streaming.value_slabs, kSlabs)};
    launch_ctas<ForwardKernel>(executor, int64_t{params.args.schedule.count()} * params.shares, params);
  }

  ANYMASK_DEVICE void run() {
    const gather::ForwardArgs& args = params.args;
    const gather::WorkTile work = args.schedule.at(args.call, blockIdx.x / params.shares);
    if (work.rows.empty()) return;
    const int first_row = work.rows.begin + warp_row(), key_slabs = params.streaming.key_slabs;
    const Range own = share_of(params.streaming.value_slabs, blockIdx.x % params.shares, kSlabs);
    SlabStream<Math> stream(args, params.streaming, work, {key_slabs, 0, {}, own}, shared.stages());
    auto& weights = shared.slabs[0];

    tile::Softmax<Element> softmax;
    Sums out[kSlabs] = {};
    auto& all_out = reinterpret_cast<tile::Accumulator<kSlabs * kMaskTile>&>(out);
    using LongSum = tile::LongSum<Element, kSlabs * kMaskTile / 2>;
    typename LongSum::Totals totals;
    LongSum long_sum(totals);
    for (int iteration = 0; iteration < work.iterations(); ++iteration) {
      Sums scores, unused;
      const GatheredScores<Variant> pairs{args, work, work.step(iteration), first_row, scores, unused};
      stream.multiply(scores, key_slabs);
      pairs.modify_and_mask();
      uint32_t p[8 * sizeof(Element)];
      float rescale[2] = {1, 1};
      if (softmax.step(scores, p, rescale, 1)) tile::scale_rows(all_out, rescale), long_sum.scale_rows(rescale);
      if (args.call.attn.dropout) drop(p, pairs.kept());
      write_pairs(weights, p);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (slab < own.size()) Math::template multiply<false, true>(out[slab], weights, stream.next().keys);
      }
      long_sum.count(all_out);
    }
    long_sum.finish(all_out);

    float factor[2];
    args.finish_rows(factor, softmax, 1, work, first_row, own.begin == 0);
    args.store<Element>(work, first_row, own.begin * kMaskTile, all_out, factor);
  }

  ANYMASK_DEVICE static void drop(uint32_t* p, uint32_t kept) {
    sizeof(Element) == 2 ? tile::apply_mask(p, kept) : tile::apply_mask<32>(reinterpret_cast<float*>(p), kept, 0);
  }

  const Params& params;
  Shared& shared;
};

}  // namespace anymask::generic
