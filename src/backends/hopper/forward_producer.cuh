// The producer warps of the forward kernel.
#pragma once

#include "backends/hopper/forward_state.cuh"
#include "tile/walk.cuh"

namespace anymask::hopper {

/// Claims tiles of queries, and turns the plan into a stream of steps.
template <class Config>
class ForwardScheduler {
 public:
  ANYMASK_DEVICE ForwardScheduler(const ForwardParams& params, typename Config::Shared& shared)
      : params_(params), setting_(params.setting), shared_(shared) {}

  ANYMASK_DEVICE void run() {
    for (uint32_t chunk = ptx::lane(); chunk < std::size(shared_.zeros); chunk += 32) shared_.zeros[chunk] = {};
    ptx::publish_shared_writes();
    for (int ticket = blockIdx.x; ticket < params_.order.tickets();) {
      const auto [unit, rank] = params_.order.at(ticket);
      const tile::Head head = tile::Head::of(setting_, unit / setting_.shape.heads, unit % setting_.shape.heads);
      const planning::Piece piece = setting_.plan.longest<Major::kQuery>(head.band, head.plane, rank);
      // Claiming early hides the counter's latency, but would commit this block too soon to follow a long tile.
      const bool is_short = piece.cells.size() <= Config::kSteps * Config::kStepCells;
      if (is_short) ticket = claim();
      schedule(head, piece);
      if (!is_short) ticket = claim();
      ticket = __shfl_sync(ptx::kAllLanes, ticket, 0);
    }
    for (int loader = 0; loader < kValueLoaders; ++loader, ++n_) {
      shared_.steps.acquire(n_);
      const int flags = ForwardStep::kFirst | ForwardStep::kEnd | ends_tile();
      for (auto& group : shared_.step(n_).groups) group = {{planning::kFullSlot, planning::kFullSlot}, flags};
      shared_.steps.publish(n_);
    }
    wait_for_stores();
  }

 private:
  using Walk = tile::Walk<Major::kQuery, planning::kTileCells>;

  ANYMASK_DEVICE int claim() const {
    return ptx::lane() == 0 && params_.next_ticket != nullptr ? gridDim.x + atomicAdd(params_.next_ticket, 1)
                                                              : INT32_MAX;
  }

  /// Tells step n of the tile that the step before it belonged to, if there was one.
  ANYMASK_DEVICE int ends_tile() const {
    if (n_ == 0) return 0;
    shared_.step(n_).ended = shared_.step(n_ - 1).queries;
    return ForwardStep::kEndsTile;
  }

  ANYMASK_DEVICE void schedule(const tile::Head& head, const planning::Piece& piece) {
    const Range live_keys = setting_.plan.extent(head.band, head.batch).keys;
    const QueryTile queries{head.batch, head.head, piece.tile, head.head / setting_.group()};
    Walk walk(setting_.plan, piece.tile * planning::kTileCells);
    walk.start(head, piece.cells);
    const float scale =
        setting_.scoring.scale * (Config::kFloat8 ? params_.scales.of_products(head.batch, queries.kv_head) : 1);
    if (walk.done()) write_empty(queries);
    for (bool first = true; !walk.done(); first = false, ++n_) {
      shared_.steps.acquire(n_);
      ForwardStep& step = shared_.step(n_);  // every lane writes the same
      bool has_dead_keys = false, mixed[2] = {};
      int flags = first ? ForwardStep::kFirst | ends_tile() : 0;
#pragma unroll
      for (int cell = 0; cell < Config::kStepCells; ++cell) {
        // A cell past the end of the keys makes up an odd number. TMA fills it with zeros.
        const Walk::Stop stop = walk.done()
                                    ? Walk::Stop{setting_.plan.columns, {planning::kEmptySlot, planning::kEmptySlot}}
                                    : walk.next(head);
        step.columns[cell] = stop.index;
        has_dead_keys |= has_dead_tokens(planning::tokens_of(stop.index), live_keys, setting_.shape.kv_len);
#pragma unroll
        for (int group = 0; group < 2; ++group) {
          step.groups[group].slots[cell] = stop.slots[group];
          mixed[group] |= stop.slots[group] != planning::kFullSlot;
          tile::prefetch_bits(setting_.plan, stop.slots[group]);
        }
      }
      if (walk.done()) flags |= ForwardStep::kLast;
      if constexpr (Config::kFloat8) {
        step.groups[0].scale = step.groups[1].scale = scale;
        if (!score::Scoring::is_ordinary(scale)) flags |= ForwardStep::kOddScale;
      }
      for (int group = 0; group < 2; ++group)
        step.groups[group].flags = flags | (mixed[group] ? ForwardStep::kMixed : 0);
      step.has_dead_keys = has_dead_keys;
      step.live_keys = live_keys;
      step.head = head;
      step.queries = queries;
      shared_.steps.publish(n_);
    }
  }

  /// A tile that sees nothing never reaches the math warps.
  ANYMASK_DEVICE void write_empty(const QueryTile& queries) const {
    const Range rows = (Range{0, kQueryRows} + queries.tile * kQueryRows) & Range{0, setting_.shape.q_len};
    const View& lse = params_.lse;
    if (ptx::elect()) {
#pragma unroll 1
      for (int row = rows.begin; row < rows.end; row += tile::kWarpRows) {
#pragma unroll
        for (int column = 0; column < Config::kValueDim; column += kSlabColumns) {
          ptx::store_box(params_.out.map, {queries.batch, queries.head, row, column}, shared_.zeros);
        }
      }
      ptx::commit_stores();
    }
    if (!lse) return;
#pragma unroll 1
    for (int row = rows.begin + ptx::lane(); row < rows.end; row += 32) {
      lse.as<float>()[lse.offset(queries.batch, queries.head, row)] = setting_.scoring.sink(queries.head);
    }
  }

  const ForwardParams& params_;
  const Setting& setting_;
  typename Config::Shared& shared_;
  uint32_t n_ = 0;
};

template <class Config, class Tile>
ANYMASK_DEVICE void load_cells(Tile& tile, const HeadsMap& tensor, const ForwardStep& step, ptx::Barrier& barrier) {
#pragma unroll
  for (int cell = 0; cell < Config::kStepCells; ++cell) {
    tensor.load(tile, cell * kCell, step.queries.batch, step.queries.kv_head, step.columns[cell] * kCell, barrier);
  }
}

/// Keys need no zeroing: whatever a dead key makes of its scores, they are replaced.
template <class Config>
ANYMASK_DEVICE void load_queries_and_keys(const ForwardParams& params, typename Config::Shared& shared) {
  for (uint32_t n = 0, tile = 0;; ++n) {
    shared.steps.wait(n);
    const ForwardStep& step = shared.step(n);
    const int flags = step.groups[0].flags;
    shared.keys.acquire(n);
    if (flags & ForwardStep::kEnd) {
      shared.queries.acquire(tile);
      shared.queries.publish(tile);
      shared.keys.publish(n);
      return;
    }
    const QueryTile queries = step.queries;
    if (ptx::elect()) {
      shared.keys.full(n).arrive_expecting(sizeof(shared.k[0]));
      load_cells<Config>(shared.k[shared.keys.stage(n)], params.k, step, shared.keys.full(n));
    }
    if (!(flags & ForwardStep::kFirst)) continue;
    shared.queries.acquire(tile);
    if (ptx::elect()) {
      ptx::Barrier& full = shared.queries.full(tile);
      full.arrive_expecting(sizeof(shared.q[0]));
      params.q.load(shared.q[shared.queries.stage(tile)], 0, queries.batch, queries.head, queries.tile * kQueryRows,
                    full);
    }
    ++tile;
  }
}

/// Turn n of the values holds those of step n - 1, since that is when they are used. The loaders take turns, since one
/// that has rows to zero must wait for them to land.
template <class Config>
ANYMASK_DEVICE void load_values(const ForwardParams& params, typename Config::Shared& shared, int loader) {
  Filler filler(shared.values_landed[loader]);
  if (loader == 0) shared.values.publish(0);
  for (uint32_t n = 1 + loader;; n += kValueLoaders) {
    shared.steps.wait(n - 1);
    const ForwardStep& step = shared.step(n - 1);
    const int flags = step.groups[0].flags;
    if (flags & ForwardStep::kEnd) return;
    shared.values.acquire(n);
    // The math warps have let go of turn n - kKeyStages, so everyone is done with the step before that.
    if (n > Config::kKeyStages) shared.steps.release(n - Config::kKeyStages - 1);
    auto& values = shared.v[shared.values.stage(n)];
    const auto load = [&](ptx::Barrier& barrier) { load_cells<Config>(values, params.v, step, barrier); };
    const auto trim = [&] {
      for (int cell = 0; cell < Config::kStepCells; ++cell) {
        zero_dead_rows(values, cell * kCell, kCell, step.live_keys - step.columns[cell] * kCell);
      }
    };
    filler.fill(shared.values.full(n), sizeof(values), step.has_dead_keys, load, trim);
  }
}

}  // namespace anymask::hopper
