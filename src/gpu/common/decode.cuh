// What the GPU kernels for serving have in common. Four warps find the block's work and move its rows.
#pragma once

#include <cstdint>
#include <numeric>

#include "attention/split_kv.h"
#include "gpu/ptx/async_copy.cuh"
#include "gpu/ptx/descriptor.h"
#include "gpu/tile/fragment.cuh"

namespace anymask::serving {

inline constexpr int kMoverWarps = 4, kMovers = 32 * kMoverWarps;

/// The pointer of lane `n % 32`.
ANYMASK_DEVICE const std::byte* from_lane(const std::byte* pointer, int n) {
  return bits_as<const std::byte*>(__shfl_sync(ptx::kAllLanes, bits_as<uint64_t>(pointer), n));
}

/// A tensor whose rows are whole, aligned chunks of 16 bytes.
struct Rows {
  const std::byte* data;
  int64_t strides[3];
  int bytes;

  static Rows of(const Tensor& tensor) {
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

  ANYMASK_DEVICE const std::byte* query(const Scene& scene, const Tile& tile, int index) const {
    const Row row = scene.row(tile, index);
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
        ptx::copy<128, ptx::Otherwise::kZero, ptx::Prefetch::kLine>(to + slab * SharedTile::kSlabBytes, from + across,
                                                                    byte + across < left);
      }
    }
  }
};

struct Job {
  Schedule schedule;
  Results results;
  Rows q, k, v;
  /// Whether a score is just q·k times a positive number.
  bool is_plain;
  /// How many keys in a row are sure to lie in one page: 16, 32 or 64, from each multiple of that on. Otherwise 0.
  int run;
  Scene scene;

  static Job make(Executor& executor, const Problem& problem, int tile_rows, int blocks, int hands = 1) {
    Schedule schedule = Schedule::make(problem, tile_rows, blocks, hands);
    const Results results = Results::make(executor, problem, schedule);
    const Pages& pages = problem.scene.pages;
    const int run = problem.scene.setting.shape.kv_len > pages.size ? std::gcd(int{pages.size}, kCell) : kCell;
    return {schedule,
            results,
            Rows::of(problem.q),
            Rows::of(problem.k),
            Rows::of(problem.v),
            problem.scene.setting.is_plain(),
            run >= 16 && pages.count > 0 ? run : 0,
            problem.scene};
  }

  bool is_usual() const {
    return scene.rules.empty() && !scene.setting.plan.has_cells() && is_plain && run != 0 &&
           schedule.most_fixed_parts == 0;
  }

  /// What softmax multiplies the scores by.
  ANYMASK_DEVICE float scale() const { return is_plain ? scene.setting.scoring.scale : 1; }

  /// Pages are looked up only for keys that some row may see.
  ANYMASK_DEVICE Slot find(const Item& item, int key) const {
    return item.reach.contains(key) ? scene.pages.find(item.tile.request.batch, key) : Slot{Slot::kNoPage, 0};
  }

  /// Starts an entry of the page table on its way to L1, if there is one.
  ANYMASK_DEVICE void prefetch_page(int batch, int entry) const {
    const View& table = scene.pages.table;
    if (!table || entry > (scene.setting.shape.kv_len - 1) / scene.pages.size) return;
    ptx::prefetch(table.as<std::byte>() + table.offset(batch, entry) * (table.dtype == DType::kInt32 ? 4 : 8));
  }

  /// A warp does that for 32 steps.
  ANYMASK_DEVICE void prefetch_pages(const Item& item, int step) const {
    step += ptx::lane();
    if (step < item.steps.end) prefetch_page(item.tile.request.batch, item.cells.at(step) * kCell / scene.pages.size);
  }
};

/// Four warps add up the lengths of all requests, a few each, to find where the block's stretch begins.
class StartFinder {
 public:
  /// The result is there once they have synchronised again.
  template <Call kCall = Call::kAny, class Sync>
  ANYMASK_DEVICE void find(const Job& job, Sync sync) {
    const int thread = ptx::thread_in_warpgroup(), count = job.scene.requests.count(), each = ceil_div(count, kMovers);
    int own = 0;
    Strands first;
#pragma unroll 1
    for (int n = lesser((thread + 1) * each, count) - 1; n >= thread * each; --n) {
      first = job.schedule.strands_of<kCall>(job.scene, n);
      own = Schedule::sum(own, Schedule::length(first));
    }
    int end = own, before = 0, total = 0;
    for (int step = 1; step < 32; step *= 2) {
      const int lower = __shfl_up_sync(ptx::kAllLanes, end, step);
      if (thread % 32 >= step) end = Schedule::sum(end, lower), before = Schedule::sum(before, lower);
    }
    if (thread % 32 == 31) of_warp_[thread / 32] = end;
    if (thread == 0) start_.position = start_.total = 0;
    sync();
    for (int warp = 0; warp < kMoverWarps; ++warp) {
      if (warp == thread / 32) before = Schedule::sum(before, total);
      total = Schedule::sum(total, of_warp_[warp]);
    }
    const int begin = job.schedule.stretch(blockIdx.x, total).begin;
    if (before <= begin && begin < Schedule::sum(before, own)) start_ = {thread * each, before, total, first};
  }

  ANYMASK_DEVICE const Start& start() const { return start_; }

 private:
  int of_warp_[kMoverWarps];
  Start start_;
};

/// Turns a thread's products q·k into scores. Its warp has the tile's rows from `first_row` on.
template <int kCount>
ANYMASK_DEVICE void apply_options(const Scene& scene, const Tile& tile, int first_row, int first_key,
                                  float (&values)[kCount]) {
  const score::Scoring& scoring = scene.setting.scoring;
  float unused;
#pragma unroll
  for (int n = 0; n < kCount; ++n)
    values[n] = scoring.softcap != 0 ? scoring.capped(values[n], unused, ptx::tanh) : values[n] * scoring.scale;
  if (!scoring.bias && !scoring.alibi_slopes) return;
  const Request& request = tile.request;
  first_key += planning::cell_column(ptx::lane(), 0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = scene.row(tile, lesser(first_row + planning::cell_row(ptx::lane(), 2 * half), tile.rows.end - 1));
    const auto update = [&](auto change) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        if (tile::half_of(n) == half) values[n] = change(values[n], planning::cell_column(0, n));
      }
    };
    if (scoring.bias)
      update([&](float score, int key) { return scoring.biased(score, scene.bias(tile, row, first_key + key)); });
    if (!scoring.alibi_slopes) continue;
    const float slope = scoring.alibi_slopes.real(request.batch, row.head);
    const auto distance = static_cast<float>(row.token + request.kv_len - request.q_len - first_key);
    update([&](float score, int key) { return score::Scoring::with_alibi(score, slope, distance - key); });
  }
}

/// Hides the scores whose bits are clear. Bit 0 of each of the thread's two rows is that of the first key.
template <int kCount>
ANYMASK_DEVICE void hide(float (&scores)[kCount], KeyBits top, KeyBits bottom) {
  const int first = planning::cell_column(ptx::lane(), 0);
  const KeyBits own[2] = {top >> first, bottom >> first};
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    if ((own[tile::half_of(n)] >> planning::cell_column(0, n) & 1) == 0) scores[n] = -kInfinity;
  }
}

}  // namespace anymask::serving
