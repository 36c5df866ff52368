// The producer warps of the backward kernel.
#pragma once

#include "backends/hopper/backward_state.cuh"
#include "tile/walk.cuh"

namespace anymask::hopper {

/// Claims keys, and loads them and the queries that see them.
template <class Config>
class BackwardLoader {
 public:
  ANYMASK_DEVICE BackwardLoader(const BackwardParams& params, typename Config::Shared& shared)
      : params_(params), setting_(params.setting), shared_(shared), filler_(shared.landed) {}

  ANYMASK_DEVICE void run() {
    for (int ticket = claim(); ticket < params_.work.order.tickets(); ticket = claim()) {
      const gpu::KeyWork work = gpu::KeyWork::of(setting_, params_.work, ticket);
      if (work.exists()) load_item(work);
    }
    shared_.keys.acquire(item_);
    shared_.items[shared_.keys.stage(item_)].work.parts = 0;
    shared_.keys.publish(item_);
    for (int warp = 0; warp < kDqWarps; ++warp, ++n_) {
      shared_.queries.acquire(n_);
      shared_.steps[shared_.queries.stage(n_)].cell = BackwardStep::kEnd;
      shared_.queries.publish(n_);
    }
  }

 private:
  using Walk = tile::Walk<Major::kKey, Config::kKeyCells>;

  ANYMASK_DEVICE int claim() const {
    return __shfl_sync(ptx::kAllLanes, ptx::lane() == 0 ? atomicAdd(params_.work.next_ticket, 1) : 0, 0);
  }

  ANYMASK_DEVICE void load_item(const gpu::KeyWork& work) {
    tile::Head head = tile::Head::of(setting_, work.batch, work.heads.begin);
    Walk walk(setting_.plan, work.column);
    // Moves on to the next head that has any steps left.
    const auto start_heads_from = [&](int first) {
      for (head.head = first; head.head < work.heads.end; ++head.head) {
        head.plane = setting_.plan.plane(work.batch, head.head, setting_.shape.heads);
        walk.start(head, work.rows);
        if (!walk.done()) return;
      }
    };
    start_heads_from(work.heads.begin);
    live_ = setting_.plan.extent(head.band, work.batch);
    load_keys_and_values(work, !walk.done());
    for (; !walk.done(); ++n_) {
      const typename Walk::Stop stop = walk.next(head);
      const int cell = setting_.unit(head.batch, head.head) * setting_.plan.rows + stop.index;
      BackwardStep step{{stop.slots[0], stop.slots[Config::kKeyCells - 1]}, cell, 0, stop.index, work.column, head};
      for (const int slot : stop.slots) tile::prefetch_bits(setting_.plan, slot);
      if (walk.done()) start_heads_from(head.head + 1);
      step.last = walk.done();
      shared_.queries.acquire(n_);
      shared_.steps[shared_.queries.stage(n_)] = step;  // every lane writes the same
      load_queries(step);
    }
    ++item_;
  }

  /// Fills a stage of keys or of values.
  template <class Tile>
  ANYMASK_DEVICE void load_owned(Tile& tile, const HeadsMap& tensor, const gpu::KeyWork& work, ptx::Barrier& full) {
    const Range tokens = planning::tokens_of(work.column, Config::kKeyCells);
    filler_.fill(
        full, sizeof(tile), has_dead_tokens(tokens, live_.keys, setting_.shape.kv_len),
        [&](ptx::Barrier& barrier) { tensor.load(tile, 0, work.batch, work.kv_head, tokens.begin, barrier); },
        [&] { zero_dead_rows(tile, 0, Config::kKeys, live_.keys - tokens.begin); });
  }

  ANYMASK_DEVICE void load_keys_and_values(const gpu::KeyWork& work, bool has_steps) {
    const uint32_t stage = shared_.keys.stage(item_);
    shared_.keys.acquire(item_);
    shared_.items[stage] = {work, has_steps};
    has_steps ? load_owned(shared_.k[stage], params_.k, work, shared_.keys.full(item_)) : shared_.keys.publish(item_);
    shared_.values.acquire(item_);
    has_steps ? load_owned(shared_.v[shared_.values.stage(item_)], params_.v, work, shared_.values.full(item_))
              : shared_.values.publish(item_);
  }

  ANYMASK_DEVICE void load_queries(const BackwardStep& step) {
    const uint32_t stage = shared_.queries.stage(n_);
    const Range tokens = planning::tokens_of(step.row);
    auto& q = shared_.q[stage];
    auto& d_out = shared_.d_out[stage];
    const auto load = [&](ptx::Barrier& barrier) {
      params_.q.load(q, 0, step.head.batch, step.head.head, tokens.begin, barrier);
      params_.d_out.load(d_out, 0, step.head.batch, step.head.head, tokens.begin, barrier);
      ptx::load_bytes(&shared_.statistics[stage], params_.statistics + step.cell, sizeof(RowStatistics), barrier);
    };
    const auto trim = [&] {
      zero_dead_rows(q, 0, kCell, live_.queries - tokens.begin);
      zero_dead_rows(d_out, 0, kCell, live_.queries - tokens.begin);
    };
    filler_.fill(shared_.queries.full(n_), sizeof(q) + sizeof(d_out) + sizeof(RowStatistics),
                 has_dead_tokens(tokens, live_.queries, setting_.shape.q_len), load, trim);
  }

  const BackwardParams& params_;
  const Setting& setting_;
  typename Config::Shared& shared_;
  Filler filler_;
  planning::Extent live_;
  uint32_t item_ = 0, n_ = 0;
};

/// Adds each step's staged dQ to the sums. In deterministic mode it first waits for this block's turn, and where dQ is
/// not staged, that is all it does.
template <class Config>
ANYMASK_DEVICE void deliver_dq(const BackwardParams& params, typename Config::Shared& shared, uint32_t n) {
  const bool in_turns = params.work.deterministic;
  if (Config::kStagesDq && n == 0) shared.dq_turns.publish(0);
  for (;; n += kDqWarps) {
    shared.queries.wait(n);
    const BackwardStep step = shared.steps[shared.queries.stage(n)];
    if (step.cell == BackwardStep::kEnd) return;
    shared.queries.release(n);
    const gpu::Turnstile turnstile(params.work.dq_turns[in_turns ? step.cell : 0]);
    int turn = 0;
    if (in_turns) {
      turn = gpu::dq_turn<Config::kKeyCells>(params.setting.plan, step.head, step.row, step.column);
      turnstile.wait_for(turn);
      ptx::order_global_copies();
    }
    if (!Config::kStagesDq) shared.dq_turns.publish(n);
    shared.dq_turns.acquire(n + kDqWarps);
    if constexpr (Config::kStagesDq) {
      if (ptx::elect()) {
        ptx::add_floats(&gpu::dq_sums<Config::kDim>(params.work, step.cell)->x, &shared.dq->x, sizeof(shared.dq));
        ptx::commit_stores();
      }
      wait_for_stores();
      shared.dq_turns.publish(n + 1);
      if (in_turns) ptx::wait_for_store_targets();
    }
    if (in_turns) turnstile.pass_on(turn);
  }
}

}  // namespace anymask::hopper
