// The producer warps of the forward kernel.
#pragma once

#include "gpu/common/tile_iterator.cuh"
#include "gpu/sm90/forward_state.cuh"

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
    tile::Head head{.batch = -1};
    int ticket = blockIdx.x;
    while (ticket < params_.order.tickets()) {
      const auto [batch, head_index, rank] = params_.order.at(ticket);
      if (batch != head.batch) {
        head = tile::Head::of(setting_, batch, 0);
        live_keys_ = setting_.plan.extent(head.band, batch).keys;
      }
      head.head = head_index, head.plane = setting_.plan.plane(batch, head_index, setting_.shape.heads);
      const planning::Piece piece = setting_.plan.longest<Major::kQuery>(head.band, head.plane, rank / kBlocksPerTile);
      // Claiming early hides the counter's latency, but would commit this block too soon to follow a long tile.
      const bool early = n_ != 0 && piece.cells.size() <= Config::kSteps * Config::kStepCells;
      if (early) ticket = claim();
      schedule(head, piece.tile * planning::kTileCells + rank % kBlocksPerTile, piece.cells);
      if (!early) ticket = claim();
      ticket = ptx::uniform(ticket);
    }
    params_.tickets.close(ticket);
    for (int loader = 0; loader < kValueLoaders; ++loader, ++n_) {
      shared_.steps.acquire(n_);
      const int flags = ForwardStep::kFirst | ForwardStep::kEnd | ends_tile();
      shared_.step(n_).groups[own_group()] = for_group(planning::kFullSlot, planning::kEmptySlot, flags, 1);
      __syncwarp();
      shared_.steps.publish(n_);
    }
    wait_for_stores();
  }

 private:
  static constexpr int kBlocksPerTile = planning::kTileCells / Config::kGroups;
  using Walk = tile::Walk<Major::kQuery, Config::kGroups>;

  /// Even lanes speak for the first math warpgroup, and odd ones for the second.
  ANYMASK_DEVICE static int own_group() { return ptx::lane() % Config::kGroups; }

  ANYMASK_DEVICE int claim() const {
    shared_.tickets_open.wait(0);
    return ptx::lane() == 0 ? params_.tickets.claim() : 0;
  }

  /// Tells step n of the tile that the step before it belonged to, if there was one.
  ANYMASK_DEVICE int ends_tile() const {
    if (n_ == 0) return 0;
    shared_.step(n_).ended = shared_.step(n_ - 1).queries;
    return ForwardStep::kEndsTile;
  }

  ANYMASK_DEVICE void schedule(const tile::Head& head, int row, Range cells) {
    const QueryTile queries{head.batch, head.head, row, setting_.kv_head(head.head)};
    Walk walk(setting_.plan, row);
    walk.start(head, cells);
    const float scale =
        setting_.scoring.scale * (Config::kFloat8 ? params_.scales.of_products(head.batch, queries.kv_head) : 1);
    if (walk.done()) write_empty(queries);
    for (bool first = true; !walk.done(); first = false, ++n_) {
      // A cell past the end of the keys makes up an odd number. TMA fills it with zeros.
      int columns[2] = {0, setting_.plan.columns}, slots[2] = {0, planning::kEmptySlot};
#pragma unroll 1
      for (int cell = 0; cell < Config::kStepCells && !walk.done(); ++cell) {
        const typename Walk::Stop stop = walk.next(head);
        const int slot = own_group() == 0 ? stop.slots[0] : stop.slots[Config::kGroups - 1];
        cell == 0 ? (columns[0] = stop.index, slots[0] = slot) : (columns[1] = stop.index, slots[1] = slot);
      }
      shared_.steps.acquire(n_);
      int flags = (first ? ForwardStep::kFirst | ends_tile() : 0) | (walk.done() ? ForwardStep::kLast : 0);
      if (Config::kFloat8 && !score::Scoring::is_ordinary(scale)) flags |= ForwardStep::kOddScale;
      ForwardStep& step = shared_.step(n_);
      step.groups[own_group()] = for_group(slots[0], slots[1], flags, scale);
      step.columns[0] = columns[0], step.columns[1] = columns[1];
      step.live_keys = live_keys_;
      step.head = head;
      step.queries = queries;
      __syncwarp();
      shared_.steps.publish(n_);
    }
  }

  ANYMASK_DEVICE ForwardStep::ForGroup for_group(int first, int last, int flags, float scale) {
    int skips = 0;
    if constexpr (Config::kSkipsCells) {
      skips = (first == planning::kEmptySlot ? 1 : 0) | (last == planning::kEmptySlot ? 2 : 0);
      // A tile's first step keeps a cell, whose product restarts the output.
      if (skips == 3 && (flags & ForwardStep::kFirst)) skips = 2;
      if (skips == 1) first = last;
      flags |= skips << ForwardStep::kSkips | skipped_ << ForwardStep::kSkipped;
      skipped_ = skips;
    }
    if (first != planning::kFullSlot) flags |= ForwardStep::kMixed;
    if (Config::kStepCells > 1 && last != planning::kFullSlot) flags |= ForwardStep::kMixed << 1;
    return {{first, last}, flags, scale};
  }

  /// A tile that sees nothing never reaches the math warps.
  ANYMASK_DEVICE void write_empty(const QueryTile& queries) const {
    const Range rows = planning::tokens_of(queries.row, Config::kGroups) & Range{0, setting_.shape.q_len};
    const View& lse = params_.lse;
    if (ptx::elect()) {
#pragma unroll 1
      for (int row = rows.begin; row < rows.end; row += tile::kWarpRows) {
#pragma unroll
        for (int column = 0; column < Config::kValueDim; column += kSlabColumns) {
          params_.out.store(shared_.zeros, queries.batch, queries.head, row, column);
        }
      }
      ptx::commit_stores();
    }
    if (!lse) return;
#pragma unroll 1
    for (int row = rows.begin + ptx::lane(); row < rows.end; row += 32) {
      lse.as<float>()[lse.offset(queries.batch, queries.head, setting_.plan.patches.token(row))] =
          setting_.scoring.sink(queries.head);
    }
  }

  const ForwardParams& params_;
  const Setting& setting_;
  typename Config::Shared& shared_;
  uint32_t n_ = 0;
  Range live_keys_;
  int skipped_ = 0;
};

/// All blocks start at once, and memory is then the bound; so the first values wait for the first queries and keys.
using FirstLoads = ptx::NamedBarrier<1, 2 * 32>;

ANYMASK_DEVICE HeadsMap::Box key_box(const HeadsMap& tensor, const ForwardStep& step, int cell) {
  return tensor.box(step.queries.batch, step.queries.kv_head, step.columns[cell] * kCell);
}

template <class Config>
ANYMASK_DEVICE void load_queries(const ForwardParams& params, typename Config::Shared& shared, QueryTile queries,
                                 uint32_t tile) {
  const auto box = [&](int cell) { return params.q.box(queries.batch, queries.head, (queries.row + cell) * kCell); };
  const HeadsMap::Box first = box(0), last = box(Config::kGroups - 1);
  shared.queries.acquire(tile);
  if (!ptx::elect()) return;
  params.q.load_cells(shared.q[shared.queries.stage(tile)], first, last, shared.queries.full(tile), ptx::Reuse::kNone);
  shared.queries.full(tile).arrive_expecting(sizeof(shared.q[0]));
}

/// Keys need no zeroing: whatever a dead key makes of its scores, they are replaced. Where cells are skipped,
/// a stage is not full until the step after it is known too.
template <class Config>
ANYMASK_DEVICE void load_queries_and_keys(const ForwardParams& params, typename Config::Shared& shared) {
  for (uint32_t n = 0, tile = 0;; ++n) {
    shared.steps.wait(n);
    if (Config::kSkipsCells && n > 0) shared.keys.publish(n - 1);
    const ForwardStep& step = shared.step(n);
    const int flags = step.groups[0].flags;
    const HeadsMap::Box first = key_box(params.k, step, 0), last = key_box(params.k, step, Config::kStepCells - 1);
    shared.keys.acquire(n);
    if (flags & ForwardStep::kEnd) {
      shared.queries.acquire(tile);
      shared.queries.publish(tile);
      shared.keys.publish(n);
      if (Config::kSkipsCells) shared.keys.publish(n);
      if (n == 0) FirstLoads::arrive();
      return;
    }
    if (ptx::elect()) {
      params.k.load_cells(shared.k[shared.keys.stage(n)], first, last, shared.keys.full(n));
      shared.keys.full(n).arrive_expecting(sizeof(shared.k[0]));
    }
    if (flags & ForwardStep::kFirst) load_queries<Config>(params, shared, step.queries, tile++);
    if (n == 0) FirstLoads::arrive();
    if (!params.setting.plan.has_cells()) continue;
#pragma unroll
    for (int group = 0; group < Config::kGroups; ++group)
      tile::prefetch_bits(params.setting.plan, step.groups[group].slots);
  }
}

/// Turn n of the values holds those of step n - 1, since that is when they are used. The loaders take turns, since one
/// that has rows to zero must wait for them to land.
template <class Config>
ANYMASK_DEVICE void load_values(const ForwardParams& params, typename Config::Shared& shared, int loader) {
  Filler filler(shared.values_landed[loader]);
  if (loader == 0) {
    shared.values.publish(0);
    FirstLoads::sync();
  } else {
    if (ptx::elect()) params.tickets.open();
    shared.tickets_open.arrive_once();
  }
  for (uint32_t n = 1 + loader;; n += kValueLoaders) {
    shared.steps.wait(n - 1);
    const ForwardStep& step = shared.step(n - 1);
    const int flags = step.groups[0].flags;
    if (flags & ForwardStep::kEnd) return;
    const HeadsMap::Box first = key_box(params.v, step, 0), last = key_box(params.v, step, Config::kStepCells - 1);
    int has_dead_keys = 0;
#pragma unroll
    for (int cell = 0; cell < Config::kStepCells; ++cell) {
      has_dead_keys |=
          has_dead_tokens(planning::tokens_of(step.columns[cell]), step.live_keys, params.setting.shape.kv_len);
    }
    ptx::pin(has_dead_keys);
    auto& values = shared.v[shared.values.stage(n)];
    const auto load = [&](ptx::Barrier& barrier) { params.v.load_cells(values, first, last, barrier); };
    const auto trim = [&] {
#pragma unroll 1
      for (int cell = 0; cell < Config::kStepCells; ++cell) {
        zero_dead_rows(values, cell * kCell, kCell, step.live_keys - step.columns[cell] * kCell);
      }
    };
    shared.values.acquire(n);
    filler.fill(shared.values.full(n), sizeof(values), has_dead_keys, load, trim);
    // The math warps have let go of turn n - kKeyStages, so everyone is done with the step before that.
    if (n > Config::kKeyStages) shared.steps.release(n - Config::kKeyStages - 1);
  }
}

}  // namespace anymask::hopper
