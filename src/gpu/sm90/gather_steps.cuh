// How the producers of the gather kernels read a union. An iteration takes `kSteps` steps. A producer warp runs alone,
// at some six cycles to an instruction, so these are written to take few, and never to wait for a load.
#pragma once

#include "gpu/common/gather.cuh"
#include "gpu/sm90/cta.cuh"

namespace anymask::sm90 {

/// What a producer thread knows of an iteration. It speaks for one row of the Q tile, and for one of the keys.
template <int kSteps>
struct GatheredSteps {
  /// A warp has a quarter of the keys.
  static constexpr int kWarpKeys = kSteps * kMaskTile / kWarpgroupWarps;

  int steps[kSteps];
  gather::KeyBits bits[kSteps];
  /// A byte for each consumer warpgroup.
  uint32_t states[kSteps];
  int key;

  ANYMASK_DEVICE static int key_row(int warp) { return warp * kWarpKeys + ptx::lane() % kWarpKeys; }
  ANYMASK_DEVICE bool are_full() const { return states[0] == kFull * 0x0101 && states[kSteps - 1] == states[0]; }
  ANYMASK_DEVICE TileState state(int n, int warpgroup) const { return TileState(states[n] >> 8 * warpgroup & 3); }
};

/// A union of keys. Each iteration is read during the one before.
template <int kRows, int kSteps>
class StepsOfKeys {
 public:
  static constexpr bool kAreTiles = false;
  using Steps = GatheredSteps<kSteps>;

  ANYMASK_DEVICE StepsOfKeys(const gather::Params& call, const gather::WorkTile& work, int warp)
      : keys_(call.unions.keys_of(work.index) + Steps::key_row(warp) % kMaskTile),
        words_(
            &call.unions.word(work.index, call.token(work, work.rows.begin + ptx::thread_in_warpgroup() % kRows), 0)),
        step_stride_(call.unions.step_stride),
        left_(work.steps),
        own_(warp * kSteps / kWarpgroupWarps),
        states_(call.unions.states != nullptr ? call.unions.states_of(work.index) : nullptr),
        has_states_(work.rows.size() > kMaskTile ? 0x0303 : 0x03) {
    read();
  }

  ANYMASK_DEVICE Steps next() {
    Steps now = next_;
#pragma unroll
    for (int n = 0; n < kSteps; ++n)
      now.steps[n] = step(n), now.states[n] = exists(n) ? next_.states[n] & has_states_ : kEmpty;
    left_.end -= kSteps;
    read();
    return now;
  }

 private:
  ANYMASK_DEVICE int step(int n) const { return left_.end - 1 - n; }
  ANYMASK_DEVICE bool exists(int n) const { return step(n) >= left_.begin; }

  ANYMASK_DEVICE void read() {
#pragma unroll
    for (int n = 0; n < kSteps; ++n) {
      next_.bits[n] = ptx::load_if(words_ + step(n) * step_stride_, exists(n), gather::KeyBits{0});
      next_.states[n] = ptx::load_if(states_ + step(n), exists(n) && states_ != nullptr, uint16_t{kPartial * 0x0101});
    }
    next_.key = ptx::load_if(keys_ + step(own_) * kMaskTile, exists(own_), gather::kNoKey);
  }

  const int* keys_;
  const gather::KeyBits* words_;
  const int& step_stride_;
  Range left_;
  /// Which of an iteration's steps has this warp's keys.
  int own_;
  const uint16_t* states_;
  uint32_t has_states_;
  Steps next_;
};

/// A union of mask tiles. Each lane reads one of 32 steps. An iteration costs a warpgroup nearly as much with one mask
/// tile as with two, so those that the same warpgroups see go together; and the warpgroups take turns to sit one out.
template <int kRows, int kSteps>
class StepsOfTiles {
 public:
  static constexpr bool kAreTiles = true;
  using Steps = GatheredSteps<kSteps>;

  ANYMASK_DEVICE StepsOfTiles(const gather::Params& call, const gather::WorkTile& work, int warp)
      : unions_(call.unions),
        index_(work.index),
        token_(call.token(work, work.rows.begin + ptx::thread_in_warpgroup() % kRows)),
        key_row_(Steps::key_row(warp)),
        left_(work.steps),
        valid_(call.unions.unions[work.index].valid),
        has_states_(work.rows.size() > kMaskTile ? 0x0303 : 0x03) {
    read();
  }

  ANYMASK_DEVICE Steps next() {
    if (ANYMASK_RARELY(unread_ == 0)) left_.end -= 32, read();
    Steps now;
    int column = 0;
    uint32_t wanted = kSteps > 1 ? or_else(was_first_ ? only_second_ : only_first_, unread_) : unread_;
#pragma unroll
    for (int n = 0; n < kSteps; ++n) {
      const uint32_t bit = wanted & (0 - wanted);
      const int lane = count_bits(bit - 1);
      const auto of_step = [&](auto value) { return __shfl_sync(ptx::kAllLanes, value, lane); };
      const int own_column = of_step(column_);
      const uint32_t marks = of_step(marks_) & (bit != 0 ? ~0U : 0);
      const bool is_listed = (of_step(listed_) >> token_ % kWordBits & 1) != 0 && bit != 0;
      now.steps[n] = left_.end - 1 - lane, now.states[n] = marks & has_states_;
      now.bits[n] = is_listed ? ~gather::KeyBits{0} : 0;
      if (ANYMASK_RARELY(marks >= kIsCut)) now.bits[n] = unions_.unions[index_].cut_bits(own_column, token_, is_listed);
      if (n == key_row_ / kMaskTile) column = bit != 0 ? own_column : -1;
      unread_ &= ~bit;
      if (n == 0) wanted = partners_of(bit);
    }
    const int key = column * kMaskTile + key_row_ % kMaskTile;
    now.key = valid_.contains(key) ? key : gather::kNoKey;
    return now;
  }

 private:
  static constexpr uint32_t kIsCut = 1 << 16;

  ANYMASK_DEVICE void read() {
    const int step = left_.end - 1 - ptx::lane();
    const gather::UnitedTile& tile = unions_.tile(index_, max(step, 0));
    // The 32 rows of a warp have their tokens in one word.
    column_ = tile.column, listed_ = tile.listed.words[token_ / kWordBits];
    marks_ = tile.states[0] | tile.states[1] << 8 | (tile.is_cut ? kIsCut : 0);
    unread_ = __ballot_sync(ptx::kAllLanes, step >= left_.begin);
    only_first_ = __ballot_sync(ptx::kAllLanes, tile.states[1] == kEmpty);
    only_second_ = __ballot_sync(ptx::kAllLanes, tile.states[0] == kEmpty);
    ptx::prefetch_if(&tile - 32, step - 32 >= left_.begin);
  }

  /// The steps that would best go with this one.
  ANYMASK_DEVICE uint32_t partners_of(uint32_t bit) {
    const uint32_t single = only_first_ | only_second_;
    was_first_ = (bit & only_first_) != 0;
    return or_else(was_first_ ? only_first_ : (bit & single) != 0 ? only_second_ : ~single, or_else(single, unread_));
  }

  /// Those of `some` that are unread, if there are any.
  ANYMASK_DEVICE uint32_t or_else(uint32_t some, uint32_t others) const {
    return (some & unread_) != 0 ? some & unread_ : others;
  }

  const gather::Unions& unions_;
  int index_, token_, key_row_;
  Range left_, valid_;
  uint32_t has_states_;
  /// Whether the last iteration was for the first warpgroup alone.
  bool was_first_ = false;
  /// Of the lane's step.
  int column_;
  uint32_t listed_, marks_;
  /// A bit for each lane.
  uint32_t unread_, only_first_, only_second_;
};

/// Calls `produce.template operator()<Cursor>()` with the one of these that reads the call's unions.
template <int kRows, int kSteps, class Produce>
ANYMASK_DEVICE void with_steps(const gather::Params& call, Produce produce) {
  call.unions.tiles != nullptr ? produce.template operator()<StepsOfTiles<kRows, kSteps>>()
                               : produce.template operator()<StepsOfKeys<kRows, kSteps>>();
  ptx::cp_async_commit(), ptx::cp_async_wait<0>();
}

}  // namespace anymask::sm90
