// The serving kernel. A block works through the items of its stretch (serving/schedule.h), one cell of keys at a time.
// Each math warpgroup has 64 of a tile's rows, and the two fill each other's gaps:
//
//   warpgroup 0   | S = Q Kᵀ | weigh S  | O += P V | S = Q Kᵀ | ...
//   warpgroup 1              | S = Q Kᵀ | weigh S  | O += P V | ...
//
// With 64 rows or fewer the second rests, unless the tile is cut anyway; then they take turns at its cells. A turn is
// shorter than memory takes to deliver a cell, so decoding runs at the speed of memory even though most of its rows are
// padding. The producers run 128 KB ahead, across the ends of items.
//
// In latent attention, 64 rows of O fill both warpgroups, 256 columns each. The first scores the cell and hands P to
// the second. Shared memory holds Q and two cells, 72 KB apiece.
//
//   warpgroup 0   | S = Q Kᵀ | weigh S | O += P V, left half  |
//   warpgroup 1                        | O += P V, right half |
#pragma once

#include "gpu/sm90/decode_producer.cuh"
#include "gpu/tile/softmax.cuh"

namespace anymask::hopper {

template <class Config>
class ServingMath {
 public:
  ANYMASK_DEVICE ServingMath(const ServingParams& params, typename Config::Shared& shared, int warp)
      : job_(params.job), shared_(shared), warp_(warp), group_(warp / 4) {}

  ANYMASK_DEVICE void run() {
    shared_.for_each_item([&](const serving::Item& item, uint32_t turn) {
      shared_.queries.wait(turn);
      const uint32_t end = n_ + item.steps.size();
      in_turns_ = kHoldsQueries && job_.schedule.hands == 2 && item.part != serving::Item::kWhole;
      if (first_row() >= item.tile.rows.size()) {
        shared_.queries.release(turn);
        for (; n_ != end; ++n_) shared_.cells.wait(n_), shared_.cells.release(n_);
        return;
      }
      tile::clear(out_);
      float factor[2];
      kLatent&& group_ == 1 ? follow(turn, end, factor) : lead(item, turn, end, factor);
      store(item, factor);
    });
  }

 private:
  using Element = typename Config::Element;
  using Weights = tile::Packed<kCell>;
  static constexpr bool kLatent = Config::kLatent, kHoldsQueries = Config::kHoldsQueries;
  static constexpr int kColumns = kLatent ? Config::kValueDim / 2 : Config::kValueDim;

  ANYMASK_DEVICE bool has_options() const { return !Config::kUsual && !job_.is_plain; }
  ANYMASK_DEVICE int first_row() const { return kLatent || in_turns_ ? 0 : group_ * kCell; }
  ANYMASK_DEVICE int part(const serving::Item& item) const { return item.part + (in_turns_ ? group_ : 0); }
  ANYMASK_DEVICE int warp_row() const { return first_row() + warp_ % 4 * tile::kWarpRows; }
  ANYMASK_DEVICE int first_column() const { return kLatent ? group_ * kColumns : 0; }

  ANYMASK_DEVICE void lead(const serving::Item& item, uint32_t turn, uint32_t end, float (&factor)[2]) {
    tile::Softmax<Element> softmax;
    tile::Packed<Config::kDim> held;
    if constexpr (kHoldsQueries) tile::read_rows(held, shared_.q, warp_row()), shared_.queries.release(turn);
    if constexpr (!kHoldsQueries) ptx::publish_shared_writes();
    const bool has_rows = warp_row() < item.tile.rows.size();
    for (; n_ != end; shared_.cells.release(n_++)) {
      tile::Accumulator<kCell> scores;
      wait_for_cell();
      if (in_turns_ && n_ % 2 != group_) continue;
      const auto keys = tile::k_major(shared_.k[shared_.cells.stage(n_)]);
      if constexpr (kHoldsQueries) {
        tile::start_product<Config::kDim>(scores, held, keys, false);
      } else {
        tile::start_product<Config::kDim>(scores, tile::k_major(shared_.q, first_row()), keys, false);
      }
      const int cell = item.cells.at(item.steps.end - (end - n_));
      const bool mixed = !item.full.contains(cell);
      ptx::wgmma_wait<0>(scores);
      if (ANYMASK_RARELY(mixed || has_options())) apply_mask_and_options(item, cell, mixed, scores);
      factor[0] = factor[1] = 1;
      Weights weights = {};
      const bool shrinks = has_rows && softmax.weigh(scores, weights, factor, job_.scale());
      if constexpr (kLatent) hand_over(n_ + turn, factor, weights);
      add_values(weights, shrinks, factor);
    }
    if constexpr (!kHoldsQueries) shared_.queries.release(turn);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const serving::RowSum own = softmax.row(half, job_.scale());
      const int index = row_index(item, half);
      factor[half] = index < item.tile.rows.end
                         ? job_.results.end_row(job_.scene, item.tile, part(item), index, own, ptx::lane() % 4 == 0)
                         : 0;
    }
    if constexpr (kLatent) hand_over(n_ + turn, factor, nullptr);
  }

  ANYMASK_DEVICE void follow(uint32_t turn, uint32_t end, float (&factor)[2]) {
    if constexpr (kLatent) {
      shared_.queries.release(turn);
      for (; n_ != end; shared_.cells.release(n_++)) {
        wait_for_cell();
        Weights weights;
        take_over(n_ + turn, factor, weights);
        add_values(weights, __any_sync(ptx::kAllLanes, factor[0] != 1 || factor[1] != 1), factor);
      }
      take_over(n_ + turn, factor, nullptr);
    }
  }

  ANYMASK_DEVICE void wait_for_cell() {
    shared_.cells.wait(n_);
    if (!Config::kUsual && job_.run == 0) ptx::publish_shared_writes();
  }

  ANYMASK_DEVICE void apply_mask_and_options(const serving::Item& item, int cell, bool mixed,
                                             tile::Accumulator<kCell>& scores) {
    if (has_options())
      serving::apply_options(job_.scene, item.tile, item.tile.rows.begin + warp_row(), cell * kCell, scores);
    if (!mixed) return;
    serving::hide(scores, bits(item, 0), bits(item, 1));
    // TMA knows nothing of lengths, and a weight of 0 times NaN is NaN.
    const serving::KeyBits live = item.reach.bits(cell);
    if (live == ~serving::KeyBits{0}) return;
    const int thread = ptx::thread_in_warpgroup(), key = thread / 2;
    const uint32_t row =
        ptx::shared_address(&shared_.v(shared_.cells.stage(n_))) + Config::Values::plain_offset(key, thread % 2 * 32);
    if ((live >> key & 1) == 0) {
#pragma unroll 4
      for (int chunk = 0; chunk < 4 * Config::Values::kSlabs; ++chunk)
        ptx::zero_shared_chunk(row + chunk / 4 * Config::Values::kSlabBytes + chunk % 4 * 16);
    }
    ptx::publish_shared_writes();
    group_ == 0 ? ptx::NamedBarrier<2, 128>::sync() : ptx::NamedBarrier<3, 128>::sync();
  }

  ANYMASK_DEVICE serving::KeyBits bits(const serving::Item& item, int half) const {
    const serving::Scene& scene = job_.scene;
    return shared_.bits[shared_.cells.stage(n_)]
                       [scene.token_of(item.tile, row_index(item, half)) - scene.tokens(item.tile).begin];
  }

  ANYMASK_DEVICE void add_values(const Weights& weights, bool shrinks, const float (&factor)[2]) {
    if (ANYMASK_RARELY(shrinks)) tile::scale_rows(out_, factor);
    tile::start_product<kCell>(out_, weights, tile::mn_major(shared_.v(shared_.cells.stage(n_)), first_column()), true);
    ptx::wgmma_wait<0>(out_);
  }

  /// There is a handover for each cell, and one more for each item.
  ANYMASK_DEVICE void hand_over(uint32_t handover, const float (&factor)[2], const uint32_t* weights) {
    Handover& box = shared_.more[warp_ % 4];
    const int lane = ptx::lane();
    box.turns.acquire(handover);
    if (lane % 4 == 0) box.factors[lane / 4] = {factor[0], factor[1]};
#pragma unroll
    for (int n = 0; weights != nullptr && n < 16; n += 4)
      box.weights[n / 4][lane] = {weights[n], weights[n + 1], weights[n + 2], weights[n + 3]};
    box.turns.publish(handover);
  }

  ANYMASK_DEVICE void take_over(uint32_t handover, float (&factor)[2], uint32_t* weights) {
    Handover& box = shared_.more[warp_ % 4];
    const int lane = ptx::lane();
    box.turns.wait(handover);
    factor[0] = box.factors[lane / 4].x, factor[1] = box.factors[lane / 4].y;
#pragma unroll
    for (int n = 0; weights != nullptr && n < 16; n += 4) {
      const uint4 four = box.weights[n / 4][lane];
      weights[n] = four.x, weights[n + 1] = four.y, weights[n + 2] = four.z, weights[n + 3] = four.w;
    }
    box.turns.release(handover);
  }

  ANYMASK_DEVICE int row_index(const serving::Item& item, int half) const {
    return item.tile.rows.begin + warp_row() + planning::cell_row(ptx::lane(), 2 * half);
  }

  /// Folded rows lie anywhere, so each thread writes its own.
  ANYMASK_DEVICE void store(const serving::Item& item, const float (&factor)[2]) const {
    const serving::Results& results = job_.results;
    const int first = first_column() + planning::cell_column(ptx::lane(), 0), left = results.dim - first;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = row_index(item, half);
      if (index >= item.tile.rows.end) continue;
      const auto each_pair = [&](auto write) {
#pragma unroll
        for (int column = 0; column < kColumns; column += 8) {
          if (column < left) write(column / 2, out_[column / 2 + 2 * half], out_[column / 2 + 2 * half + 1]);
        }
      };
      if (item.part != serving::Item::kWhole) {
        auto* to = reinterpret_cast<float2*>(results.part_row(item.tile, part(item), index) + first);
        each_pair([&](int at, float low, float high) { to[at] = {low, high}; });
      } else {
        const int64_t row = serving::Scene::offset(results.out, item.tile, job_.scene.row(item.tile, index));
        auto* to = reinterpret_cast<uint32_t*>(results.out.as<Element>() + row + first);
        each_pair([&](int at, float low, float high) {
          to[at] = ptx::pack<Element>(low * factor[half], high * factor[half]);
        });
      }
    }
  }

  const serving::Job& job_;
  typename Config::Shared& shared_;
  int warp_, group_;
  /// Whether the warpgroups have the same rows, and each takes every second cell into a part of its own.
  bool in_turns_;
  uint32_t n_ = 0;
  tile::Accumulator<kColumns> out_;
};

template <class Config>
struct ServingKernel {
  using Params = ServingParams;
  using Shared = typename Config::Shared;
  static constexpr BlockShape kBlock{Config::kShape.producer_registers};
  static constexpr int kMathWarps = kBlock.math_warps();

  ANYMASK_DEVICE static void prepare(const Params& params, Shared& shared) {
    ptx::let_dependents_launch();
    if (const View& lengths = params.job.scene.requests.bands.kv_lengths) ptx::prefetch(lengths.data);
    if (params.job.run != 0) ptx::prefetch(params.k.map), ptx::prefetch(params.v.map);
    shared.found.init(serving::kMoverWarps);
    shared.items.init(kMathWarps + kLoaders + 1);
    shared.queries.init(kMathWarps);
    shared.cells.init(kMathWarps, kLoaders + 1);
    if constexpr (Config::kLatent) {
      for (Handover& box : shared.more) box.turns.init(1);
    }
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp < kLoaders) ServingLoader<Config>(params, shared, warp).run();
    if (warp == kLoaders) mask_cells<Config>(params.job.scene, shared);
    if (warp == kLoaders + 1) schedule_items<Config>(params.job, shared);
  }

  ANYMASK_DEVICE static void compute(const Params& params, Shared& shared, int warp) {
    if (warp >= 4) {
      shared.finder.template find<Config::kCall>(params.job, ptx::NamedBarrier<1, serving::kMovers>::sync);
      shared.found.arrive_once();
    }
    ServingMath<Config>(params, shared, warp).run();
  }
};

}  // namespace anymask::hopper
