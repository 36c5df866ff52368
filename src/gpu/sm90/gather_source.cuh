// What the producers of the gather kernels have in common. All four warps do the same: each loads a quarter of every
// tile, and finds the mask bits of 32 rows. Work tiles are dealt to the CTAs in turn, so each side of a pipeline knows
// the next one, and can look it up early.
#pragma once

#include "gpu/common/gather.cuh"
#include "gpu/sm90/cta.cuh"

namespace anymask::sm90 {

/// Calls `visit(index, work)` for each of the CTA's work tiles that has rows.
template <class Visit>
ANYMASK_DEVICE void for_each_work_tile(const gather::Args& args, Visit visit) {
#pragma unroll 1
  for (int index = blockIdx.x; index < args.schedule.count(); index += gridDim.x) {
    const gather::WorkTile work = args.schedule.at(args.call, index);
    if (!work.rows.empty()) visit(index, work);
    __syncwarp();
  }
}

/// Tensor maps of K and V, for unions of mask tiles in a cache that has no pages. A box is one warp's rows.
struct KvMaps {
  bool exist;
  TmaTensor k, v;

  KvMaps(const gather::Inputs& inputs, int tile_rows)
      : exist(inputs.call.unions.tiles != nullptr && !inputs.call.pages.table) {
    if (exist)
      k = TmaTensor(inputs.k, tile_rows / kWarpgroupWarps), v = TmaTensor(inputs.v, tile_rows / kWarpgroupWarps);
  }
};

/// A warp's quarter of the keys of one iteration, which takes `kSteps` steps. Each lane has looked up one.
template <int kSteps>
class GatheredSource {
 public:
  static constexpr int kRows = kSteps * kMaskTile / kWarpgroupWarps;

  GatheredSource() = default;

  ANYMASK_DEVICE GatheredSource(const gather::Args& args, const gather::WorkTile& work, int iteration, int warp)
      : kv_head_(work.kv_head) {
    const int row = warp * kRows + ptx::lane() % kRows;
    key_ = args.call.unions.key(work.index, work.step(kSteps * iteration + row / kMaskTile), row % kMaskTile);
    slot_ = args.call.slot(work, key_);
  }

  ANYMASK_DEVICE int key() const { return key_; }

  /// Starts loading a tile with the tensor's columns from `kFirstColumn` on.
  template <int kFirstColumn = 0, class Tile>
  ANYMASK_DEVICE void load(Tile& tile, const gpu::AsyncTensor& tensor, int warp, ptx::Mbarrier& full) const {
    const std::byte* row = slot_.exists() ? tensor.at(slot_.page, kv_head_, slot_.row) + 2 * kFirstColumn : nullptr;
    tensor.from_byte(2 * kFirstColumn).template gather<kRows>(tile, warp * kRows, row);
    full.track_cp_async();
  }

  /// The same by TMA, where all of the warp's keys are there.
  template <class Tile>
  ANYMASK_DEVICE void load(Tile& tile, const gpu::AsyncTensor& tensor, bool has_map, const TmaTensor& map, int warp,
                           ptx::Mbarrier& full) const {
    if (!has_map || !__all_sync(ptx::kAllLanes, slot_.exists())) return load(tile, tensor, warp, full);
    if (!ptx::elect_one()) return;
    full.expect_tx(sizeof(Tile) / kWarpgroupWarps);
    map.load(tile, warp * kRows, map.row_box(slot_.page, kv_head_, slot_.row & -kRows), full);
  }

 private:
  int kv_head_, key_;
  decode::Slot slot_;
};

/// Starts loading a warp's quarter of a work tile's rows of Q or dO. Those that are not live become zeros.
template <class Tile>
ANYMASK_DEVICE void load_rows(Tile& tile, const gather::Args& args, const gpu::AsyncTensor& tensor,
                              const gather::WorkTile& work, int warp, ptx::Mbarrier& full) {
#pragma unroll 1
  for (int first = warp * kWarpRows; first < Tile::kRows; first += kWarpgroupWarps * kWarpRows) {
    const int row = work.rows.begin + first + ptx::lane() % kWarpRows;
    tensor.gather<kWarpRows>(tile, first, args.row(tensor, work, row, args.call.is_live(work, row)));
  }
  full.track_cp_async();
}

/// Starts a step's part of a union on its way to L1.
ANYMASK_DEVICE void prefetch_step(const gather::Params& call, const gather::WorkTile& work, int step) {
  if (step == gather::kNoStep) return;
  const gather::Unions& unions = call.unions;
  if (unions.tiles != nullptr) return ptx::prefetch(&unions.tile(work.index, step));
  const int thread = ptx::thread_in_warpgroup();
  ptx::prefetch(unions.keys_of(work.index) + step * kMaskTile + thread % kMaskTile);
  ptx::prefetch_if(unions.words_of(work.index, call.token(work, work.rows.begin + thread)) + step, unions.tokens > 1);
}

/// Starts the CTA's work tile after this one on its way: its first step to L1, and its rows of some tensors to L2.
template <class... Tensors>
ANYMASK_DEVICE void prefetch_next_work_tile(const gather::Args& args, int index, const Tensors&... tensors) {
  if (index + gridDim.x >= args.schedule.count()) return;
  const gather::WorkTile next = args.schedule.at(args.call, index + gridDim.x);
  const int row = next.rows.begin + ptx::thread_in_warpgroup();
  prefetch_step(args.call, next, next.step(0));
  if (row < next.rows.end) (ptx::bulk_prefetch(args.row(tensors, next, row, true), tensors.row_bytes), ...);
}

/// The mask bits of a step, for each row of the Q tile.
template <int kRows>
struct RowBits {
  gather::KeyBits rows[kRows];

  /// A producer thread finds its row's before it waits for the stage, and writes them after.
  ANYMASK_DEVICE static gather::KeyBits find(const gather::Params& call, const gather::WorkTile& work, int step) {
    return call.bits(work, step, work.rows.begin + ptx::thread_in_warpgroup() % kRows);
  }

  ANYMASK_DEVICE void write(gather::KeyBits bits) {
    if (ptx::thread_in_warpgroup() < kRows) rows[ptx::thread_in_warpgroup()] = bits;
  }

  /// A consumer thread's word.
  ANYMASK_DEVICE uint32_t word(int warp_row) const {
    const gather::KeyBits* own = rows + warp_row + fragment_row(ptx::lane(), 0);
    return decode::fragment_word<kMaskTile>(own[0], own[8]);
  }
};

}  // namespace anymask::sm90
