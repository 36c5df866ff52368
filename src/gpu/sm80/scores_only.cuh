// What the kernels that need S but no V have in common. A CTA of four warps takes one mask tile at a time.
#pragma once

#include "gpu/sm80/cta.cuh"

namespace anymask::sm80 {

/// A mask tile's Q and K in shared memory. With Major::kKey the scores are transposed.
template <class Element, Major kMajor>
struct ScoreOperands {
  static constexpr int kThreads = 128;
  using Slab = tile::SharedTile<Element, kMaskTile, kMaskTile>;

  /// There is one for each 64 columns of the head dim.
  struct Stage {
    Slab sides[2];
  } first_stage;

  static int bytes(const Tensor& k) { return bytes_with<ScoreOperands>(ceil_div(k.shape[3], kMaskTile)); }

  /// Starts loading the queries or the keys of one mask tile, in the plan's order of tokens.
  template <Major kSide>
  ANYMASK_DEVICE void load(const AsyncTensor& tensor, const planning::PlanView& plan, int batch, int head, int index) {
    const int place = index * kMaskTile + warp_row() + ptx::lane() % kWarpRows;
    const std::byte* row = place < tensor.length ? tensor.at(batch, head, plan.permutation.token(place)) : nullptr;
    for (int byte = 0; byte < tensor.row_bytes; byte += Slab::kRowBytes) {
      tensor.from_byte(byte).template gather<kWarpRows>(stage(byte).sides[kSide == kMajor ? 0 : 1], warp_row(),
                                                        row == nullptr ? nullptr : row + byte);
    }
  }

  /// Waits for the loads, and gives a thread's modified and masked scores. The next loads may start after it.
  ANYMASK_DEVICE void compute(tile::Accumulator<kMaskTile> (&scores)[1], const gpu::TileFragment<kMajor>& fragment,
                              MaskRef ref, int row_bytes) {
    const uint32_t visible = fragment.visible(ref);
    wait_for_tiles();
    tile::clear(scores[0]);
    for (int byte = 0; byte < row_bytes; byte += Slab::kRowBytes) {
      tile::warp_gemm<kMaskTile>(scores, tile::operand_a(stage(byte).sides[0], warp_row()),
                                 tile::operand_b(stage(byte).sides[1]));
    }
    __syncthreads();
    fragment.template modify<RuntimeScoreMod>(scores[0], visible);
    tile::apply_mask<32>(scores[0], visible, -kInfinity);
  }

 private:
  ANYMASK_DEVICE static int warp_row() { return ptx::thread_index() / 32 * kWarpRows; }
  ANYMASK_DEVICE Stage& stage(int byte) { return (&first_stage)[byte / Slab::kRowBytes]; }
};

}  // namespace anymask::sm80
