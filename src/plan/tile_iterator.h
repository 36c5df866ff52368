// The one way in which kernels find the mask tiles that are not empty, under a band or a plan, on every back end.
#pragma once

#include "plan/plan_view.h"

#ifdef __CUDACC__
#include "gpu/ptx/basics.cuh"
#endif

namespace anymask::planning {

/// Crosses one or two rows of mask tiles (columns, if KV-major), and yields each place where one of them is not empty.
/// It goes from last to first: the diagonal has keys that every row sees, and often the row's maximum.
///
/// On a GPU a whole warp iterates, each lane looks up one of the next 32 places, and what it yields is warp-uniform.
template <Major kMajor, int kLines = 1>
class TileIterator {
 public:
  struct Tile {
    int index;
    MaskRef refs[kLines];
  };

  ANYMASK_HD TileIterator(const PlanView& plan, int first_line) : plan_(plan), first_line_(first_line) {}
  /// Starts at once, on all that the band reaches.
  ANYMASK_HD TileIterator(const PlanView& plan, int first_line, const HeadMask& head) : TileIterator(plan, first_line) {
    start(head, head.band.tiles_across<kMajor>(first_line, kLines));
  }

  /// `head` is passed to each call, and not kept, since a producer warp has no registers for a second copy.
  ANYMASK_HD void start(const HeadMask& head, Range across) { left_ = across, look_ahead(head); }
  ANYMASK_HD bool done() const { return pending_ == 0; }
  ANYMASK_HD int next_index() const { return left_.end + highest_bit(pending_); }

  ANYMASK_HD Tile next(const HeadMask& head) { return take(head, highest_bit(pending_)); }

  /// Out of order, if a place nearby is empty in one line, and so has work for just the other.
  ANYMASK_HD Tile next_without(const HeadMask& head, int line) {
    const uint32_t wanted = pending_ & ballot((line == 0 ? refs_[0] : refs_[kLines - 1]) == kEmptyRef);
    return take(head, highest_bit(wanted != 0 ? wanted : pending_));
  }

 private:
  ANYMASK_HD Tile take(const HeadMask& head, int owner) {
    Tile tile{left_.end + owner, {}};
    ANYMASK_UNROLL
    for (int line = 0; line < kLines; ++line) tile.refs[line] = shuffle(refs_[line], owner);
    pending_ ^= 1U << owner;
    look_ahead(head);
    return tile;
  }

#ifdef __CUDA_ARCH__
  static constexpr int kLanes = 32;
  ANYMASK_HD static int lane() { return ptx::lane(); }
  ANYMASK_HD static uint32_t ballot(bool vote) { return __ballot_sync(ptx::kAllLanes, vote); }
  ANYMASK_HD static int shuffle(int value, int from) { return __shfl_sync(ptx::kAllLanes, value, from); }
#else
  static constexpr int kLanes = 1;
  ANYMASK_HD static int lane() { return 0; }
  ANYMASK_HD static uint32_t ballot(bool vote) { return vote ? 1 : 0; }
  ANYMASK_HD static int shuffle(int value, int /*from*/) { return value; }
#endif

  ANYMASK_HD void look_ahead(const HeadMask& head) {
    while (pending_ == 0 && !left_.empty()) {
      const int first = (left_.end - 1) & -kLanes, index = first + lane();
      bool visited = false;
      ANYMASK_UNROLL
      for (int n = 0; n < kLines; ++n) {
        const int line = first_line_ + n, row = kMajor == Major::kQuery ? line : index;
        refs_[n] =
            left_.contains(index) ? plan_.mask_ref(head, row, kMajor == Major::kQuery ? index : line) : kEmptyRef;
        visited |= refs_[n] != kEmptyRef;
      }
      pending_ = ballot(visited);
      left_.end = first;
      if (pending_ == 0 && plan_.is_planned() && first % kSupertile == 0) skip_gap(head);
    }
  }

  /// Each lane looks at a supertile, so a warp passes up to 1024 empty places at once.
  ANYMASK_HD void skip_gap(const HeadMask& head) {
    for (uint32_t found = 0; found == 0 && !left_.empty();) {
      const int along = first_line_ / kSupertile, across = left_.end / kSupertile - 1 - lane();
      found = ballot(across >= 0 && (kMajor == Major::kQuery ? plan_.map.visits(head.mask_head, along, across)
                                                             : plan_.map.visits(head.mask_head, across, along)));
      left_.end -= kSupertile * (found == 0 ? kLanes : lowest_bit(found));
    }
  }

  const PlanView& plan_;
  int first_line_;
  Range left_;            // not yet looked up
  uint32_t pending_ = 0;  // the lanes whose place is still to be yielded
  MaskRef refs_[kLines];
};

}  // namespace anymask::planning
