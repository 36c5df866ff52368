// The plain backward kernel (slabs.cuh). dQ stays in registers. dS and then P go through shared memory, to be
// read transposed, and each warp then adds the terms of dK and dV of 16 keys to their sums.
#pragma once

#include "gpu/generic/slabs.cuh"
#include "gpu/tile/long_sum.cuh"

namespace anymask::generic {

struct BackwardParams {
  gather::BackwardArgs args;
  Streaming streaming;
  int shares;
};

template <class Variant>
struct BackwardKernel {
  using Element = typename Variant::Element;
  using Params = BackwardParams;
  using Math = MathOf<Variant>;
  using Slab = typename Math::Slab;
  using Shared = SharedSlabs<Math, 1>;
  /// A CTA's slabs of each gradient.
  static constexpr int kThreads = generic::kThreads,
                       kSlabs = Variant::kShape.instruction == Instruction::kMmaSync ? 3 : 2;

  static void launch(Executor& executor, const gather::BackwardProblem& problem, const Target& target) {
    const Streaming streaming(problem, Shared::stages_for(target));
    const Params params{
        {problem, kMaskTile}, streaming, ceil_div(max(streaming.key_slabs, streaming.value_slabs), kSlabs)};
    launch_ctas<BackwardKernel>(executor, int64_t{params.args.schedule.count()} * params.shares, params);
  }

  ANYMASK_DEVICE void run() {
    const gather::BackwardArgs& args = params.args;
    const gather::WorkTile work = args.schedule.at(args.call, blockIdx.x / params.shares);
    if (work.rows.empty()) return;
    const int share = blockIdx.x % params.shares, first_row = work.rows.begin + warp_row();
    const int key_slabs = params.streaming.key_slabs, value_slabs = params.streaming.value_slabs;
    const SlabOrder order{key_slabs, value_slabs, share_of(key_slabs, share, kSlabs),
                          share_of(value_slabs, share, kSlabs)};
    SlabStream<Math> stream(args, params.streaming, work, order, shared.stages(), &args.d_out);
    const gather::RowValues rows(args.call, args.statistics, work, first_row);
    Slab& weights = shared.slabs[0];

    Sums dq[kSlabs] = {};
    auto& all_dq = reinterpret_cast<tile::Accumulator<kSlabs * kMaskTile>&>(dq);
    using LongSum = tile::LongSum<Element, kSlabs * kMaskTile / 2>;
    typename LongSum::Totals totals;
    LongSum long_sum(totals);
    for (int iteration = 0; iteration < work.iterations(); ++iteration) {
      const int step = work.step(iteration);
      Sums scores, dp, derivatives;
      const GatheredScores<Variant> pairs{args, work, step, first_row, scores, derivatives};
      const auto key = [&](int n) {
        return args.call.unions.key(work.index, step, warp_row() + fragment_row(ptx::lane(), n));
      };
      const int keys[2] = {key(0), key(2)};
      stream.multiply(scores, key_slabs), stream.multiply(dp, value_slabs);
      compute_p_and_ds(pairs, dp, rows, share == 0);
      uint32_t p[8 * sizeof(Element)], ds[8 * sizeof(Element)];
      tile::round_to<Element, 32>(p, scores), tile::round_to<Element, 32>(ds, dp);
      write_pairs(weights, ds);

#pragma unroll 1
      for (int n = 0; n < order.for_keys.size() + order.for_values.size(); ++n) {
        const int of_values = n - order.for_keys.size();
        if (of_values == 0) __syncthreads(), write_pairs(weights, p);
        const auto& stage = stream.next();
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          if (slab == n && of_values < 0) Math::template multiply<false, true>(dq[slab], weights, stage.keys);
        }
        const int column = of_values < 0 ? (order.for_keys.begin + n) * kMaskTile
                                         : args.sums.value_column + (order.for_values.begin + of_values) * kMaskTile;
        Sums terms = {};
        Math::template multiply<true, true>(terms, weights, stage.rows);
        args.add<gather::GradientSums::Order::kByLanes>(args.sums.row(work.batch, work.kv_head, 0), keys, column,
                                                        terms);
      }
      long_sum.count(all_dq);
    }
    long_sum.finish(all_dq);
    gather::store_rows<Element>(args, args.dq, work, first_row, share * kSlabs * kMaskTile, all_dq, {1, 1});
  }

  /// Turns q·k into P after dropout, and dP into the gradient of q·k.
  ANYMASK_DEVICE void compute_p_and_ds(const GatheredScores<Variant>& pairs, Sums& dp, const gather::RowValues& rows,
                                       bool adds_to_biases) const {
    const AttentionParams& attn = params.args.call.attn;
    const uint32_t kept = pairs.kept();
    pairs.modify_and_mask();
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const float weight = rows.p(pairs.values[n], n), survives = (kept >> n & 1) != 0 ? attn.dropout.gain : 0;
      dp[n] = weight * (dp[n] * survives - rows.delta[half_of(n)]);
      pairs.values[n] = weight * survives;
    }
    if (params.args.d_biases && adds_to_biases) {
      const int top = pairs.first_row + fragment_row(ptx::lane(), 0), end = pairs.work.rows.end;
      const uint32_t exist = top + 8 < end ? kAllVisible : top < end ? kFirstRowBits : 0;
      gpu::add_to_biases(params.args.d_biases, dp, pairs.visible & exist, [&](int n) { return pairs.pair(n); });
    }
#pragma unroll
    for (int n = 0; n < 32; ++n) dp[n] *= pairs.derivatives[n] * attn.score_options.scale;
  }

  const Params& params;
  Shared& shared;
};

}  // namespace anymask::generic
