// What the GPU kernels for serving have in common. Four warps find the block's work and move its rows.
#pragma once

#include <cstdint>
#include <numeric>

#include "attention/split_kv.h"
#include "gpu/common/tile_fragment.cuh"
#include "gpu/ptx/async_copy.cuh"
#include "gpu/ptx/descriptor.h"

namespace anymask::decode {

inline constexpr int kLoadWarps = 4, kLoadThreads = 32 * kLoadWarps;

/// The pointer of lane `n % 32`.
ANYMASK_DEVICE const std::byte* from_lane(const std::byte* pointer, int n) {
  return bits_as<const std::byte*>(__shfl_sync(ptx::kAllLanes, bits_as<uint64_t>(pointer), n));
}

/// A tensor whose rows are whole, aligned chunks of 16 bytes.
struct AsyncRows {
  const std::byte* data;
  int64_t strides[3];
  int bytes;

  static AsyncRows of(const Tensor& tensor) {
    const View view(tensor);
    const int size = size_of(tensor.dtype);
    return {view.as<std::byte>(),
            {view.strides[0] * size, view.strides[1] * size, view.strides[2] * size},
            static_cast<int>(tensor.shape[3]) * size};
  }

  ANYMASK_DEVICE const std::byte* at(int64_t a, int64_t b, int64_t c) const {
    return data + a * strides[0] + b * strides[1] + c * strides[2];
  }

  // These give null for a row that is not there.

  ANYMASK_DEVICE const std::byte* cached(Slot slot, int kv_head) const {
    return slot.exists() ? at(slot.page, kv_head, slot.row) : nullptr;
  }

  ANYMASK_DEVICE const std::byte* query(const DecodeParams& call, const QTile& tile, int index) const {
    const PackedRow row = call.row(tile, index);
    return index < tile.rows.end ? at(tile.request.entry, row.head, tile.request.origin + row.token) : nullptr;
  }

  /// A warp starts copying `kCount` rows into a tile, from row `first` on. Lane n gives the source of the nth. What is
  /// not there becomes zeros.
  template <int kCount, class SharedTile>
  ANYMASK_DEVICE void copy(SharedTile& tile, int first, const std::byte* source) const {
    copy_each<kCount>(tile, first, [&](int row, int& left) {
      const std::byte* own = from_lane(source, row);
      left = own == nullptr ? 0 : bytes;
      return own;
    });
  }

  /// The same for neighbouring rows that are all there, which takes fewer instructions.
  template <int kCount, class SharedTile>
  ANYMASK_DEVICE void copy_run(SharedTile& tile, int first, const std::byte* source) const {
    copy_each<kCount>(tile, first, [&](int row, int& left) {
      left = bytes;
      return source + row * strides[2];
    });
  }

 private:
  template <int kCount, class SharedTile, class Source>
  ANYMASK_DEVICE void copy_each(SharedTile& tile, int first, Source source) const {
    constexpr int kChunks = SharedTile::kRowBytes / 16;
    const int lane = threadIdx.x % 32, byte = lane % kChunks * 16;
#pragma unroll
    for (int down = 0; down < kCount; down += 32 / kChunks) {
      const int row = down + lane / kChunks;
      int left;
      const std::byte* from = source(row, left) + byte;
      const uint32_t to = ptx::shared_address(&tile) + first * SharedTile::kRowBytes +
                          ptx::swizzled(row * SharedTile::kRowBytes + byte, SharedTile::kSwizzle);
#pragma unroll
      for (int slab = 0; slab < SharedTile::kSlabs; ++slab) {
        const int across = slab * SharedTile::kRowBytes;
        ptx::cp_async<128, ptx::Otherwise::kZero, ptx::Prefetch::kLine>(to + slab * SharedTile::kSlabBytes,
                                                                        from + across, byte + across < left);
      }
    }
  }
};

struct DecodeArgs {
  StreamK schedule;
  Outputs outputs;
  AsyncRows q, k, v;
  bool has_score_mod;
  /// How many keys in a row are sure to lie in one page: 16, 32 or 64, from each multiple of that on. Otherwise 0.
  int contiguous_keys;
  DecodeParams call;

  static DecodeArgs make(Executor& executor, const Problem& problem, int tile_rows, int ctas, int splits_per_cta = 1) {
    StreamK schedule = StreamK::make(problem, tile_rows, ctas, splits_per_cta);
    const Outputs outputs = Outputs::make(executor, problem, schedule);
    const PageTable& pages = problem.call.page_table;
    const int run = problem.call.attn.shape.kv_len > pages.size ? std::gcd(int{pages.size}, kMaskTile) : kMaskTile;
    return {schedule,
            outputs,
            AsyncRows::of(problem.q),
            AsyncRows::of(problem.k),
            AsyncRows::of(problem.v),
            problem.call.attn.score_mod() != ScoreModKind::kIdentity,
            run >= 16 && pages.count > 0 ? run : 0,
            problem.call};
  }

  bool is_fast_path() const {
    return call.direct_mask.empty() && !call.attn.plan.is_planned() && !has_score_mod && contiguous_keys != 0 &&
           schedule.max_fixed_splits == 0;
  }

  /// What softmax multiplies the scores by.
  ANYMASK_DEVICE float scale() const { return has_score_mod ? 1 : call.attn.score_options.scale; }

  /// Pages are looked up only for keys that some row may see.
  ANYMASK_DEVICE Slot find(const WorkTile& work, int key) const {
    return work.bounds.contains(key) ? call.page_table.find(work.tile.request.batch, key) : Slot{Slot::kNoPage, 0};
  }

  /// Starts an entry of the page table on its way to L1, if there is one.
  ANYMASK_DEVICE void prefetch_page(int batch, int entry) const {
    const View& table = call.page_table.table;
    if (!table || entry > (call.attn.shape.kv_len - 1) / call.page_table.size) return;
    ptx::prefetch(table.as<std::byte>() + table.offset(batch, entry) * (table.dtype == DType::kInt32 ? 4 : 8));
  }

  /// A warp does that for 32 steps.
  ANYMASK_DEVICE void prefetch_pages(const WorkTile& work, int step) const {
    step += ptx::lane();
    if (step < work.iterations.end)
      prefetch_page(work.tile.request.batch, work.kv_tiles.at(step) * kMaskTile / call.page_table.size);
  }
};

/// Four warps add up the lengths of all requests, a few each, to find where the block's stretch begins.
class StartFinder {
 public:
  /// The result is there once they have synchronised again.
  template <Path kPath = Path::kGeneral, class Sync>
  ANYMASK_DEVICE void find(const DecodeArgs& args, Sync sync) {
    const int thread = ptx::thread_in_warpgroup(), count = args.call.requests.count(),
              each = ceil_div(count, kLoadThreads);
    int own = 0;
    TileSets first;
#pragma unroll 1
    for (int n = min((thread + 1) * each, count) - 1; n >= thread * each; --n) {
      first = args.schedule.tile_sets_of<kPath>(args.call, n);
      own = StreamK::sum(own, StreamK::length(first));
    }
    int end = own, before = 0, total = 0;
    for (int step = 1; step < 32; step *= 2) {
      const int lower = __shfl_up_sync(ptx::kAllLanes, end, step);
      if (thread % 32 >= step) end = StreamK::sum(end, lower), before = StreamK::sum(before, lower);
    }
    if (thread % 32 == 31) of_warp_[thread / 32] = end;
    if (thread == 0) start_.position = start_.total = 0;
    sync();
    for (int warp = 0; warp < kLoadWarps; ++warp) {
      if (warp == thread / 32) before = StreamK::sum(before, total);
      total = StreamK::sum(total, of_warp_[warp]);
    }
    const int begin = args.schedule.iteration_range(blockIdx.x, total).begin;
    if (before <= begin && begin < StreamK::sum(before, own)) start_ = {thread * each, before, total, first};
  }

  ANYMASK_DEVICE const Start& start() const { return start_; }

 private:
  int of_warp_[kLoadWarps];
  Start start_;
};

/// Applies the call's score modifier to a thread's scores. Its warp has the Q tile's rows from `first_row` on.
template <int kCount>
ANYMASK_DEVICE void modify_scores(float (&scores)[kCount], uint32_t visible, const DecodeParams& call,
                                  const QTile& tile, int first_row, int first_key) {
  const int row = first_row + fragment_row(ptx::lane(), 0), key = first_key + fragment_column(ptx::lane(), 0);
  float unused[kCount];
  RuntimeScoreMod::apply(call.attn.score_options,
                         gpu::FragmentScores<Major::kQuery, kCount>{
                             scores, unused, visible, {call.pair(tile, row, key), call.pair(tile, row + 8, key)}});
}

/// A thread's word for `kKeys` keys, from the bits of its two rows.
template <int kKeys>
ANYMASK_DEVICE uint32_t fragment_word(KeyBits top, KeyBits bottom) {
  uint32_t word = 0;
#pragma unroll
  for (int key = 0; key < kKeys; key += 16)
    word |= fragment_byte(__byte_perm(top >> key, bottom >> key, 0x5410), ptx::lane()) << key / 2;
  return word;
}

}  // namespace anymask::decode
