// The forward kernel. A block works through one flat stream of steps, each of 128 queries by up to 128 keys:
//
//   scheduler  --steps-->  key loader    --Q, K-->  two math warpgroups, 64 queries each
//                          value loaders --V--->
//
// Turn n of a math warpgroup:
//
//   tensor cores   | S = Q Kᵀ of step n | O += P V of step n - 1  |
//   threads        |                    | mask S, begin to weigh it | finish, into P | rescale O, or store it
//
// What bounds the speed is the length of one warp's path through a turn, so a step with no mask, no seam and no new
// maximum takes a path of its own, on which every branch falls through.
//
// The stream never drains: the first product of a tile runs beside the last of the tile before. The first turn has no
// P V and the last has no Q Kᵀ; both multiply stale data and ignore the result, so that there is just one loop.
//
// At head dim 128 a math thread holds S (64 registers), O (64) and P (32), and shared memory holds
// two stages each of Q, K and V and one of O, 32 KB apiece.
#pragma once

#include "backends/hopper/forward_producer.cuh"
#include "backends/hopper/forward_state.cuh"
#include "tile/softmax.cuh"

namespace anymask::hopper {

/// A math warp shares its scheduler, and so its unit for exponentials, with one warp of the other warpgroup. Where
/// exponentials take as long as products, the two must take turns at them, or they fall into step and overlap nothing.
template <bool kNeeded>
class ExponentTurns {
 public:
  ANYMASK_DEVICE explicit ExponentTurns(int warp) : baton_(kFirstBarrier + warp, kFirstBarrier + (warp ^ 4)) {
    if (kNeeded && warp >= 4) baton_.pass();
  }

  template <int kCount, class Work>
  ANYMASK_DEVICE void in_turn(float (&scores)[kCount], Work work) const {
    if constexpr (kNeeded) baton_.take(), ptx::pin(scores);
    work();
    if constexpr (kNeeded) baton_.pass();
  }

 private:
  static constexpr int kFirstBarrier = 2;
  ptx::Baton baton_;
};

template <class Config>
class ForwardMath {
 public:
  ANYMASK_DEVICE ForwardMath(const ForwardParams& params, typename Config::Shared& shared, int warp)
      : params_(params), setting_(params.setting), shared_(shared), warp_(warp), group_(warp / 4), exponents_(warp) {}

  ANYMASK_DEVICE void run() {
    shared_.queries.wait(0);
    for (uint32_t n = 0;; ++n) {
      const uint32_t stage = shared_.keys.stage(n);
      shared_.keys.wait(n);
      const ForwardStep& step = shared_.step(n);
      const int flags = step.groups[group_].flags;
      tile::start_product<Config::kDim>(scores_, tile::k_major(shared_.q[shared_.queries.stage(tile_)], group_ * kCell),
                                        tile::k_major(shared_.k[stage]), false);
      shared_.values.wait(n);
      tile::start_product<kKeys>(out_, weights_, tile::mn_major(shared_.v[stage]), owed_ != Owed::kRestart);

      if (ANYMASK_RARELY(Config::kWithOptions || flags != 0 || !softmax_.settled())) {
        weigh_any_step(step, n);
      } else {
        ptx::wgmma_wait<1>(scores_);
        shared_.keys.release(n);
        factor_[0] = factor_[1] = 1;
        weigh();
      }
      ptx::wgmma_wait<0>(out_);
      shared_.values.release(n);
      if (ANYMASK_RARELY(owed_ != Owed::kNothing)) {
        if (owed_ == Owed::kRescale) tile::scale_rows(out_, factor_);
        if (flags & ForwardStep::kEndsTile) store(step.ended, out_, factor_);
        if (flags & ForwardStep::kEnd) break;
      }
    }
    wait_for_stores();
  }

 private:
  static constexpr int kCells = Config::kStepCells, kKeys = Config::kStepKeys;

  /// The exponentials that are worked out while P V still runs.
  static constexpr int kEarly = (Config::kValueDim == 64 || Config::kFloat8 ? 8 : 16) * kCells;

  /// What must be done to O before the next P V.
  enum class Owed { kNothing, kRescale, kRestart };

  ANYMASK_DEVICE void weigh() {
    exponents_.in_turn(scores_, [&] {
      owed_ = softmax_.template weigh<kEarly>(scores_, weights_, factor_, scale(),
                                              [&](const float* early) {
                                                ptx::finish<kEarly>(early, params_.zero);
                                                ptx::wgmma_wait<0>(out_);
                                              })
                  ? Owed::kRescale
                  : Owed::kNothing;
    });
  }

  /// All that a step may need beyond the plain case: a mask, options, or the seam between two tiles.
  ANYMASK_DEVICE void weigh_any_step(const ForwardStep& step, uint32_t n) {
    const ForwardStep::ForGroup own = step.groups[group_];
    const bool mixed = own.flags & ForwardStep::kMixed;
    uint32_t visible[kCells];
    factor_[0] = factor_[1] = 1;
    if (mixed || Config::kWithOptions) fetch_bits(step, own, visible);
    if (own.flags & ForwardStep::kEndsTile) end_rows(step.ended, factor_);

    ptx::wgmma_wait<1>(scores_);
    shared_.keys.release(n);
    if (own.flags & ForwardStep::kLast) shared_.queries.release(tile_++);
    if (Config::kWithOptions && !(own.flags & ForwardStep::kEnd)) apply_options(step, visible, scores_);
    if constexpr (Config::kFloat8) {
      const bool odd = own.flags & ForwardStep::kOddScale;
      if (odd) tile::scale_rows(scores_, {own.scale, own.scale});
      tile_scale_ = odd ? 1 : own.scale;
    }
    if (mixed) {
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) tile::keep<32>(scores_ + 32 * cell, visible[cell], -kInfinity);
    }
    weigh();
    if (own.flags & ForwardStep::kFirst) owed_ = Owed::kRestart;
    if constexpr (Config::kWithOptions) apply_dropout(step, weights_);
    if (own.flags & ForwardStep::kLast) shared_.queries.wait(tile_);
  }

  ANYMASK_DEVICE tile::CellShare<Major::kQuery> share(const ForwardStep& step, int cell) const {
    return {setting_, step.head, step.queries.tile * planning::kTileCells + group_, step.columns[cell],
            ptx::thread_in_warpgroup()};
  }

  ANYMASK_DEVICE void fetch_bits(const ForwardStep& step, const ForwardStep::ForGroup& own,
                                 uint32_t (&visible)[kCells]) const {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) visible[cell] = share(step, cell).visible(own.slots[cell]);
  }

  ANYMASK_DEVICE void apply_options(const ForwardStep& step, const uint32_t (&visible)[kCells],
                                    tile::Accumulator<kKeys>& scores) const {
    float unused[32];
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell)
      share(step, cell).apply_options(scores + 32 * cell, 0, visible[cell], unused);
  }

  ANYMASK_DEVICE void apply_dropout(const ForwardStep& step, tile::Packed<kKeys>& weights) const {
    if (!setting_.dropout) return;
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) tile::keep(weights + 16 * cell, share(step, cell).kept());
  }

  ANYMASK_DEVICE float scale() const {
    return Config::kFloat8 ? tile_scale_ : Config::kWithOptions ? 1 : setting_.scoring.scale;
  }

  ANYMASK_DEVICE void end_rows(const QueryTile& ended, float (&factor)[2]) {
    softmax_.finish(factor, scale(), setting_, params_.lse, ended.batch, ended.head,
                    ended.tile * planning::kTileCells + group_);
    softmax_.restart();
  }

  ANYMASK_DEVICE void store(const QueryTile& ended, const tile::Accumulator<Config::kValueDim>& out,
                            const float (&factor)[2]) const {
    const int row = warp_ * tile::kWarpRows;
#pragma unroll
    for (int column = 0; column < Config::kValueDim; column += Config::kStagedColumns) {
      wait_for_stores();
      store_rows<Config::kStagedColumns>({params_.out, ended.batch, ended.head, ended.tile * kQueryRows + row, column},
                                         shared_.out, row, 0, out + column / 2, factor);
    }
  }

  const ForwardParams& params_;
  const Setting& setting_;
  typename Config::Shared& shared_;
  int warp_, group_;
  uint32_t tile_ = 0;
  tile::Accumulator<kKeys> scores_;
  tile::Accumulator<Config::kValueDim> out_;
  tile::Packed<kKeys> weights_ = {};
  float factor_[2], tile_scale_;
  Owed owed_ = Owed::kNothing;
  ExponentTurns<Config::kValueDim == 64> exponents_;
  tile::Softmax<typename Config::Element> softmax_;
};

template <class Config>
struct ForwardKernel {
  using Params = ForwardParams;
  using Shared = typename Config::Shared;
  static constexpr int kProducerRegisters = 40;

  ANYMASK_DEVICE static void prepare(const Params& params, Shared& shared) {
    for (const HeadsMap* tensor : {&params.q, &params.k, &params.v, &params.out}) ptx::prefetch(tensor->map);
    shared.steps.init(1);
    shared.queries.init(kMathWarps);
    shared.keys.init(kMathWarps);
    shared.values.init(kMathWarps);
    for (ptx::Barrier& landed : shared.values_landed) landed.init(1);
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    if (warp == 0) ForwardScheduler<Config>(params, shared).run();
    if (warp == 1) load_queries_and_keys<Config>(params, shared);
    if (warp >= 2) load_values<Config>(params, shared, warp - 2);
  }

  ANYMASK_DEVICE static void compute(const Params& params, Shared& shared, int warp) {
    ForwardMath<Config>(params, shared, warp).run();
  }
};

}  // namespace anymask::hopper
