// The iterations of forward_consumer.cuh in which each warpgroup skips its own empty mask tiles. They are for
// gathered tiles, of which the two halves of a Q tile often see different ones, and have no tight loop.
#pragma once

#include "gpu/sm90/forward_consumer.cuh"

namespace anymask::sm90 {

/// If one of the two mask tiles remains, it takes the front of S and P.
template <class Config>
ANYMASK_DEVICE void ForwardConsumer<Config>::skipping_iteration(int flags) {
  const int skips = flags >> ForwardIteration::kSkips & 3;
  if (skips == 3) return idle_iteration(flags);
  const ForwardIteration::ForWarpgroup warpgroup = own(count_);
  Scores scores;
  Visible visible;
  if (skips == 0) {
    issue_qk_gemm(scores, 0);
    fetch_bits(visible, warpgroup);
    issue_pending_pv_gemm(flags);
    ptx::wgmma_wait<1>(scores);
    release_keys(flags);
    mask_scores(scores, visible, flags);
  } else {
    tile::Accumulator<kMaskTile> front;
    issue_qk_gemm(front, skips & 1);
    visible[0] = visible[1] = bits_of(skips & 1, warpgroup.refs[0]);
    issue_pending_pv_gemm(flags);
    ptx::wgmma_wait<1>(front);
    release_keys(flags);
    // Even a full tile is masked: were this a mere copy, ptxas would serialise the wgmmas.
#pragma unroll
    for (int n = 0; n < 32; ++n) scores[n] = front[n];
    tile::apply_mask<32>(scores, visible[0], -kInfinity);
  }
  rescale_[0] = rescale_[1] = 1;
  if (flags & ForwardIteration::kEndsTile) finish_rows(iteration().ended);
  softmax_step<32>(scores, skips == 0, visible[0] | visible[1]);
  end_iteration(flags);
}

/// Only the other warpgroup sees this iteration's keys.
template <class Config>
ANYMASK_DEVICE void ForwardConsumer<Config>::idle_iteration(int flags) {
  release_keys(flags);
  issue_pending_pv_gemm(flags);
  release_values();
  rescale_[0] = rescale_[1] = 1;
  pending_ = Pending::kNothing;
  end_iteration(flags);
}

/// If the previous iteration skipped both mask tiles, there is no PV GEMM to issue. The caller's `wgmma_wait<1>`
/// would then return with the QK GEMM still in flight, so wait for it here.
template <class Config>
ANYMASK_DEVICE void ForwardConsumer<Config>::issue_pending_pv_gemm(int flags) {
  const int skipped = flags >> ForwardIteration::kSkipped;
  shared_.values.wait(count_);
  if (skipped == 0) {
    issue_pv_gemm<2>(0);
  } else if ((skipped + 1 & 2) != 0) {
    issue_pv_gemm<1>(skipped & 1);
  } else {
    ptx::wgmma_wait<0>();
  }
}

}  // namespace anymask::sm90
