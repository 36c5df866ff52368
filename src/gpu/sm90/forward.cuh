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
// What bounds the speed is the length of one warp's path through a turn, so steps with no mask, no seam and no new
// maximum run in a loop of their own, which one vote closes.
//
// The stream never drains: the first product of a tile runs beside the last of the tile before. The first turn has no
// P V and the last has no Q Kᵀ; both multiply stale data and ignore the result, so that there is just one loop.
//
// Two variants follow a mask more closely (variants.h): one has a single math warpgroup, and in the other each
// warpgroup skips its own empty cells.
//
// At head dim 128 a math thread holds S (64 registers), O (64) and P (32), and shared memory holds
// two stages each of Q, K and V and one of O, 32 KB apiece.
#pragma once

#include "gpu/sm90/forward_producer.cuh"
#include "gpu/sm90/forward_state.cuh"
#include "gpu/tile/softmax.cuh"

namespace anymask::hopper {

/// A math warp shares its scheduler, and so its unit for exponentials, with one warp of the other warpgroup. Where
/// exponentials take as long as products, the two must take turns at them, or they fall into step and overlap nothing.
template <bool kNeeded>
class ExponentTurns {
 public:
  ANYMASK_DEVICE explicit ExponentTurns(int warp) : baton_(kFirstBarrier + warp, kFirstBarrier + (warp ^ 4)) {
    if (kNeeded && warp >= 4) baton_.pass();
  }

  /// No work on the scores is begun before the turn is.
  template <int kCount>
  ANYMASK_DEVICE void begin(float (&scores)[kCount]) const {
    if constexpr (kNeeded) baton_.take(), ptx::pin(scores);
  }

  /// The turn does not end before `zero` has been worked out.
  ANYMASK_DEVICE void end(int zero = 0) const {
    if constexpr (kNeeded) baton_.pass(zero);
  }

 private:
  static constexpr int kFirstBarrier = 2;
  ptx::Baton baton_;
};

template <class Config>
class ForwardMath {
 public:
  ANYMASK_DEVICE ForwardMath(const ForwardParams& params, typename Config::Shared& shared, int warp)
      : params_(params),
        setting_(params.setting),
        shared_(shared),
        warp_(warp),
        exponents_(warp),
        softmax_(params.zero) {}

  ANYMASK_DEVICE void run() {
    shared_.queries.wait(0);
    if constexpr (Config::kSkipsCells) next_flags_ = own(n_).flags;
    for (int flags = 0; !(flags & ForwardStep::kEnd);) {
      shared_.keys.wait(n_);
      if constexpr (Config::kSkipsCells) {
        skipping_turn(flags = next_flags_);
      } else {
        flags = whole_turns();
      }
      ptx::wgmma_wait<0>(out_);
      ++n_;
      if (ANYMASK_RARELY(owed_ != Owed::kNothing)) {
        if (owed_ == Owed::kRescale) tile::scale_rows(out_, factor_);
        if (flags & ForwardStep::kEndsTile) store(shared_.step(n_ - 1).ended);
      }
    }
    wait_for_stores();
  }

 private:
  static constexpr int kCells = Config::kStepCells, kKeys = Config::kStepKeys;
  using Scores = tile::Accumulator<kKeys>;
  using Visible = uint32_t[kCells];

  /// The exponentials that are worked out while P V still runs.
  static constexpr int kEarly = (Config::kValueDim == 64 ? 8 : 16) * kCells;

  /// Exponentials are paced where one warp's path through them is the bound.
  static constexpr bool kPaced = Config::kValueDim <= 128 && Config::kGroups == 2 && !Config::kWithOptions;
  static constexpr int kPace = !kPaced ? 0 : Config::kValueDim == 64 ? 12 : 8;

  /// Whether plain turns come in runs that are long enough to pay for a loop of their own.
  static constexpr bool kLoops = Config::kGroups == 2;

  /// What must be done to O before the next P V.
  enum class Owed { kNothing, kRescale, kRestart };

  /// Plain turns, for as long as the weights fit and the next keys are there, and then perhaps one other turn. Gives
  /// the flags of the last. Whatever comes between a turn's two products leaves the tensor cores idle.
  ANYMASK_DEVICE int whole_turns() {
    Scores scores;
    float2 offsets = softmax_.offsets(scale_in_bits()), added{0, 0};
    ptx::pin(offsets.x), ptx::pin(offsets.y);
    int flags = own(n_).flags;
    bool has_next;
    const auto midway = [&](const tile::Latest& early) {
      wait_for_output(early);
      has_next = shared_.keys.is_full(++n_);
      flags = own(n_).flags;  // stale unless `has_next`
    };
    do {
      start_scores(scores, 0);
      shared_.values.wait(n_);
      start_output<kCells>(0);
      factor_[0] = factor_[1] = 1;
      softmax_.add(added);
      if (ANYMASK_RARELY(Config::kWithOptions || flags != 0 || !softmax_.settled())) {
        weigh_any_step(scores, flags);
        return flags;
      }
      ptx::wgmma_wait<1>(scores);
      release_keys(0);
      if constexpr (!kLoops) {
        weigh<kKeys / 2>(scores, true, planning::kAllVisible);
        return 0;
      }
      owed_ = Owed::kNothing;
      exponents_.begin(scores);
      added = softmax_.template try_to_weigh<kEarly>(scores, weights_, scale_in_bits(), offsets, midway);
      exponents_.end(weights_[std::size(weights_) * 7 / 8] & params_.zero);
    } while (softmax_.all_fit(added, has_next));
    --n_;
    if (!softmax_.all_fit(added)) {
      added = softmax_.template weigh_again<kKeys / 2>(scores, true, weights_, factor_, scale_in_bits());
      owed_ = Owed::kRescale;
    }
    softmax_.add(added);
    return 0;
  }

  /// All that a step may need beyond the plain case: a mask, options, or the seam between two tiles.
  ANYMASK_DEVICE void weigh_any_step(Scores& scores, int flags) {
    const ForwardStep::ForGroup group = own(n_);
    Visible visible;
    fetch_bits(visible, group);
    if (flags & ForwardStep::kEndsTile) end_rows(step().ended);

    ptx::wgmma_wait<1>(scores);
    release_keys(flags);
    if (Config::kWithOptions && !(flags & ForwardStep::kEnd)) apply_options(scores, visible);
    if constexpr (Config::kFloat8) {
      const bool odd = flags & ForwardStep::kOddScale;
      if (odd) tile::scale_rows(scores, {group.scale, group.scale});
      tile_scale_ = odd ? 1 : group.scale;
    }
    hide(scores, visible, flags);
    weigh<kKeys / 2>(scores, true, visible[0] | visible[kCells - 1]);
    if constexpr (Config::kWithOptions) apply_dropout();
    end_step(flags);
  }

  /// A turn that leaves out the warpgroup's empty cells. If one of the two remains, it takes the front of S and P.
  ANYMASK_DEVICE void skipping_turn(int flags) {
    const int skips = flags >> ForwardStep::kSkips & 3;
    if (skips == 3) return idle_turn(flags);
    const ForwardStep::ForGroup group = own(n_);
    Scores scores;
    Visible visible;
    if (skips == 0) {
      start_scores(scores, 0);
      fetch_bits(visible, group);
      start_output_left_by(flags);
      ptx::wgmma_wait<1>(scores);
      release_keys(flags);
      hide(scores, visible, flags);
    } else {
      tile::Accumulator<kCell> front;
      start_scores(front, skips & 1);
      visible[0] = visible[1] = share(skips & 1).visible(group.slots[0]);
      start_output_left_by(flags);
      ptx::wgmma_wait<1>(front);
      release_keys(flags);
      // Even a full cell goes through the mask: were this a mere copy, ptxas would serialise the products.
#pragma unroll
      for (int n = 0; n < 32; ++n) scores[n] = front[n];
      tile::keep<32>(scores, visible[0], -kInfinity);
    }
    factor_[0] = factor_[1] = 1;
    if (flags & ForwardStep::kEndsTile) end_rows(step().ended);
    weigh<32>(scores, skips == 0, visible[0] | visible[1]);
    end_step(flags);
  }

  /// The step's cells are all for the other warpgroup.
  ANYMASK_DEVICE void idle_turn(int flags) {
    release_keys(flags);
    start_output_left_by(flags);
    release_values();
    owed_ = Owed::kNothing;
    end_step(flags);
  }

  ANYMASK_DEVICE void end_step(int flags) {
    if (flags & ForwardStep::kFirst) owed_ = Owed::kRestart;
    if (flags & ForwardStep::kLast) shared_.queries.wait(tile_);
  }

  // The two products, from the cell `first` of a step on.

  template <int kCount>
  ANYMASK_DEVICE void start_scores(float (&scores)[kCount], int first) {
    tile::start_product<Config::kDim>(scores, tile::k_major(shared_.q[shared_.queries.stage(tile_)], group() * kCell),
                                      tile::k_major(shared_.k[shared_.keys.stage(n_)], first * kCell), false);
  }

  template <int kCount>
  ANYMASK_DEVICE void start_output(int first) {
    const auto values = tile::mn_major(shared_.v[shared_.values.stage(n_)], 0, first * kCell);
    tile::start_product<kCount * kCell>(out_, weights_, values, owed_ != Owed::kRestart);
  }

  /// If the step before left no P, this waits for S, which would otherwise be taken for the product before the last.
  ANYMASK_DEVICE void start_output_left_by(int flags) {
    const int skipped = flags >> ForwardStep::kSkipped;
    shared_.values.wait(n_);
    if (skipped == 0) {
      start_output<2>(0);
    } else if ((skipped + 1 & 2) != 0) {
      start_output<1>(skipped & 1);
    } else {
      ptx::wgmma_wait<0>();
    }
  }

  ANYMASK_DEVICE void release_keys(int flags) {
    shared_.keys.release(n_);
    if (flags & ForwardStep::kLast) shared_.queries.release(tile_++);
    if constexpr (Config::kSkipsCells) next_flags_ = own(n_ + 1).flags;
  }

  ANYMASK_DEVICE void release_values() {
    ptx::wgmma_wait<0>(out_);
    shared_.values.release(n_);
  }

  ANYMASK_DEVICE void wait_for_output(const tile::Latest& early) {
    ptx::finish<tile::Latest::kCount>(early.values, params_.zero);
    release_values();
  }

  // From S to P.

  /// Two cells' loads start together, and one branch passes over the bits that must be computed.
  ANYMASK_DEVICE void fetch_bits(Visible& visible, const ForwardStep::ForGroup& group) const {
    if constexpr (kCells == 1) {
      visible[0] = share(0).visible(group.slots[0]);
    } else {
      visible[0] = share(0).stored(group.slots[0]), visible[1] = share(1).stored(group.slots[1]);
      if (lesser(group.slots[0], group.slots[1]) > planning::kUnstoredSlot) return;
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        if (group.slots[cell] <= planning::kUnstoredSlot) visible[cell] = share(cell).computed(group.slots[cell]);
      }
    }
  }

  ANYMASK_DEVICE void apply_options(Scores& scores, const Visible& visible) const {
    float unused[32];
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) share(cell).apply_options(scores + 32 * cell, 0, visible[cell], unused);
  }

  ANYMASK_DEVICE static void hide(Scores& scores, const Visible& visible, int flags) {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      if (flags & ForwardStep::kMixed << cell) tile::keep<32>(scores + 32 * cell, visible[cell], -kInfinity);
    }
  }

  template <int kFront>
  ANYMASK_DEVICE void weigh(Scores& scores, bool whole, uint32_t visible) {
    const auto midway = [&](const tile::Latest& early) { wait_for_output(early); };
    exponents_.begin(scores);
    const bool shrinks =
        softmax_.template weigh<kEarly, kFront>(scores, whole, visible, weights_, factor_, scale_in_bits(), midway);
    owed_ = shrinks ? Owed::kRescale : Owed::kNothing;
    exponents_.end();
  }

  ANYMASK_DEVICE void apply_dropout() {
    if (!setting_.dropout) return;
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) tile::keep(weights_ + 16 * cell, share(cell).kept());
  }

  // The end of a tile.

  ANYMASK_DEVICE void end_rows(const QueryTile& ended) {
    softmax_.finish(factor_, scale(), setting_, params_.lse, ended.batch, ended.head, ended.row + group());
    softmax_.restart();
  }

  ANYMASK_DEVICE void store(const QueryTile& ended) const {
    const int row = warp_ * tile::kWarpRows;
#pragma unroll
    for (int column = 0; column < Config::kValueDim; column += Config::kStagedColumns) {
      wait_for_stores();
      tile::write_scaled_rows<Config::kStagedColumns>(shared_.out, row, 0, out_ + column / 2, factor_);
      const Destination to{params_.out, ended.batch, ended.head, ended.row * kCell + row, column};
      start_stores([&] { send_rows<Config::kStagedColumns>(to, shared_.out, row, 0); });
    }
  }

  ANYMASK_DEVICE int group() const { return Config::kGroups == 1 ? 0 : warp_ / kGroupWarps; }
  ANYMASK_DEVICE const ForwardStep& step() const { return shared_.step(n_); }
  ANYMASK_DEVICE const ForwardStep::ForGroup& own(uint32_t n) const { return shared_.step(n).groups[group()]; }

  ANYMASK_DEVICE tile::CellShare<Major::kQuery> share(int cell) const {
    return {setting_, step().head, step().queries.row + group(), step().columns[cell], ptx::thread_in_warpgroup()};
  }

  ANYMASK_DEVICE float scale() const {
    return Config::kFloat8 ? tile_scale_ : Config::kWithOptions ? 1 : setting_.scoring.scale;
  }

  ANYMASK_DEVICE float scale_in_bits() const {
    return Config::kFloat8 || Config::kWithOptions ? scale() * kLog2E : params_.scale_in_bits;
  }

  const ForwardParams& params_;
  const Setting& setting_;
  typename Config::Shared& shared_;
  int warp_;
  uint32_t tile_ = 0, n_ = 0;
  /// Where cells are skipped, the flags decide how a turn begins, so they are read in the turn before.
  int next_flags_;
  tile::Accumulator<Config::kValueDim> out_;
  tile::Packed<kKeys> weights_ = {};
  float factor_[2], tile_scale_;
  Owed owed_ = Owed::kNothing;
  ExponentTurns<Config::kValueDim == 64 && Config::kGroups == 2> exponents_;
  tile::Softmax<typename Config::Element, kPace> softmax_;
};

template <class Config>
struct ForwardKernel {
  using Params = ForwardParams;
  using Shared = typename Config::Shared;
  static constexpr BlockShape kBlock = Config::kBlock;

  ANYMASK_DEVICE static void prepare(const Params& params, Shared& shared) {
    for (const HeadsMap* tensor : {&params.q, &params.k, &params.v, &params.out}) ptx::prefetch(tensor->map);
    shared.steps.init(1);
    shared.queries.init(kBlock.math_warps());
    shared.keys.init(kBlock.math_warps(), Config::kSkipsCells ? 2 : 1);
    shared.values.init(kBlock.math_warps());
    for (ptx::Barrier& landed : shared.values_landed) landed.init(1);
    shared.tickets_open.init(1);
  }

  ANYMASK_DEVICE static void produce(const Params& params, Shared& shared, int warp) {
    // A warp's number decides which quarter of the multiprocessor it runs on, and neighbours' schedulers should differ.
    if constexpr (kBlock.neighbours > 1) warp = (warp + blockIdx.x * kBlock.neighbours / gridDim.x) % kGroupWarps;
    if (warp == 0) ForwardScheduler<Config>(params, shared).run();
    if (warp == 1) load_queries_and_keys<Config>(params, shared);
    if (warp >= 2) load_values<Config>(params, shared, warp - 2);
  }

  ANYMASK_DEVICE static void compute(const Params& params, Shared& shared, int warp) {
    ForwardMath<Config>(params, shared, warp).run();
  }
};

}  // namespace anymask::hopper
