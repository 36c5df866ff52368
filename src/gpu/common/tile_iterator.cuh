#pragma once

#include <cstdint>

#include "gpu/common/tile_fragment.cuh"
#include "plan/plan_view.h"

namespace anymask::tile {

/// A warp's walk across one or two lines of cells, which stops at each place where one of them is not empty. It goes
/// from the last to the first: the diagonal has the keys that every row sees, and often its largest scores.
template <Major kMajor, int kLines>
class Walk {
 public:
  struct Stop {
    int index;
    int slots[kLines];
  };

  ANYMASK_DEVICE Walk(const planning::PlanView& plan, int first_line) : plan_(plan), first_line_(first_line) {}

  ANYMASK_DEVICE void start(const Head& head, Range cells) {
    left_ = cells;
    look_ahead(head);
  }

  ANYMASK_DEVICE bool done() const { return pending_ == 0; }

  ANYMASK_DEVICE int next_index() const { return left_.end + highest_bit(pending_); }

  ANYMASK_DEVICE Stop next(const Head& head) {
    const int lane = highest_bit(pending_);
    Stop stop{next_index(), {}};
#pragma unroll
    for (int line = 0; line < kLines; ++line) stop.slots[line] = __shfl_sync(ptx::kAllLanes, slots_[line], lane);
    pending_ ^= 1U << lane;
    look_ahead(head);
    return stop;
  }

 private:
  /// Each lane looks up one of the next 32 places.
  ANYMASK_DEVICE void look_ahead(const Head& head) {
    while (pending_ == 0 && !left_.empty()) {
      const int first = (left_.end - 1) & ~31, index = first + ptx::lane();
      bool visited = false;
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        slots_[line] = left_.contains(index) ? slot(head, first_line_ + line, index) : planning::kEmptySlot;
        visited |= slots_[line] != planning::kEmptySlot;
      }
      pending_ = __ballot_sync(ptx::kAllLanes, visited);
      left_.end = first;
      if (pending_ == 0 && plan_.has_cells()) skip_gap(head);
    }
  }

  /// Passes up to 1024 empty places at once.
  ANYMASK_DEVICE void skip_gap(const Head& head) {
    const uint32_t* visits = plan_.side<kMajor>().visits_of(head.plane, first_line_ / planning::kTileCells);
    const int word = left_.end / 32 - 1 - ptx::lane();
    const uint32_t found = __ballot_sync(ptx::kAllLanes, word >= 0 && visits[word] != 0);
    left_.end -= 32 * (found == 0 ? 32 : lowest_bit(found));
  }

  ANYMASK_DEVICE int slot(const Head& head, int line, int index) const {
    const bool by_query = kMajor == Major::kQuery;
    return plan_.slot(head.band, head.plane, by_query ? line : index, by_query ? index : line);
  }

  const planning::PlanView& plan_;
  int first_line_;
  Range left_;  // not yet looked up
  uint32_t pending_ = 0;
  int slots_[kLines];
};

/// A warp starts the bits of two cells, if they are stored, on their way to the warps that will apply them.
ANYMASK_DEVICE void prefetch_bits(const planning::PlanView& plan, const int (&slots)[2]) {
  const int lane = ptx::lane(), slot = slots[lane / 4 % 2];
  ptx::prefetch_if(plan.stored(slot) + 32 * (lane % 4), slot >= 0 && lane < 8);
}

}  // namespace anymask::tile
