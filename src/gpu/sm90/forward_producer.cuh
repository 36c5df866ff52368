// The producer warps of the forward kernel.
#pragma once

#include "gpu/sm90/forward_state.cuh"

namespace anymask::sm90 {

/// The persistent tile scheduler. It claims Q tiles, and turns the plan into a stream of iteration descriptors.
template <class Config>
class ForwardScheduler {
 public:
  ANYMASK_DEVICE ForwardScheduler(const typename Config::Params& params, typename Config::Shared& shared)
      : params_(params), attn_(params.attn), shared_(shared) {}

  ANYMASK_DEVICE void run() {
    for (uint32_t chunk = ptx::lane(); chunk < std::size(shared_.zeros); chunk += 32) shared_.zeros[chunk] = {};
    ptx::fence_proxy_async();
    HeadMask head{.batch = -1};
    int work_index = blockIdx.x;
    while (work_index < params_.order.work_count()) {
      const planning::WorkTile work = locate(params_.order.at(work_index), head);
      // Claiming early hides the atomic's latency, but behind a long tile it would commit this CTA too soon.
      const bool early = count_ != 0 && work.mask_tiles.size() <= Config::kIterations * Config::kKvMaskTiles;
      if (early) work_index = claim();
      if (!Config::kPaged || work.exists()) schedule(head, work.tile, work.mask_tiles);
      if (!early) work_index = claim();
      work_index = ptx::uniform(work_index);
    }
    params_.counter.close(work_index);
    for (int loader = 0; loader < kValueLoaders; ++loader, ++count_) {
      shared_.iterations.acquire(count_);
      const int flags = ForwardIteration::kFirst | ForwardIteration::kEnd | ends_tile();
      ForwardIteration& last = shared_.iteration(count_);
      last.warpgroups[own_warpgroup()] = ForwardIteration::for_warpgroup<Config>(kFullRef, kEmptyRef, flags);
      // Its scores are ignored, but a score modifier still looks up its tables for them.
      last.head = {}, last.queries = {}, last.columns[0] = last.columns[1] = 0;
      __syncwarp();
      shared_.iterations.publish(count_);
    }
    wait_for_stores();
  }

 private:
  static constexpr int kCtasPerTile = kMaskTilesPerTile / Config::kWarpgroups;
  using Tiles = TileIterator<Major::kQuery, Config::kWarpgroups>;

  /// Even lanes speak for the first consumer warpgroup, and odd ones for the second.
  ANYMASK_DEVICE static int own_warpgroup() { return ptx::lane() % Config::kWarpgroups; }

  /// Also moves `head` on. The result's `tile` is the CTA's first row of mask tiles.
  ANYMASK_DEVICE planning::WorkTile locate(gpu::RasterOrder::Place at, HeadMask& head) {
    planning::WorkTile work;
    if constexpr (Config::kPaged) {
      work = params_.locate(at, head);
      valid_keys_ = attn_.plan.valid_ranges(head.band, head.batch).keys;
    } else {
      if (at.batch != head.batch) {
        head = attn_.head_mask(at.batch, 0);
        valid_keys_ = attn_.plan.valid_ranges(head.band, at.batch).keys;
      }
      head.head = at.head, head.mask_head = attn_.plan.mask_head(at.batch, at.head, attn_.shape.heads);
      work = attn_.plan.longest<Major::kQuery>(head, at.rank / kCtasPerTile);
    }
    work.tile = work.tile * kMaskTilesPerTile + at.rank % kCtasPerTile;
    return work;
  }

  /// Each lane looks up the page of 16 keys. Those outside the valid range are not followed.
  ANYMASK_DEVICE void find_pages(int batch, const int (&columns)[2]) const {
    const int n = ptx::lane() % (Config::kKvTile / kWarpRows);
    const int key = (n < kMaskTile / kWarpRows ? columns[0] : columns[1]) * kMaskTile + n * kWarpRows % kMaskTile;
    const bool wanted = !(valid_keys_ & Range{key, key + params_.box_keys}).empty();
    shared_.slots[shared_.iterations.stage(count_)][n] =
        or_zeros(wanted ? params_.pages.find(batch, key) : decode::Slot{decode::Slot::kNoPage, 0});
  }

  ANYMASK_DEVICE int claim() const {
    shared_.counter_open.wait(0);
    return ptx::lane() == 0 ? params_.counter.claim() : 0;
  }

  /// Tells this iteration which Q tile the one before it belonged to, if there was one, for the epilogue.
  ANYMASK_DEVICE int ends_tile() const {
    if (count_ == 0) return 0;
    shared_.iteration(count_).ended = shared_.iteration(count_ - 1).queries;
    return ForwardIteration::kEndsTile;
  }

  ANYMASK_DEVICE void schedule(const HeadMask& head, int row, Range range) {
    const QTile queries{head.batch, head.head, row, attn_.kv_head(head.head)};
    Tiles tiles(attn_.plan, row);
    tiles.start(head, range);
    const float scale =
        attn_.score_options.scale * (Config::kFloat8 ? params_.descales.of_qk(head.batch, queries.kv_head) : 1);
    // Requests share the rows of q, so TMA cannot store their zeros. An empty Q tile then gets an iteration too.
    if constexpr (!Config::kPaged) {
      if (tiles.done()) write_empty(queries);
    }
    for (uint32_t taken = 0; !tiles.done() || (Config::kPaged && taken == 0); taken += Config::kKvMaskTiles, ++count_) {
      // A mask tile past the end of the keys makes up an odd number. TMA fills it with zeros.
      int columns[2] = {attn_.plan.columns, attn_.plan.columns}, refs[2] = {kEmptyRef, kEmptyRef};
#pragma unroll 1
      for (int half = 0; half < Config::kKvMaskTiles && !tiles.done(); ++half) {
        const auto next = tiles.next(head);
        const int ref = own_warpgroup() == 0 ? next.refs[0] : next.refs[Config::kWarpgroups - 1];
        half == 0 ? (columns[0] = next.index, refs[0] = ref) : (columns[1] = next.index, refs[1] = ref);
      }
      shared_.iterations.acquire(count_);
      int flags =
          (taken == 0 ? ForwardIteration::kFirst | ends_tile() : 0) | (tiles.done() ? ForwardIteration::kLast : 0);
      if (ANYMASK_RARELY(taken >= Config::LongSum::kPart)) {
        const bool ends_part = taken % Config::LongSum::kPart == 0;
        flags |= tiles.done() ? ForwardIteration::kEndsLongSum : ends_part ? ForwardIteration::kEndsPart : 0;
      }
      if (Config::kFloat8 && !is_foldable(scale)) flags |= ForwardIteration::kOddScale;
      ForwardIteration& iteration = shared_.iteration(count_);
      iteration.warpgroups[own_warpgroup()] = ForwardIteration::for_warpgroup<Config>(refs[0], refs[1], flags, scale);
      iteration.columns[0] = columns[0], iteration.columns[1] = columns[1];
      iteration.valid_keys = valid_keys_;
      iteration.head = head;
      iteration.queries = queries;
      if constexpr (Config::kPaged) find_pages(head.batch, columns);
      __syncwarp();
      shared_.iterations.publish(count_);
    }
  }

  /// A Q tile that sees nothing never reaches the consumers.
  ANYMASK_DEVICE void write_empty(const QTile& queries) const {
    const Range rows = tokens_of(queries.row, Config::kWarpgroups) & Range{0, attn_.shape.q_len};
    const View& lse = params_.lse;
    if (ptx::elect_one()) {
#pragma unroll 1
      for (int row = rows.begin; row < rows.end; row += kWarpRows) {
#pragma unroll
        for (int column = 0; column < Config::kValueDim; column += kSlabColumns) {
          params_.out.store(shared_.zeros, queries.batch, queries.head, row, column);
        }
      }
      ptx::bulk_commit();
    }
    if (!lse) return;
#pragma unroll 1
    for (int row = rows.begin + ptx::lane(); row < rows.end; row += 32) {
      lse.as<float>()[lse.offset(queries.batch, queries.head, attn_.plan.permutation.token(row))] =
          attn_.score_options.sink(queries.head);
    }
  }

  const typename Config::Params& params_;
  const AttentionParams& attn_;
  typename Config::Shared& shared_;
  uint32_t count_ = 0;
  Range valid_keys_;
};

/// All CTAs start at once, and memory is then the bound; so the first V waits until the first Q and K are under way.
using FirstLoads = ptx::NamedBarrier<1, 2 * 32>;

/// Of an iteration's K or V.
template <class Config, class Tile>
ANYMASK_DEVICE auto source_of(const typename Config::Params& params, const TmaTensor& tensor,
                              typename Config::Shared& shared, uint32_t n) {
  const ForwardIteration& iteration = shared.iteration(n);
  const QTile& queries = iteration.queries;
  if constexpr (Config::kPaged) {
    return PagedTileSource<Tile>(tensor, queries.kv_head, iteration.columns, shared.slots[shared.iterations.stage(n)],
                                 params.box_keys);
  } else if constexpr (Tile::kSwizzle == ptx::Swizzle::k64) {
    return TransposedSource<Tile>{
        params.transposed_v + gpu::transposed_slab(params.attn, queries.batch, queries.kv_head, 0) * Tile::kSlabBytes,
        iteration.columns};
  } else {
    return DenseSource<Tile>(tensor, queries.batch, queries.kv_head, iteration.columns);
  }
}

template <class Config>
ANYMASK_DEVICE void load_queries(const typename Config::Params& params, typename Config::Shared& shared, QTile queries,
                                 uint32_t n) {
  const int rows[2] = {queries.row, queries.row + 1};
  const gpu::RowsOfQ own = params.rows_of(queries);
  const DenseSource<typename Config::Queries> source(params.q, own.entry, own.head, rows, own.all.begin);
  shared.queries.acquire(n);
  if (!ptx::elect_one()) return;
  source.load(shared.q[shared.queries.stage(n)], shared.queries.full(n), ptx::Reuse::kNone);
  shared.queries.full(n).arrive_expect_tx(sizeof(shared.q[0]));
}

/// K rows outside the valid range may hold NaN, but masking overwrites their scores with -inf.
template <class Config>
ANYMASK_DEVICE void load_queries_and_keys(const typename Config::Params& params, typename Config::Shared& shared) {
  for (uint32_t n = 0, tile = 0;; ++n) {
    shared.iterations.wait(n);
    const ForwardIteration& iteration = shared.iteration(n);
    const int flags = iteration.warpgroups[0].flags;
    const auto source = source_of<Config, typename Config::Keys>(params, params.k, shared, n);
    shared.keys.acquire(n);
    if (flags & ForwardIteration::kEnd) {
      shared.queries.acquire(tile);
      shared.queries.publish(tile);
      shared.keys.publish(n);
      if (n == 0) FirstLoads::arrive();
      return;
    }
    if (ptx::elect_one()) {
      source.load(shared.k[shared.keys.stage(n)], shared.keys.full(n));
      constexpr int kBiasBytes = decltype(shared.bias)::kBytes;
      if constexpr (kBiasBytes > 0)
        params.bias.load(*shared.bias[shared.keys.stage(n)], iteration.head, iteration.queries.row, iteration.columns,
                         shared.keys.full(n));
      shared.keys.full(n).arrive_expect_tx(sizeof(shared.k[0]) + kBiasBytes);
    }
    if (flags & ForwardIteration::kFirst) load_queries<Config>(params, shared, iteration.queries, tile++);
    if (n == 0) FirstLoads::arrive();
    if constexpr (Config::Mod::kKind == ScoreModKind::kKeyBias)
      ptx::prefetch(params.bias.table.of(iteration.head) + iteration.columns[ptx::lane() / 8 % 2] * kMaskTile +
                    ptx::lane() % 8 * 8);
    if (!params.attn.plan.is_planned()) continue;
#pragma unroll
    for (int warpgroup = 0; warpgroup < Config::kWarpgroups; ++warpgroup)
      gpu::prefetch_bits<Major::kQuery>(params.attn.plan, iteration.warpgroups[warpgroup].refs, iteration.head,
                                        iteration.columns);
  }
}

/// V's count n is for iteration n - 1, since that is when its PV GEMM runs. Invalid rows must be zeroed, because 0 *
/// NaN is NaN in that GEMM. Two warps alternate, since one that has rows to zero must wait for them to land.
template <class Config>
ANYMASK_DEVICE void load_values(const typename Config::Params& params, typename Config::Shared& shared, int loader) {
  ZeroFillingLoad zero_filling(shared.values_landed[loader]);
  if (loader == 0) {
    shared.values.publish(0);
    FirstLoads::sync();
  } else {
    if (ptx::elect_one()) params.counter.open();
    shared.counter_open.arrive_once();
  }
  if constexpr (Config::kFloat8Probs) ptx::griddep_wait();  // for the transposed V
  for (uint32_t n = 1 + loader;; n += kValueLoaders) {
    shared.iterations.wait(n - 1);
    const ForwardIteration& iteration = shared.iteration(n - 1);
    const int flags = iteration.warpgroups[0].flags;
    if (flags & ForwardIteration::kEnd) return;
    const auto source = source_of<Config, typename Config::Values>(params, params.v, shared, n - 1);
    const bool has_invalid_rows = source.has_invalid_rows(iteration.valid_keys, params.attn.shape.kv_len);
    auto& values = shared.v[shared.values.stage(n)];
    shared.values.acquire(n);
    zero_filling.fill(
        shared.values.full(n), sizeof(values), has_invalid_rows,
        [&](ptx::Mbarrier& barrier) { source.load(values, barrier); },
        [&] { source.zero_fill(values, iteration.valid_keys); });
    // The consumers have released V's stage n - kKeyStages, so everyone is done with the descriptor before that.
    if (n > Config::kKeyStages) shared.iterations.release(n - Config::kKeyStages - 1);
  }
}

}  // namespace anymask::sm90
