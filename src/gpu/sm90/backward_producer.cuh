// The backward kernel's tile scheduler and TMA loader, which are one producer warp each.
#pragma once

#include "gpu/sm90/backward_state.cuh"

namespace anymask::sm90 {

/// Claims work tiles of keys, and queues each with an iteration for every 64 queries that see it.
template <class Config>
class BackwardScheduler {
 public:
  ANYMASK_DEVICE BackwardScheduler(const BackwardParams& params, typename Config::Shared& shared)
      : schedule_(params.schedule), attn_(params.attn), shared_(shared) {}

  ANYMASK_DEVICE void run() {
    int count = 0;
    for (int work_index; (work_index = ptx::claim(schedule_.next_work)) < schedule_.work_count; ++count) {
      HeadMask head;
      const gpu::KvWorkTile keys = gpu::KvWorkTile::of(attn_, schedule_, work_index, head);
      if (keys.exists()) schedule(keys, head, work_index);
    }
    shared_.ended.arrive_once();
    queue(BackwardWork{});
    for (int warp = 0; warp < dq_writer_warps(schedule_.deterministic); ++warp)
      queue(BackwardIteration{.dq_tile = BackwardIteration::kEnd, .work_index = count});
  }

 private:
  /// Whether it orders the iterations so that the warpgroups take turns to skip.
  static constexpr bool kAlternates = (Config::kTraits & kFineColumns) != 0;
  using Tiles = TileIterator<Major::kKey, Config::kKvMaskTiles>;

  ANYMASK_DEVICE void schedule(const gpu::KvWorkTile& keys, HeadMask head, int work_index) {
    const planning::ValidRanges valid = attn_.plan.valid_ranges(head.band, keys.batch);
    Tiles tiles(attn_.plan, keys.column);
    // Moves on to the next query head of the GQA group that has any iterations.
    const auto start_heads_from = [&](int first) {
#pragma unroll 1
      for (head.head = first; head.head < keys.heads.end; ++head.head) {
        head.mask_head = attn_.plan.mask_head(keys.batch, head.head, attn_.shape.heads);
        tiles.start(head, keys.rows);
        if (!tiles.done()) return;
      }
    };
    start_heads_from(keys.heads.begin);
    constexpr uint32_t kPart = Config::LongSum::kPart;
    const bool may_be_long = int64_t{keys.heads.size()} * keys.rows.size() > kPart;
    queue(BackwardWork{keys, valid, !tiles.done(), may_be_long, 0});
    for (uint32_t taken = 1; !tiles.done(); ++taken) {
      const auto next = kAlternates ? tiles.next_without(head, taken % 2) : tiles.next(head);
      const int first = next.refs[0], last = next.refs[Config::kKvMaskTiles - 1];
      const int dq_tile = attn_.q_tile_index(head.batch, head.head, next.index);
      const int skips = (first == kEmptyRef ? 1 : 0) | (last == kEmptyRef ? 2 : 0);
      BackwardIteration iteration{{first, last}, dq_tile, 0, next.index, keys.column, work_index, skips, head};
      if (tiles.done()) start_heads_from(head.head + 1);
      iteration.last = tiles.done() || taken % kPart == 0;
      queue(iteration);
      if (iteration.last && ANYMASK_RARELY(last_work().may_be_long)) queue_again(!tiles.done());
    }
  }

  // Every lane writes the same.

  ANYMASK_DEVICE void queue(const BackwardWork& kv) {
    shared_.queued_kv.acquire(kv_count_);
    shared_.kv_queue[shared_.queued_kv.stage(kv_count_)] = kv;
    shared_.queued_kv.publish(kv_count_++);
  }

  ANYMASK_DEVICE const BackwardWork& last_work() const {
    return shared_.kv_queue[shared_.queued_kv.stage(kv_count_ - 1)];
  }

  /// The last work tile's next part.
  ANYMASK_DEVICE void queue_again(bool has_iterations) {
    shared_.queued_kv.acquire(kv_count_);
    BackwardWork& next = shared_.kv_queue[shared_.queued_kv.stage(kv_count_)];
    if (ptx::lane() == 0) next = last_work(), next.has_iterations = has_iterations, ++next.parts_before;
    __syncwarp();
    shared_.queued_kv.publish(kv_count_++);
  }

  ANYMASK_DEVICE void queue(const BackwardIteration& iteration) {
    shared_.queued_iterations.acquire(count_);
    shared_.iteration_queue[shared_.queued_iterations.stage(count_)] = iteration;
    shared_.queued_iterations.publish(count_++);
  }

  const gpu::BackwardSchedule& schedule_;
  const AttentionParams& attn_;
  typename Config::Shared& shared_;
  uint32_t kv_count_ = 0, count_ = 0;
};

template <class Config>
class BackwardLoader {
 public:
  ANYMASK_DEVICE BackwardLoader(const BackwardParams& params, typename Config::Shared& shared)
      : params_(params), attn_(params.attn), shared_(shared), zero_filling_(shared.landed) {}

  ANYMASK_DEVICE void run() {
    for (;; ++kv_count_) {
      shared_.queued_kv.wait(kv_count_);
      const BackwardWork kv = shared_.kv_queue[shared_.queued_kv.stage(kv_count_)];
      shared_.queued_kv.release(kv_count_);
      shared_.keys.acquire(kv_count_);
      shared_.kv_work[shared_.keys.stage(kv_count_)] = kv;  // every lane writes the same
      if (kv.has_iterations) {
        load_work_tile(kv);
        continue;
      }
      shared_.keys.publish(kv_count_);
      if (!kv.exists()) return;
      shared_.values.acquire(kv_count_);
      shared_.values.publish(kv_count_);
    }
  }

 private:
  static constexpr int kStatisticsBytes = sizeof(Config::Shared::statistics[0]),
                       kBiasBytes = decltype(Config::Shared::bias)::kBytes;

  /// V's stage is the last to come free, so the first Q and dO go ahead of it.
  ANYMASK_DEVICE void load_work_tile(const BackwardWork& kv) {
    load_owned(shared_.k, shared_.keys, params_.k, kv);
    for (bool first = true, more = true; more; first = false) {
      more = load_queries(kv.valid.queries);
      if (first) load_owned(shared_.v, shared_.values, params_.v, kv);
    }
  }

  /// Fills a stage of K or of V.
  template <class Tile, int kStages>
  ANYMASK_DEVICE void load_owned(Tile (&tiles)[kStages], tile::Pipeline<kStages>& stages, const TmaTensor& tensor,
                                 const BackwardWork& kv) {
    const int columns[2] = {kv.work.column, kv.work.column + 1};
    const DenseSource<Tile> source(tensor, kv.work.batch, kv.work.kv_head, columns);
    Tile& tile = tiles[stages.stage(kv_count_)];
    stages.acquire(kv_count_);
    zero_filling_.fill(
        stages.full(kv_count_), sizeof(tile), source.has_invalid_rows(kv.valid.keys, attn_.shape.kv_len),
        [&](ptx::Mbarrier& barrier) { source.load(tile, barrier, ptx::Reuse::kNone); },
        [&] { source.zero_fill(tile, kv.valid.keys); });
  }

  /// Returns whether the work tile has another iteration.
  ANYMASK_DEVICE bool load_queries(Range valid) {
    const uint32_t stage = shared_.queries.stage(count_);
    shared_.queued_iterations.wait(count_);
    const BackwardIteration& iteration = shared_.iteration_queue[shared_.queued_iterations.stage(count_)];
    gpu::prefetch_bits<Major::kKey>(attn_.plan, iteration.refs, iteration.head, &iteration.row);
    const int row = iteration.row;
    const DenseSource<typename Config::Queries> q(params_.q, iteration.head.batch, iteration.head.head, &row);
    const DenseSource<typename Config::DOuts> d_out(params_.d_out, iteration.head.batch, iteration.head.head, &row);
    const bool has_invalid_rows = q.has_invalid_rows(valid, attn_.shape.q_len), more = !iteration.last;
    const auto load = [&](ptx::Mbarrier& barrier) {
      q.load(shared_.q[stage], barrier), d_out.load(shared_.d_out[stage], barrier);
      const RowStatistics& rows = params_.statistics[iteration.dq_tile];
      const void* own = Config::kHasAddends ? static_cast<const void*>(rows.addends) : &rows;
      ptx::bulk_load(&shared_.statistics[stage], own, kStatisticsBytes, barrier);
      if constexpr (kBiasBytes > 0) {
        const int columns[2] = {iteration.column, iteration.column + 1};
        params_.bias.load(*shared_.bias[stage], iteration.head, row, columns, barrier);
      }
      shared_.iterations[stage] = iteration;
    };
    const auto zero_fill = [&] { q.zero_fill(shared_.q[stage], valid), d_out.zero_fill(shared_.d_out[stage], valid); };
    shared_.queries.acquire(count_);
    zero_filling_.fill(shared_.queries.full(count_),
                       sizeof(shared_.q[0]) + sizeof(shared_.d_out[0]) + kStatisticsBytes + kBiasBytes,
                       has_invalid_rows, load, zero_fill);
    __syncwarp();
    shared_.queued_iterations.release(count_++);
    return more;
  }

  const BackwardParams& params_;
  const AttentionParams& attn_;
  typename Config::Shared& shared_;
  ZeroFillingLoad zero_filling_;
  uint32_t kv_count_ = 0, count_ = 0;
};

}  // namespace anymask::sm90
