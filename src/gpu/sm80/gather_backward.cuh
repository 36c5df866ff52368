// The backward pass over a union of lists (gather_slabs.cuh). dQ stays in registers. P and dS go through shared memory,
// to be read transposed, and each warp then adds the terms of dK and dV of 16 keys to their sums.
#pragma once

#include "gpu/sm80/gather_slabs.cuh"

namespace anymask::sm80 {

struct GatherBackwardParams {
  gather::BackwardArgs args;
  Float8Inputs float8;
  int shares;
};

template <class Variant>
struct GatherBackwardKernel {
  using Element = typename Variant::Element;
  using Params = GatherBackwardParams;
  using Stream = SlabStream<Element>;
  using Slab = typename Stream::Slab;
  static constexpr int kThreads = kGatherThreads, kSlabs = 3;

  struct Shared {
    typename Stream::Stages stages;
    Slab p, ds;
  };

  static_assert(sizeof(Shared) <= Variant::kSharedBytes);

  static void launch(Executor& executor, const gather::BackwardProblem& problem, const Target& /*target*/) {
    const Params params{
        {problem, kMaskTile}, Float8Inputs(problem), ceil_div(max(slabs_of(problem.k), slabs_of(problem.v)), kSlabs)};
    require(int64_t{params.args.schedule.count()} * params.shares <= INT32_MAX,
            "the problem has too many tiles for one call");
    gpu::launch<run_cta<GatherBackwardKernel>>(executor, params.args.schedule.count() * params.shares, kThreads,
                                               sizeof(Shared), params);
  }

  ANYMASK_DEVICE void run() {
    const gather::BackwardArgs& args = params.args;
    const gather::WorkTile work = args.schedule.at(args.call, blockIdx.x / params.shares);
    if (work.rows.empty()) return;
    const int share = blockIdx.x % params.shares, warp_row = Stream::warp_row(), first_row = work.rows.begin + warp_row;
    const int key_slabs = slabs_of(args.kv.k), value_slabs = slabs_of(args.kv.v);
    const SlabOrder order{key_slabs, value_slabs, share_of(key_slabs, share, kSlabs),
                          share_of(value_slabs, share, kSlabs)};
    Stream stream(args, params.float8, work, order, shared.stages, &args.d_out);
    const gather::RowValues rows(args.call, args.statistics, work, first_row);

    tile::Accumulator<kMaskTile> dq[kSlabs][1] = {};
    auto& all_dq = reinterpret_cast<tile::Accumulator<kSlabs * kMaskTile>&>(dq);
    using LongSum = tile::LongSum<Element, kSlabs * kMaskTile / 2>;
    typename LongSum::Totals totals;
    LongSum long_sum(totals);
    for (int iteration = 0; iteration < work.iterations(); ++iteration) {
      const int step = work.step(iteration);
      tile::Accumulator<kMaskTile> scores[1], dp[1], derivatives;
      const GatheredScores pairs{args, work, step, first_row, scores[0], derivatives};
      const auto key = [&](int n) {
        return args.call.unions.key(work.index, step, warp_row + fragment_row(ptx::lane(), n));
      };
      const int keys[2] = {key(0), key(2)};
      stream.multiply(scores, key_slabs), stream.multiply(dp, value_slabs);
      tile::Packed<kMaskTile> p, ds[1];
      compute_p_and_ds(p, ds[0], pairs, dp[0], rows, share == 0);
      tile::write_rows<kMaskTile>(shared.p, warp_row, 0, p), tile::write_rows<kMaskTile>(shared.ds, warp_row, 0, ds[0]);

      const auto add_terms = [&](const Slab& weights, const Slab& of_rows, int column) {
        tile::Accumulator<kMaskTile> terms[1] = {};
        tile::warp_gemm<kMaskTile>(terms, tile::operand_a<true>(weights, warp_row), tile::operand_b<true>(of_rows));
        args.add<gather::GradientSums::Order::kByLanes>(args.sums.row(work.batch, work.kv_head, 0), keys, column,
                                                        terms[0]);
      };
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (slab >= order.for_keys.size()) break;
        const auto& stage = stream.next();
        tile::warp_gemm<kMaskTile>(dq[slab], ds, tile::operand_b<true>(stage.keys));
        add_terms(shared.ds, stage.rows, (order.for_keys.begin + slab) * kMaskTile);
      }
      for (int slab = order.for_values.begin; slab < order.for_values.end; ++slab)
        add_terms(shared.p, stream.next().rows, args.sums.value_column + slab * kMaskTile);
      long_sum.count(all_dq);
    }
    long_sum.finish(all_dq);
    gather::store_rows<Element>(args, args.dq, work, first_row, share * kSlabs * kMaskTile, all_dq, {1, 1});
  }

  /// P after dropout, and the gradient of q·k.
  ANYMASK_DEVICE void compute_p_and_ds(tile::Packed<kMaskTile>& p, tile::Packed<kMaskTile>& ds,
                                       const GatheredScores& pairs, tile::Accumulator<kMaskTile>& dp,
                                       const gather::RowValues& rows, bool adds_to_bias) const {
    const AttentionParams& attn = params.args.call.attn;
    const uint32_t kept = pairs.kept();
    pairs.modify_and_mask();
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const float weight = rows.p(pairs.values[n], n), survives = (kept >> n & 1) != 0 ? attn.dropout.gain : 0;
      dp[n] = weight * (dp[n] * survives - rows.delta[half_of(n)]);
      pairs.values[n] = weight * survives;
    }
    if (const View& d_bias = params.args.d_bias; d_bias && adds_to_bias) {
      float d_scores[32];  // a copy, since the loop's index puts it in local memory
#pragma unroll
      for (int n = 0; n < 32; ++n) d_scores[n] = dp[n];
      for (uint32_t left = pairs.visible; left != 0; left &= left - 1) {
        const Pair own = pairs.pair(lowest_bit(left));
        if (pairs.first_row + fragment_row(ptx::lane(), lowest_bit(left)) < pairs.work.rows.end)
          atomicAdd(d_bias.as<float>() + d_bias.offset(own.entry, own.head, own.query, own.key),
                    d_scores[lowest_bit(left)]);
      }
    }
    const auto d_product = [&](int n) { return dp[n] * pairs.derivatives[n] * attn.score_options.scale; };
#pragma unroll
    for (int n = 0; n < 32; n += 2) {
      p[n / 2] = ptx::pack<Element>(pairs.values[n], pairs.values[n + 1]);
      ds[n / 2] = ptx::pack<Element>(d_product(n), d_product(n + 1));
    }
  }

  const Params& params;
  Shared& shared;
};

}  // namespace anymask::sm80
