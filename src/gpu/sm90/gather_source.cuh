// What the producers of the gather kernels have in common. All four warps do the same: each loads a quarter of every
// tile, and finds the mask bits of 32 rows. Work tiles are dealt to the CTAs in turn, so each side of a pipeline knows
// the next one, and can look it up early.
#pragma once

#include "gpu/sm90/gather_steps.cuh"

namespace anymask::sm90 {

/// Calls `visit(index, work)` for each of the CTA's work tiles that has rows.
template <class Visit>
ANYMASK_DEVICE void for_each_work_tile(const gather::Args& args, Visit visit) {
#pragma unroll 1
  for (int index = blockIdx.x; index < args.schedule.count(); index += gridDim.x) {
    const gather::WorkTile work = args.schedule.at(args.call, index);
    ptx::prefetch(args.call.unions.unions + args.schedule.union_at(index + gridDim.x));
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

/// A warp's quarter of the keys of one iteration, of which each lane has looked up one.
template <class Cursor>
class GatheredSource {
 public:
  static constexpr int kRows = Cursor::Steps::kWarpKeys;

  GatheredSource() = default;

  ANYMASK_DEVICE GatheredSource(const gather::Args& args, const gather::WorkTile& work, int key)
      : kv_head_(work.kv_head),
        slot_(args.call.slot(work, key)),
        all_exist_(__all_sync(ptx::kAllLanes, slot_.exists())) {}

  /// Starts loading a tile with the tensor's columns from `kFirstColumn` on.
  template <int kFirstColumn = 0, class Tile>
  ANYMASK_DEVICE void load(Tile& tile, const gpu::AsyncTensor& tensor, int warp, ptx::Mbarrier& full) const {
    const gpu::AsyncTensor columns = tensor.from_byte(2 * kFirstColumn);
    columns.template gather_tuned<kRows>(tile, warp * kRows, columns.at(slot_.page, kv_head_, slot_.row),
                                         slot_.exists(), all_exist_);
    full.track_cp_async();
  }

  /// The same by TMA, where all of the warp's keys are there.
  template <class Tile>
  ANYMASK_DEVICE void load(Tile& tile, const gpu::AsyncTensor& tensor, bool has_map, const TmaTensor& map, int warp,
                           ptx::Mbarrier& full) const {
    if (!Cursor::kAreTiles || ANYMASK_RARELY(!has_map || !all_exist_)) return load(tile, tensor, warp, full);
    if (!ptx::elect_one()) return;
    full.expect_tx(sizeof(Tile) / kWarpgroupWarps);
    map.load(tile, warp * kRows, map.row_box(slot_.page, kv_head_, slot_.row & -kRows), full);
  }

 private:
  int kv_head_;
  decode::Slot slot_;
  bool all_exist_;
};

/// A warp's quarter of a work tile's rows of Q or dO. Those that are not live become zeros.
template <int kTileRows>
class RowSource {
 public:
  static constexpr int kRows = kTileRows / kWarpgroupWarps;

  ANYMASK_DEVICE RowSource(const gather::Args& args, const gather::WorkTile& work, int warp)
      : first_(warp * kRows),
        row_(args.call.pair(work, work.rows.begin + first_ + ptx::lane() % kRows)),
        is_live_(args.call.is_live(work, work.rows.begin + first_ + ptx::lane() % kRows)),
        all_live_(__all_sync(ptx::kAllLanes, is_live_)) {}

  template <class Tile>
  ANYMASK_DEVICE void load(Tile& tile, const gpu::AsyncTensor& tensor, ptx::Mbarrier& full) const {
    tensor.gather_tuned<kRows>(tile, first_, tensor.at(row_.entry, row_.head, row_.query), is_live_, all_live_);
    full.track_cp_async();
  }

 private:
  int first_;
  Pair row_;
  bool is_live_, all_live_;
};

/// Fills the next stage of Q.
template <class Tile, int kStages>
ANYMASK_DEVICE void load_queries(Tile* tiles, tile::Pipeline<kStages>& stages, uint32_t count, const gather::Args& args,
                                 const gather::WorkTile& work, int warp) {
  const RowSource<Tile::kRows> source(args, work, warp);
  stages.acquire(count);
  source.load(tiles[stages.stage(count)], args.q, stages.full(count));
  stages.publish(count);
}

/// Starts the CTA's work tile after this one on its way to L2: the first steps of its union, and its rows of some
/// tensors.
template <class... Tensors>
ANYMASK_DEVICE void prefetch_next_work_tile(const gather::Args& args, int index, const Tensors&... tensors) {
  if (index + gridDim.x >= args.schedule.count()) return;
  const gather::WorkTile next = args.schedule.at(args.call, index + gridDim.x);
  const gather::Unions& unions = args.call.unions;
  const int thread = ptx::thread_in_warpgroup(), row = next.rows.begin + thread, last = max(next.steps.end - 1, 0);
  if (unions.tiles != nullptr) {
    ptx::prefetch(&unions.tile(next.index, max(last - thread % 32, 0)));
  } else {
    ptx::prefetch(unions.keys_of(next.index) + max(last - thread / 32, 0) * kMaskTile + thread % 32 * 2);
    ptx::prefetch(unions.words_of(next.index, args.call.token(next, row)) + last);
  }
  // A warp issues these one lane at a time, so all warps share the rows.
  const int own = next.rows.begin + ptx::lane() * kWarpgroupWarps + thread / 32;
  if (own < next.rows.end) (ptx::bulk_prefetch(args.row(tensors, next, own, true), tensors.row_bytes), ...);
}

/// The mask bits of a step, for each row of the Q tile. Each of a row's four consumer threads has its own, where a word
/// has those of its first row.
template <int kRows>
struct RowBits {
  uint4 rows[kRows];

  /// A producer thread's. In a union of mask tiles, most rows see all or nothing.
  template <class Cursor>
  ANYMASK_DEVICE void write(gather::KeyBits bits) {
    const auto of_thread = [&](int thread) {
      const auto squeeze = [&](uint32_t half) { return half = half >> 2 * thread & 0x03030303, half | half >> 4; };
      return __byte_perm(squeeze(bits), squeeze(bits >> kWordBits), 0x6420);
    };
    const uint32_t same = static_cast<uint32_t>(bits) & kFirstRowBits;
    uint4 words{same, same, same, same};
    if (!Cursor::kAreTiles || ANYMASK_RARELY(bits + 1 > 1))
      words = {of_thread(0), of_thread(1), of_thread(2), of_thread(3)};
    if (ptx::thread_in_warpgroup() < kRows) rows[ptx::thread_in_warpgroup()] = words;
  }

  /// A consumer thread's word.
  ANYMASK_DEVICE uint32_t word(int warp_row) const {
    const uint32_t* own = &rows[warp_row].x + ptx::lane();
    return own[0] | own[32] << 2;
  }
};

}  // namespace anymask::sm90
