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
    for (int warp = 0; warp < kTurnWarps; ++warp, ++n_) {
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
    load_keys(work, head, !walk.done());
    for (; !walk.done(); ++n_) {
      const typename Walk::Stop stop = walk.next(head);
      shared_.queries.acquire(n_);
      BackwardStep& step = shared_.steps[shared_.queries.stage(n_)];  // every lane writes the same
      const int cell = setting_.unit(head.batch, head.head) * setting_.plan.rows + stop.index;
      step = {{stop.slots[0], stop.slots[Config::kKeyCells - 1]}, cell, 0, stop.index, work.column, head};
      for (const int slot : stop.slots) tile::prefetch_bits(setting_.plan, slot);
      if (walk.done()) start_heads_from(head.head + 1);
      step.last = walk.done();
      load_queries(step);
    }
    ++item_;
  }

  ANYMASK_DEVICE void load_keys(const gpu::KeyWork& work, const tile::Head& head, bool has_steps) {
    const Range live = setting_.plan.extent(head.band, work.batch).keys;
    const Range tokens = planning::tokens_of(work.column, Config::kKeyCells);
    const uint32_t stage = shared_.keys.stage(item_);
    shared_.keys.acquire(item_);
    shared_.items[stage] = {work, has_steps};
    if (!has_steps) return shared_.keys.publish(item_);
    auto& k = shared_.k[stage];
    auto& v = shared_.v[stage];
    const auto load = [&](ptx::Barrier& barrier) {
      params_.k.load(k, 0, work.batch, work.kv_head, tokens.begin, barrier);
      params_.v.load(v, 0, work.batch, work.kv_head, tokens.begin, barrier);
    };
    const auto trim = [&] {
      zero_dead_rows(k, 0, Config::kKeys, live - tokens.begin);
      zero_dead_rows(v, 0, Config::kKeys, live - tokens.begin);
    };
    filler_.fill(shared_.keys.full(item_), sizeof(k) + sizeof(v), has_dead_tokens(tokens, live, setting_.shape.kv_len),
                 load, trim);
    live_queries_ = setting_.plan.extent(head.band, work.batch).queries;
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
      zero_dead_rows(q, 0, kCell, live_queries_ - tokens.begin);
      zero_dead_rows(d_out, 0, kCell, live_queries_ - tokens.begin);
    };
    filler_.fill(shared_.queries.full(n_), sizeof(q) + sizeof(d_out) + sizeof(RowStatistics),
                 has_dead_tokens(tokens, live_queries_, setting_.shape.q_len), load, trim);
  }

  const BackwardParams& params_;
  const Setting& setting_;
  typename Config::Shared& shared_;
  Filler filler_;
  Range live_queries_;
  uint32_t item_ = 0, n_ = 0;
};

/// Waits for this block's turn at each step's dQ, lets the math warps add to it, and passes the turn on.
template <class Config>
ANYMASK_DEVICE void keep_turns(const BackwardParams& params, typename Config::Shared& shared, uint32_t n) {
  for (;; n += kTurnWarps) {
    shared.queries.wait(n);
    const BackwardStep step = shared.steps[shared.queries.stage(n)];
    if (step.cell == BackwardStep::kEnd) return;
    shared.queries.release(n);
    const int turn = gpu::dq_turn<Config::kKeyCells>(params.setting.plan, step.head, step.row, step.column);
    const gpu::Turnstile turnstile(params.work.dq_turns[step.cell]);
    turnstile.wait_for(turn);
    shared.turns.publish(n);
    shared.turns.acquire(n + kTurnWarps);
    turnstile.pass_on(turn);
  }
}

}  // namespace anymask::hopper
