// The backward pass over a union of lists. It is Q-major: a CTA keeps Q and dO, and dQ in registers, and for each 64
// keys
//
//   S = Q Kᵀ      dP = dO Vᵀ      dQ += dS K      and then, to the keys' sums in memory,      dSᵀ Q and Pᵀ dO
//
// Those atomic adds are the bound, so the terms are first summed over all rows of the Q tile: the warpgroups exchange P
// and dS through shared memory, and each takes half of the columns. It takes them a piece at a time, and adds each
// piece while the tensor cores compute the next. K and V are free by then, so even a single stage is refilled in time.
//
//   tensor cores  | S | dP |          | dQ | piece 0 | piece 1     | piece 2     |
//   threads       |   | P  | dS, to exchange         | add piece 0 | add piece 1 | add piece 2 |
//
// Up to head dim 256 each warpgroup has 64 rows of its own. In MLA, dQ of 64 rows fills both. Each then computes S for
// half of the keys, and keeps half of dQ's columns.
#pragma once

#include "gpu/sm90/gather_source.cuh"

namespace anymask::sm90 {

struct GatherBackwardParams {
  KvMaps maps;
  gather::BackwardArgs args;
  /// Always 0, which the compiler cannot know.
  uint32_t zero = 0;
};

template <class Variant>
struct GatherBackwardConfig {
  using Element = typename Variant::Element;
  static constexpr int kDim = Variant::kShape.dim, kValueDim = Variant::kShape.value_dim,
                       kStages = Variant::kShape.stages;
  static constexpr int kRows = Variant::kShape.q_mask_tiles * kMaskTile;
  static constexpr bool kMla = (Variant::kTraits & kVAliasesK) != 0, kOneSum = (Variant::kTraits & kAddsDvToDk) != 0;

  struct Shared {
    tile::SharedTile<Element, kRows, kDim> q;
    tile::SharedTile<Element, kRows, kValueDim> d_out;
    tile::SharedTile<Element, kRows, kMaskTile> p, ds;
    /// A stage's K, and then its V unless that aliases K.
    tile::SharedTile<Element, kMaskTile, kDim + (kMla ? 0 : kValueDim)> kv[kStages];
    RowBits<kRows> bits[kStages];
    int keys[kStages][kMaskTile];
    tile::Pipeline<1> queries, exchange;
    tile::Pipeline<kStages> kv_tiles;
  };
};

template <class Config>
class GatherBackwardConsumer {
 public:
  ANYMASK_DEVICE GatherBackwardConsumer(const GatherBackwardParams& params, typename Config::Shared& shared, int warp)
      : args_(params.args), zero_(params.zero), shared_(shared), warp_(warp), warpgroup_(warp / kWarpgroupWarps) {}

  ANYMASK_DEVICE void run() {
    uint32_t q_count = 0;
    for_each_work_tile(args_, [&](int index, const gather::WorkTile& begun) {
      const gather::RowValues rows(args_.call, args_.statistics, begun, begun.rows.begin + warp_row());
      const uint32_t end = count_ + begun.iterations();
      first_key_ = args_.sums.row(begun.batch, begun.kv_head, 0);
      tile::clear(dq_), tile::clear(dq_tail_);
      shared_.queries.wait(q_count);
      do iterate(rows);
      while (++count_ != end);
      shared_.queries.release(q_count++);

      const gather::WorkTile work = args_.schedule.at(args_.call, index);  // again, to spare the mainloop its registers
      const int first_row = work.rows.begin + warp_row();
      gather::store_rows<Element>(args_, args_.dq, work, first_row, dq_column(), dq_, {1, 1});
      if constexpr (kHasTail)
        gather::store_rows<Element>(args_, args_.dq, work, first_row, tail_column(kDim), dq_tail_, {1, 1});
    });
  }

 private:
  using Element = typename Config::Element;
  static constexpr bool kMla = Config::kMla;
  static constexpr int kDim = Config::kDim, kValueDim = Config::kValueDim;
  /// The keys whose S a warpgroup computes.
  static constexpr int kKeys = kMla ? kMaskTile / 2 : kMaskTile;

  // The warpgroups divide a tensor's columns by whole slabs, and then halve the last if one is left over.
  static constexpr int kTail = kSlabColumns / 2;
  static constexpr int kKeyPieces = ceil_div(kDim, 2 * kSlabColumns);
  static constexpr int kPieces = kKeyPieces + (Config::kOneSum ? 0 : ceil_div(kValueDim, 2 * kSlabColumns));
  static constexpr bool kHasTail = kMla && kDim % (2 * kSlabColumns) != 0;

  /// Whether there are registers for two pieces. If not, the other warpgroup fills the gaps.
  static constexpr bool kLooksAhead = kDim <= 128;

  template <int kNumber>
  struct Piece {
    static constexpr bool kOfKeys = kNumber < kKeyPieces;
    static constexpr int kWhole = kOfKeys ? kDim : kValueDim, kIndex = kOfKeys ? kNumber : kNumber - kKeyPieces;
    static constexpr int kSlabsEach = kWhole / (2 * kSlabColumns);
    static constexpr bool kIsTail = kIndex == kSlabsEach;
    static constexpr bool kHasDv = !kOfKeys || (Config::kOneSum && !kIsTail);
    static constexpr int kGemms = kOfKeys + kHasDv;
    using Terms = tile::Accumulator<kIsTail ? kTail : kSlabColumns>;
  };

  ANYMASK_DEVICE void iterate(const gather::RowValues& rows) {
    const auto& kv = operands().kv[shared_.kv_tiles.stage(count_)];
    const int first_row = kMla ? 0 : warpgroup_ * kMaskTile, first_key = kMla ? warpgroup_ * kKeys : 0;
    tile::Accumulator<kKeys> scores, dp;
    shared_.kv_tiles.wait(count_);
    const auto issue = [&]<int kDepth>(tile::Accumulator<kKeys>& product, const auto& of_rows, int column,
                                       int kv_column) {
      tile::issue_gemm<kDepth>(product, tile::k_major(of_rows, first_row, column),
                               tile::k_major(kv, first_key, kv_column + column), kMla);
    };
    if constexpr (kMla) {
      tile::clear(scores), tile::clear(dp);
// Unrolled, the descriptors would not fit the uniform registers.
#pragma unroll 1
      for (int column = 0; column < kValueDim; column += 2 * kSlabColumns) {
        issue.template operator()<2 * kSlabColumns>(scores, operands().q, column, 0);
        issue.template operator()<2 * kSlabColumns>(dp, operands().d_out, column, 0);
      }
      if constexpr (kHasTail) issue.template operator()<kSlabColumns>(scores, operands().q, kValueDim, 0);
    } else {
      issue.template operator()<kDim>(scores, operands().q, 0, 0);
      issue.template operator()<kValueDim>(dp, operands().d_out, 0, kDim);
    }
    const uint32_t visible = shared_.bits[shared_.kv_tiles.stage(count_)].word(warp_row()) >> first_key / 2;
    const int* keys =
        shared_.keys[shared_.kv_tiles.stage(count_)] + warp_ % kWarpgroupWarps * kWarpRows + ptx::lane() / 4;
    keys_[0] = keys[0], keys_[1] = keys[8];

    const float scale = args_.call.attn.score_options.scale;
    tile::Packed<kKeys> p, ds;
    ptx::wgmma_wait<kMla ? 0 : 1>(scores);
    rows.recompute_p(scores, visible | ~low_bits(kKeys / 2), scale);
#pragma unroll
    for (int n = 0; n < kKeys / 2; n += 2) p[n / 2] = ptx::pack<Element>(scores[n], scores[n + 1]);
    shared_.exchange.acquire(count_);
    tile::write_rows<kKeys>(shared_.p, warp_row(), first_key, p);
    ptx::wgmma_wait<0>(dp);
    const auto d_product = [&](int n) { return scores[n] * fmaf(dp[n], scale, -scale * rows.delta[half_of(n)]); };
#pragma unroll
    for (int n = 0; n < kKeys / 2; n += 2) ds[n / 2] = ptx::pack<Element>(d_product(n), d_product(n + 1));
    tile::write_rows<kKeys>(shared_.ds, warp_row(), first_key, ds);
    __syncwarp();
    shared_.exchange.publish(count_);

    if constexpr (!kMla) tile::issue_gemm<kMaskTile>(dq_, ds, tile::mn_major(kv), true);
    shared_.exchange.wait(count_), ptx::fence_proxy_async();
    if constexpr (kMla)
      tile::issue_gemm<kMaskTile>(dq_, tile::k_major(operands().ds), tile::mn_major(kv, dq_column()), true);
    if constexpr (kHasTail)
      tile::issue_gemm<kMaskTile>(dq_tail_, tile::k_major(operands().ds), tile::mn_major(kv, tail_column(kDim)), true);
    typename Piece<0>::Terms first;
    issue_piece<0>(first);
    ptx::wgmma_wait<Piece<0>::kGemms>(dq_, dq_tail_);
    shared_.kv_tiles.release(count_);
    add_pieces<0>(first);
  }

  template <int kNumber>
  ANYMASK_DEVICE void issue_piece(typename Piece<kNumber>::Terms& terms) const {
    using Own = Piece<kNumber>;
    if constexpr (Own::kOfKeys)
      tile::issue_gemm<Config::kRows>(terms, tile::mn_major(operands().ds), tile::mn_major(operands().q, column<Own>()),
                                      false);
    if constexpr (Own::kHasDv)
      tile::issue_gemm<Config::kRows>(terms, tile::mn_major(operands().p),
                                      tile::mn_major(operands().d_out, column<Own>()), Own::kOfKeys);
  }

  /// Adds a piece that has been issued, and all those after it.
  template <int kNumber>
  ANYMASK_DEVICE void add_pieces(typename Piece<kNumber>::Terms& terms) {
    using Own = Piece<kNumber>;
    const auto add = [&] {
      const bool exists = 2 * column<Own>() < (Own::kOfKeys ? args_.kv.k : args_.kv.v).row_bytes;
      const int first = (Own::kOfKeys ? 0 : args_.sums.value_column) + column<Own>();
      if (exists) args_.add<gather::GradientSums::Order::kByFours>(first_key_, keys_, first, terms);
      __syncwarp();
    };
    if constexpr (kNumber + 1 == kPieces) {
      ptx::wgmma_wait<0>(terms);
      shared_.exchange.release(count_);
      add();
    } else {
      typename Piece<kNumber + 1>::Terms next;
      if constexpr (kLooksAhead) issue_piece<kNumber + 1>(next);
      ptx::wgmma_wait<kLooksAhead ? Piece<kNumber + 1>::kGemms : 0>(terms);
      add();
      if constexpr (!kLooksAhead) issue_piece<kNumber + 1>(next);
      add_pieces<kNumber + 1>(next);
    }
  }

  template <class Own>
  ANYMASK_DEVICE int column() const {
    return Own::kIsTail ? tail_column(Own::kWhole) : (warpgroup_ * Own::kSlabsEach + Own::kIndex) * kSlabColumns;
  }

  /// Shared memory, at an address that seems to vary. The descriptors of a hundred wgmmas would otherwise be hoisted
  /// out of the mainloop, and spill.
  ANYMASK_DEVICE const typename Config::Shared& operands() const {
    return ptx::at_shared<typename Config::Shared>(ptx::shared_address(&shared_) + (count_ & zero_) * 1024);
  }

  ANYMASK_DEVICE int tail_column(int columns) const { return columns - kSlabColumns + warpgroup_ * kTail; }
  ANYMASK_DEVICE int dq_column() const { return kMla ? warpgroup_ * kValueDim / 2 : 0; }
  ANYMASK_DEVICE int warp_row() const { return (kMla ? warp_ % kWarpgroupWarps : warp_) * kWarpRows; }

  const gather::BackwardArgs& args_;
  const uint32_t& zero_;
  typename Config::Shared& shared_;
  int warp_, warpgroup_;
  uint32_t count_ = 0;
  int64_t first_key_;
  int keys_[2];
  tile::Accumulator<kMla ? kValueDim / 2 : kDim> dq_;
  tile::Accumulator<kHasTail ? kTail : 2> dq_tail_;
};

template <class Variant>
struct GatherBackwardKernel {
  using Config = GatherBackwardConfig<Variant>;
  using Params = GatherBackwardParams;
  using Shared = typename Config::Shared;
  static constexpr CtaShape kCta{.producer_registers = 56};

  static void launch(Executor& executor, const gather::BackwardProblem& problem, const Target& target) {
    const Params params{{problem, kMaskTile}, {problem, Config::kRows}};
    launch_ctas<GatherBackwardKernel>(executor, min(params.args.schedule.count(), target.sm_count), params);
  }

  ANYMASK_DEVICE static void init(const Params& /*params*/, Shared& shared) {
    shared.queries.init(kCta.consumer_warps(), kWarpgroupWarps);
    shared.kv_tiles.init(kCta.consumer_warps(), kWarpgroupWarps);
    shared.exchange.init(kCta.consumer_warps(), kCta.consumer_warps());
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    using Keys = tile::SharedTile<typename Config::Element, kMaskTile, Config::kDim>;
    using Values = tile::SharedTile<typename Config::Element, kMaskTile, Config::kValueDim>;
    const KvMaps& maps = params.maps;
    const gather::BackwardArgs& args = params.args;
    with_steps<Config::kRows, 1>(args.call, [&]<class Cursor> {
      uint32_t count = 0, q_count = 0;
      for_each_work_tile(args, [&](int index, const gather::WorkTile& work) {
        Cursor cursor(args.call, work, warp);
#pragma unroll 1
        for (int n = 0; n < work.iterations(); ++n, ++count) {
          const GatheredSteps<1> step = cursor.next();
          const GatheredSource<Cursor> source(args, work, step.key);
          const uint32_t stage = shared.kv_tiles.stage(count);
          shared.kv_tiles.acquire(count);
          shared.bits[stage].write(step.bits[0]);
          shared.keys[stage][step.key_row(warp)] = step.key;
          auto* keys = reinterpret_cast<Keys*>(&shared.kv[stage]);
          source.load(*keys, args.kv.k, maps.exist, maps.k, warp, shared.kv_tiles.full(count));
          if constexpr (!Config::kMla)
            source.load(*reinterpret_cast<Values*>(keys + 1), args.kv.v, maps.exist, maps.v, warp,
                        shared.kv_tiles.full(count));
          __syncwarp();
          shared.kv_tiles.publish(count);
          if (n > 0) continue;
          const RowSource<Config::kRows> rows(args, work, warp);
          shared.queries.acquire(q_count);
          rows.load(shared.q, args.q, shared.queries.full(q_count));
          rows.load(shared.d_out, args.d_out, shared.queries.full(q_count));
          shared.queries.publish(q_count++);
        }
        prefetch_next_work_tile(args, index, args.q, args.d_out);
      });
    });
  }

  ANYMASK_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    GatherBackwardConsumer<Config>(params, shared, warp).run();
  }
};

}  // namespace anymask::sm90
