// The KV-major backward pass over inverted lists (plan/inverted_lists.h). Its consumers are those of
// backward_consumer.cuh: they own 128 keys, and see 64 rows of Q and dO at a time. Here the producers gather those
// rows, with GQA packing:
//
//   warp 3        claims a list, and loads its K and V
//   warps 0, 1    load Q and dO
//   warp 2        loads the rows' statistics, and writes their mask bits and where their dQ goes
//
// Many work tiles have the same keys, so dK and dV are added to sums in memory, as dQ is.
#pragma once

#include "gpu/sm90/gathered_queries.cuh"

namespace anymask::sm90 {

struct GatherByKeysParams {
  gather::BackwardArgs args;
  gather::InvertedLists inverted;
  gather::GradientSums dq_sums;
  const int* any_huge;
  /// As in BackwardParams.
  uint32_t zero = 0;
};

template <class Variant>
struct GatherByKeysConfig : BackwardConfig<Variant> {
  using Dense = BackwardConfig<Variant>;
  using Params = GatherByKeysParams;
  static constexpr bool kGathers = true;

  struct Work {
    gather::InvertedList list;
    int batch, first_head, kv_head;

    ANYMASK_DEVICE bool exists() const { return !list.tokens.empty(); }
  };

  struct alignas(16) Iteration {
    int refs[2], skips, last;
    gather::KeyBits bits[2][kMaskTile];
    HugeRows huge;

    /// A consumer thread's word of a mask tile, whose rows are keys.
    ANYMASK_DEVICE uint32_t visible(int warp) const {
      return tile::transposed_word(ptx::thread_in_warpgroup(), [&](int thread, int byte) {
        const auto* top =
            reinterpret_cast<const uint16_t*>(bits[warp / kWarpgroupWarps] + fragment_row(thread, 0)) + byte;
        return fragment_byte(top[0] | top[8 * sizeof(gather::KeyBits) / 2] << 16, thread);
      });
    }
  };

  struct Shared {
    tile::SharedTile<typename Dense::Element, Dense::kKeys, Dense::kDim> k[Dense::kKeyStages], v[Dense::kValueStages];
    typename Dense::Queries q[Dense::kQueryStages], d_out[Dense::kQueryStages];
    tile::SharedTile<typename Dense::Element, Dense::kKeys, 2 * kMaskTile> exchange;
    typename Dense::Statistics statistics[Dense::kQueryStages];
    Iteration iterations[Dense::kQueryStages];
    /// Rows of the sums of dQ. An iteration's dQ is added during the next, so they outlast its stage.
    int dq_rows[8][kMaskTile];
    static_assert(Dense::kQueryStages + 2 <= 8);
    Work kv_work[Dense::kKeyStages], claimed;
    tile::Pipeline<1> claims;
    tile::Pipeline<Dense::kKeyStages> keys;
    tile::Pipeline<Dense::kValueStages> values;
    tile::Pipeline<Dense::kQueryStages> queries;
    ptx::Mbarrier exchanged;
  };

  ANYMASK_DEVICE static const AttentionParams& attn(const Params& params) { return params.args.call.attn; }
};

template <class Config>
class GatherByKeysProducer {
 public:
  ANYMASK_DEVICE GatherByKeysProducer(const GatherByKeysParams& params, typename Config::Shared& shared)
      : params_(params), args_(params.args), call_(params.args.call), shared_(shared) {}

  ANYMASK_DEVICE void load_keys() {
    for (uint32_t count = 0;; ++count) {
      shared_.claims.acquire(count);
      const Work work = shared_.claimed = claim();  // every lane writes the same
      shared_.claims.publish(count);
      shared_.keys.acquire(count);
      shared_.kv_work[shared_.keys.stage(count)] = work;
      if (!work.exists()) return shared_.keys.publish(count);
      load_owned(shared_.k, shared_.keys, count, args_.kv.k, work);
      shared_.values.acquire(count);
      load_owned(shared_.v, shared_.values, count, args_.kv.v, work);
    }
  }

  template <class Tiles>
  ANYMASK_DEVICE void load_rows(Tiles& tiles, const gpu::AsyncTensor& tensor) {
    for_each_iteration([&](const Work& work, const Row(&rows)[2], bool /*is_last*/) {
      shared_.queries.acquire(count_);
      gather_queries(tiles[shared_.queries.stage(count_)], tensor, {rows[0].of(work), rows[1].of(work)});
    });
  }

  ANYMASK_DEVICE void describe_rows() {
    const bool any_huge = *params_.any_huge != 0;
    for_each_iteration([&](const Work& work, const Row(&rows)[2], bool is_last) {
      Iteration& iteration = shared_.iterations[shared_.queries.stage(count_)];
      shared_.queries.acquire(count_);
      uint32_t found = 0;
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        load_statistics(work, rows[n], 32 * n + ptx::lane(), any_huge);
        found |= write_bits(work, rows[n], 32 * n + ptx::lane());
      }
      found = __reduce_or_sync(ptx::kAllLanes, found);
      const uint32_t half = ptx::lane() % 2;
      iteration.refs[half] = (found & kSomeVisible << half) == 0  ? kEmptyRef
                             : any_huge                           ? kHugeRef
                             : (found & kSomeHidden << half) != 0 ? kPartialRef
                                                                  : kFullRef;
      iteration.skips = ~found / kSomeVisible % 4, iteration.last = is_last;
    });
  }

 private:
  using Work = typename Config::Work;
  using Iteration = typename Config::Iteration;
  /// What some rows have in the first mask tile; and twice these for the second.
  static constexpr uint32_t kSomeVisible = 1, kSomeHidden = 4;

  /// Rows before the end of a list.
  static constexpr int kClaimedEarly = 2 * kMaskTile;

  struct Row {
    bool exists;
    gather::ListingToken token;
    int head;

    ANYMASK_DEVICE GatheredQuery of(const Work& work) const {
      return {work.batch, head, static_cast<int>(token.query), exists};
    }
  };

  ANYMASK_DEVICE Work claim() const {
    const int index = ptx::claim(params_.inverted.next_work), lists = *params_.inverted.count;
    if (index >= int64_t{lists} * call_.head_sets) return {};
    const gather::InvertedList list = params_.inverted.lists[index % lists];
    const gather::Union& first = call_.unions.unions[list.first_union];
    const int head = (first.mask_head * call_.head_sets + index / lists) * call_.heads;
    return {list, first.batch, head, call_.attn.kv_head(head)};
  }

  template <class Tile, int kStages>
  ANYMASK_DEVICE static void load_owned(Tile (&tiles)[kStages], tile::Pipeline<kStages>& stages, uint32_t count,
                                        const gpu::AsyncTensor& tensor, const Work& work) {
#pragma unroll 1
    for (int first = 0; first < Tile::kRows; first += kWarpRows) {
      const int key = work.list.column * kMaskTile + first + ptx::lane();
      tensor.gather<kWarpRows>(tiles[stages.stage(count)], first,
                               work.list.valid.contains(key) ? tensor.at(work.batch, work.kv_head, key) : nullptr);
    }
    stages.full(count).track_cp_async();
    __syncwarp();
    stages.publish(count);
  }

  /// Calls `fill(work, rows, is_last)` with two rows for each lane. It acquires the stage, which is then published.
  template <class Fill>
  ANYMASK_DEVICE void for_each_iteration(Fill fill) {
    for (uint32_t claims = 0;; ++claims) {
      shared_.claims.wait(claims);
      const Work work = shared_.claimed;
      __syncwarp();
      if (!work.exists()) return;
      const int count = work.list.tokens.size() * call_.heads;
      const auto token_of = [&](int row) {
        return ptx::load_if(params_.inverted.tokens + work.list.tokens.begin + row / call_.heads, row < count,
                            gather::ListingToken{});
      };
      gather::ListingToken next[2] = {token_of(ptx::lane()), token_of(32 + ptx::lane())};
#pragma unroll 1
      for (int first = 0; first < count; first += kMaskTile, ++count_) {
        Row rows[2];
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          const int row = first + 32 * n + ptx::lane();
          rows[n] = {row < count, next[n], work.first_head + row % call_.heads};
          next[n] = token_of(row + kMaskTile);
        }
        // The next list is claimed late, which keeps the CTAs in balance.
        if (first == max(count - kClaimedEarly, 0) / kMaskTile * kMaskTile) shared_.claims.release(claims);
        fill(work, rows, first + kMaskTile >= count);
        shared_.queries.full(count_).track_cp_async();
        __syncwarp();
        shared_.queries.publish(count_);
      }
    }
  }

  ANYMASK_DEVICE void load_statistics(const Work& work, const Row& row, int index, bool any_huge) const {
    const uint32_t stage = shared_.queries.stage(count_);
    row.of(work).load_statistics(args_, index, shared_.statistics[stage],
                                 any_huge ? &shared_.iterations[stage].huge : nullptr);
    shared_.dq_rows[count_ % std::size(shared_.dq_rows)][index] =
        row.exists ? params_.dq_sums.row(work.batch, row.head, row.token.query) : gather::kNoKey;
  }

  /// A row that does not exist has zeros for Q and dO, and so adds nothing whatever it sees.
  ANYMASK_DEVICE uint32_t write_bits(const Work& work, const Row& row, int index) const {
    uint32_t found = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool is_listed = (row.token.listed >> half & 1) != 0;
      gather::KeyBits bits = is_listed ? ~gather::KeyBits{0} : 0;
      if (ANYMASK_RARELY(row.token.is_cut)) {
        const gather::Union& own = call_.unions.unions[work.list.first_union];
        bits = own.cut_bits(work.list.column + half, static_cast<int>(row.token.query) - own.tokens.begin, is_listed);
      }
      shared_.iterations[shared_.queries.stage(count_)].bits[half][index] = bits;
      found |= ((bits != 0 ? kSomeVisible : 0) | (~bits != 0 ? kSomeHidden : 0)) << half;
    }
    return row.exists ? found : 0;
  }

  const GatherByKeysParams& params_;
  const gather::BackwardArgs& args_;
  const gather::Params& call_;
  typename Config::Shared& shared_;
  uint32_t count_ = 0;
};

template <class Variant>
struct GatherByKeysKernel {
  using Config = GatherByKeysConfig<Variant>;
  using Params = GatherByKeysParams;
  using Shared = typename Config::Shared;
  static constexpr CtaShape kCta = Config::kCta;
  static constexpr int kQueryWarps = 3;

  struct Outputs : GatheredOutputs {
    const Params& params;
    Shared& shared;

    ANYMASK_DEVICE void put_dq(const auto& dq, uint32_t n, int /*quarter*/, int column) const {
      const int* rows = shared.dq_rows[n % std::size(shared.dq_rows)] + fragment_row(ptx::thread_in_warpgroup(), 0);
      add_by_slabs(params.dq_sums, 0, {rows[0], rows[8]}, column, params.dq_sums.width, dq);
    }

    ANYMASK_DEVICE void put_dk_and_dv(const typename Config::Work& work, bool /*is_whole*/, uint32_t kv_count, int row,
                                      int /*share*/, auto& dk, const auto& dv) const {
      const int top = work.list.column * kMaskTile + row + ptx::lane() / 4, batch = work.batch, kv_head = work.kv_head;
      const auto if_valid = [&](int key) { return work.list.valid.contains(key) ? key : gather::kNoKey; };
      const int keys[2] = {if_valid(top), if_valid(top + 8)};
      __syncwarp();
      shared.keys.release(kv_count);
      add_dk_and_dv(params.args, batch, kv_head, keys, dk, dv);
    }
  };

  static void launch(Executor& executor, const gather::BackwardProblem& problem, const Target& target) {
    launch_ctas<GatherByKeysKernel>(executor, target.sm_count,
                                    {{problem, kMaskTile}, problem.inverted, problem.dq_sums, problem.any_huge});
  }

  ANYMASK_DEVICE static void init(const Params& /*params*/, Shared& shared) {
    shared.claims.init(kQueryWarps);
    shared.keys.init(kCta.consumer_warps());
    shared.values.init(kCta.consumer_warps());
    shared.queries.init(kCta.consumer_warps(), kQueryWarps);
    shared.exchanged.init(kCta.consumer_warps());
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    GatherByKeysProducer<Config> producer(params, shared);
    if (warp == 3) producer.load_keys();
    if (warp == 2) producer.describe_rows();
    if (warp < 2)
      producer.load_rows(warp == 0 ? shared.q : shared.d_out, warp == 0 ? params.args.q : params.args.d_out);
    ptx::cp_async_commit(), ptx::cp_async_wait<0>();
  }

  ANYMASK_DEVICE static void consume(const Params& params, Shared& shared, int warp) {
    BackwardConsumer<Config, Outputs>(params, shared, warp, {{}, params, shared}).run();
  }
};

}  // namespace anymask::sm90
