#pragma once

#include <cstdint>

#include "gpu/common/tile_fragment.cuh"
#include "plan/plan_view.h"

namespace anymask::tile {

/// A warp's walk across one or two lines of cells, which stops at each place where one of them is not empty. It goes
/// from the last to the first: the diagonal has the keys that every row sees, and often its largest scores.
template <Major kMajor, int kLines>
class TileIterator {
 public:
  struct Tile {
    int index;
    int refs[kLines];
  };

  ANYMASK_DEVICE TileIterator(const planning::PlanView& plan, int first_line) : plan_(plan), first_line_(first_line) {}

  ANYMASK_DEVICE void start(const Head& head, Range range) {
    left_ = range;
    look_ahead(head);
  }

  ANYMASK_DEVICE bool done() const { return pending_ == 0; }

  ANYMASK_DEVICE int next_index() const { return left_.end + highest_bit(pending_); }

  ANYMASK_DEVICE Tile next(const Head& head) {
    const int lane = highest_bit(pending_);
    Tile tile{next_index(), {}};
#pragma unroll
    for (int line = 0; line < kLines; ++line) tile.refs[line] = __shfl_sync(ptx::kAllLanes, refs_[line], lane);
    pending_ ^= 1U << lane;
    look_ahead(head);
    return tile;
  }

 private:
  /// Each lane looks up one of the next 32 places.
  ANYMASK_DEVICE void look_ahead(const Head& head) {
    while (pending_ == 0 && !left_.empty()) {
      const int first = (left_.end - 1) & ~31, index = first + ptx::lane();
      bool visited = false;
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        refs_[line] = left_.contains(index) ? mask_ref(head, first_line_ + line, index) : kEmptyRef;
        visited |= refs_[line] != kEmptyRef;
      }
      pending_ = __ballot_sync(ptx::kAllLanes, visited);
      left_.end = first;
      if (pending_ == 0 && plan_.is_planned()) skip_gap(head);
    }
  }

  /// Passes up to 1024 empty places at once.
  ANYMASK_DEVICE void skip_gap(const Head& head) {
    const uint32_t* visits = plan_.tile_index<kMajor>().visits_of(head.mask_head, first_line_ / kMaskTilesPerTile);
    const int word = left_.end / 32 - 1 - ptx::lane();
    const uint32_t found = __ballot_sync(ptx::kAllLanes, word >= 0 && visits[word] != 0);
    left_.end -= 32 * (found == 0 ? 32 : lowest_bit(found));
  }

  ANYMASK_DEVICE int mask_ref(const Head& head, int line, int index) const {
    const bool by_query = kMajor == Major::kQuery;
    return plan_.mask_ref(head.band, head.mask_head, by_query ? line : index, by_query ? index : line);
  }

  const planning::PlanView& plan_;
  int first_line_;
  Range left_;  // not yet looked up
  uint32_t pending_ = 0;
  int refs_[kLines];
};

/// A warp starts the bits of two cells, if they are stored, on their way to the warps that will apply them.
ANYMASK_DEVICE void prefetch_bits(const planning::PlanView& plan, const int (&refs)[2]) {
  const int lane = ptx::lane(), ref = refs[lane / 4 % 2];
  ptx::prefetch_if(plan.stored(ref) + 32 * (lane % 4), ref >= 0 && lane < 8);
}

}  // namespace anymask::tile
