// The producer warps of the backward kernel that plan its steps and load them.
#pragma once

#include "gpu/common/tile_iterator.cuh"
#include "gpu/sm90/backward_state.cuh"

namespace anymask::hopper {

/// Claims keys, and queues them and the queries that see them.
template <class Config>
class BackwardScheduler {
 public:
  ANYMASK_DEVICE BackwardScheduler(const BackwardParams& params, typename Config::Shared& shared)
      : work_(params.work), setting_(params.setting), shared_(shared) {}

  ANYMASK_DEVICE void run() {
    int count = 0;
    for (int ticket; (ticket = ptx::claim(work_.next_ticket)) < work_.tickets; ++count) {
      tile::Head head;
      const gpu::KeyWork keys = gpu::KeyWork::of(setting_, work_, ticket, head);
      if (keys.exists()) schedule(keys, head, ticket);
    }
    shared_.ended.arrive_once();
    queue(BackwardItem{});
    for (int warp = 0; warp < delivering_warps(work_.deterministic); ++warp)
      queue(BackwardStep{.cell = BackwardStep::kEnd, .ticket = count});
  }

 private:
  using Walk = tile::Walk<Major::kKey, Config::kKeyCells>;

  ANYMASK_DEVICE void schedule(const gpu::KeyWork& keys, tile::Head head, int ticket) {
    const planning::Extent live = setting_.plan.extent(head.band, keys.batch);
    Walk walk(setting_.plan, keys.column);
    // Moves on to the next head that has any steps.
    const auto start_heads_from = [&](int first) {
#pragma unroll 1
      for (head.head = first; head.head < keys.heads.end; ++head.head) {
        head.plane = setting_.plan.plane(keys.batch, head.head, setting_.shape.heads);
        walk.start(head, keys.rows);
        if (!walk.done()) return;
      }
    };
    start_heads_from(keys.heads.begin);
    queue(BackwardItem{keys, live, !walk.done()});
    while (!walk.done()) {
      const typename Walk::Stop stop = walk.next(head);
      const int first = stop.slots[0], last = stop.slots[Config::kKeyCells - 1];
      const int cell = setting_.unit(head.batch, head.head) * setting_.plan.rows + stop.index;
      const int skips = (first == planning::kEmptySlot ? 1 : 0) | (last == planning::kEmptySlot ? 2 : 0);
      BackwardStep step{{first, last}, cell, 0, stop.index, keys.column, ticket, skips, head};
      if (walk.done()) start_heads_from(head.head + 1);
      step.last = walk.done();
      queue(step);
    }
  }

  // Every lane writes the same.

  ANYMASK_DEVICE void queue(const BackwardItem& item) {
    shared_.queued_items.acquire(item_);
    shared_.item_queue[shared_.queued_items.stage(item_)] = item;
    shared_.queued_items.publish(item_++);
  }

  ANYMASK_DEVICE void queue(const BackwardStep& step) {
    shared_.queued_steps.acquire(n_);
    shared_.step_queue[shared_.queued_steps.stage(n_)] = step;
    shared_.queued_steps.publish(n_++);
  }

  const gpu::BackwardWork& work_;
  const Setting& setting_;
  typename Config::Shared& shared_;
  uint32_t item_ = 0, n_ = 0;
};

template <class Config>
class BackwardLoader {
 public:
  ANYMASK_DEVICE BackwardLoader(const BackwardParams& params, typename Config::Shared& shared)
      : params_(params), setting_(params.setting), shared_(shared), filler_(shared.landed) {}

  ANYMASK_DEVICE void run() {
    for (;; ++item_) {
      shared_.queued_items.wait(item_);
      const BackwardItem item = shared_.item_queue[shared_.queued_items.stage(item_)];
      shared_.queued_items.release(item_);
      shared_.keys.acquire(item_);
      shared_.items[shared_.keys.stage(item_)] = item;  // every lane writes the same
      if (item.has_steps) {
        load_item(item);
        continue;
      }
      shared_.keys.publish(item_);
      if (!item.work.exists()) return;
      shared_.values.acquire(item_);
      shared_.values.publish(item_);
    }
  }

 private:
  /// The values' stage is the last to come free, so the first queries go ahead of them.
  ANYMASK_DEVICE void load_item(const BackwardItem& item) {
    load_owned(shared_.k, shared_.keys, params_.k, item);
    for (bool first = true, more = true; more; first = false) {
      more = load_queries(item.live.queries);
      if (first) load_owned(shared_.v, shared_.values, params_.v, item);
    }
  }

  /// Fills a stage of keys or of values.
  template <class Tile, int kStages>
  ANYMASK_DEVICE void load_owned(Tile (&tiles)[kStages], tile::Pipeline<kStages>& stages, const HeadsMap& tensor,
                                 const BackwardItem& item) {
    const gpu::KeyWork& work = item.work;
    const Range tokens = planning::tokens_of(work.column, Config::kKeyCells);
    const HeadsMap::Box first = tensor.box(work.batch, work.kv_head, tokens.begin),
                        last = tensor.box(work.batch, work.kv_head, tokens.end - kCell);
    Tile& tile = tiles[stages.stage(item_)];
    stages.acquire(item_);
    filler_.fill(
        stages.full(item_), sizeof(tile), has_dead_tokens(tokens, item.live.keys, setting_.shape.kv_len),
        [&](ptx::Barrier& barrier) { tensor.load_cells(tile, first, last, barrier, ptx::Reuse::kNone); },
        [&] { zero_dead_rows(tile, 0, Config::kKeys, item.live.keys - tokens.begin); });
  }

  /// Says whether the item has another step.
  ANYMASK_DEVICE bool load_queries(Range live) {
    const uint32_t stage = shared_.queries.stage(n_);
    shared_.queued_steps.wait(n_);
    const BackwardStep& step = shared_.step_queue[shared_.queued_steps.stage(n_)];
    tile::prefetch_bits(setting_.plan, step.slots);
    const Range tokens = planning::tokens_of(step.row);
    const HeadsMap::Box q_box = params_.q.box(step.head.batch, step.head.head, tokens.begin),
                        d_out_box = params_.d_out.box(step.head.batch, step.head.head, tokens.begin);
    const bool has_dead_rows = has_dead_tokens(tokens, live, setting_.shape.q_len), more = !step.last;
    auto& q = shared_.q[stage];
    auto& d_out = shared_.d_out[stage];
    const auto load = [&](ptx::Barrier& barrier) {
      params_.q.load(q, 0, q_box, barrier);
      params_.d_out.load(d_out, 0, d_out_box, barrier);
      ptx::load_bytes(&shared_.statistics[stage], params_.statistics + step.cell, sizeof(RowStatistics), barrier);
      shared_.steps[stage] = step;
    };
    const auto trim = [&] {
      zero_dead_rows(q, 0, kCell, live - tokens.begin);
      zero_dead_rows(d_out, 0, kCell, live - tokens.begin);
    };
    shared_.queries.acquire(n_);
    filler_.fill(shared_.queries.full(n_), sizeof(q) + sizeof(d_out) + sizeof(RowStatistics), has_dead_rows, load,
                 trim);
    __syncwarp();
    shared_.queued_steps.release(n_++);
    return more;
  }

  const BackwardParams& params_;
  const Setting& setting_;
  typename Config::Shared& shared_;
  Filler filler_;
  uint32_t item_ = 0, n_ = 0;
};

}  // namespace anymask::hopper
