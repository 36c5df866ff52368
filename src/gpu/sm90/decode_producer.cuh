// The producer warps of the serving kernel. A lone warp runs an instruction about every six cycles, so they work out
// many cells at once, one in each lane.
//
//   scheduler  --items-->  two loaders, 32 keys of each cell apiece  --K, V-->  math warps
//                          masker                                    --bits-->
//              ----------------------------------------------------------Q--->
#pragma once

#include "gpu/sm90/decode_state.cuh"

namespace anymask::sm90 {

template <class Config>
ANYMASK_DEVICE void schedule_work(const decode::DecodeArgs& args, typename Config::Shared& shared) {
  uint32_t n = 0;
  shared.found.wait(0);
  args.schedule.for_each_work_tile<Config::kPath>(
      args.call, blockIdx.x, shared.finder.start(), ptx::lane() == 0, [&](const decode::WorkTile& work) {
        shared.work_tiles.acquire(n);
        shared.work(n) = work;  // every lane writes the same
        shared.work_tiles.publish(n);
        shared.queries.acquire(n);
        const decode::QTile& own = shared.work(n).tile;
#pragma unroll 1
        for (int row = 0; row < own.rows.size(); row += kWarpRows) {
          args.q.copy<kWarpRows>(shared.q, row,
                                 args.q.query(args.call, own, own.rows.begin + row + ptx::lane() % kWarpRows));
        }
        shared.queries.full(n).track_cp_async();
        shared.queries.publish(n++);
      });
  shared.work_tiles.acquire(n);
  shared.work(n).tile.rows = {};
  shared.work_tiles.publish(n);
}

template <class Config>
class DecodeLoader {
 public:
  ANYMASK_DEVICE DecodeLoader(const DecodeKernelParams& params, typename Config::Shared& shared, int warp)
      : params_(params), args_(params.args), shared_(shared), first_(warp * 32) {}

  ANYMASK_DEVICE void run() {
    shared_.found.wait(0);
    if (shared_.finder.start().total > 0)
      args_.prefetch_page(shared_.finder.start().sets.request.batch, (first_ + ptx::lane()) * 32);
    shared_.for_each_work_tile([&](const decode::WorkTile& work, uint32_t /*n_work*/) {
      const int end = work.iterations.end;
      for (int iteration = work.iterations.begin; iteration < end; iteration += kIterations) {
        Config::kFast || args_.contiguous_keys != 0 ? load_boxes(work, iteration, min(end - iteration, kIterations))
                                                    : copy_keys(work, iteration, min(end - iteration, kIterations));
        args_.prefetch_pages(work, iteration + kIterations);
      }
    });
  }

 private:
  static constexpr int kIterations = 16;

  /// A box with no key to show comes from outside the tensor, as zeros.
  ANYMASK_DEVICE void load_boxes(const decode::WorkTile& work, int first_iteration, int count) {
    const int box = args_.contiguous_keys,
              boxes = box == 16                  ? 2
                      : box == 32 || first_ == 0 ? 1
                                                 : 0,
              kv_head = work.tile.kv_head;
    const int lane = ptx::lane(), kv_tile = work.kv_tiles.at(first_iteration + lane / 2), key = first_ + lane % 2 * box;
    const bool wanted = lane / 2 < count && lane % 2 < boxes &&
                        (work.bounds.bits(kv_tile) & decode::bits_of({key, key + box}, 0)) != 0 &&
                        !args_.call.skips<Config::kPath>(work.tile, kv_tile);
    const decode::Slot slot = wanted ? args_.call.page_table.find(work.tile.request.batch, kv_tile * kMaskTile + key)
                                     : decode::Slot{decode::Slot::kNoPage, 0};
    // A row before the page's first lies outside the tensor even if its pages are all one.
    const int own_row = slot.exists() ? slot.row : -kMaskTile;
#pragma unroll 1
    for (int iteration = 0; iteration < count; ++iteration, ++count_) {
      const uint32_t stage = shared_.kv_tiles.stage(count_);
      ptx::Mbarrier& full = shared_.kv_tiles.full(count_);
      int pages[2], rows[2];
      for (int n = 0; n < 2; ++n)
        pages[n] = __shfl_sync(ptx::kAllLanes, slot.page, 2 * iteration + n),
        rows[n] = __shfl_sync(ptx::kAllLanes, own_row, 2 * iteration + n);
      shared_.kv_tiles.acquire(count_);
      if (!ptx::elect_one()) continue;
      full.arrive_expect_tx(boxes * box * Config::kKeyBytes);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        if (n >= boxes) break;
        params_.k.load(shared_.k[stage], first_ + 16 * n, params_.k.row_box(pages[n], kv_head, rows[n]), full,
                       params_.reuse);
        if (!Config::kMla)
          params_.v.load(shared_.v(stage), first_ + 16 * n, params_.v.row_box(pages[n], kv_head, rows[n]), full,
                         params_.reuse);
      }
    }
  }

  ANYMASK_DEVICE void copy_keys(const decode::WorkTile& work, int first_iteration, int count) {
    const int kv_head = work.tile.kv_head;
#pragma unroll 1
    for (int iteration = first_iteration; iteration < first_iteration + count; ++iteration) {
      const decode::Slot slot = args_.find(work, work.kv_tiles.at(iteration) * kMaskTile + first_ + ptx::lane());
      const uint32_t stage = shared_.kv_tiles.stage(count_);
      shared_.kv_tiles.acquire(count_);
      args_.k.copy<32>(shared_.k[stage], first_, args_.k.cached(slot, kv_head));
      if (!Config::kMla) args_.v.copy<32>(shared_.v(stage), first_, args_.v.cached(slot, kv_head));
      shared_.kv_tiles.full(count_).track_cp_async();
      shared_.kv_tiles.publish(count_++);
    }
  }

  const DecodeKernelParams& params_;
  const decode::DecodeArgs& args_;
  typename Config::Shared& shared_;
  int first_;
  uint32_t count_ = 0;
};

/// Works out what each token sees of each cell that is not full. A step takes a power of two of places, one for each
/// token, and the lanes take 32 places at a time.
template <class Config>
ANYMASK_DEVICE void compute_mask_bits(const decode::DecodeParams& call, typename Config::Shared& shared) {
  uint32_t n = 0;
  shared.for_each_work_tile([&](const decode::WorkTile& work, uint32_t /*n_work*/) {
    const Range tokens = call.tokens(work.tile), iterations = work.iterations;
    const int shift = highest_bit(2 * tokens.size() - 1), places = 1 << shift;
    for (int iteration = iterations.begin, first_place = 0; iteration < iterations.end;) {
      const int ahead = ptx::lane() >> shift, place = first_place + (ptx::lane() & (places - 1)),
                kv_tile = work.kv_tiles.at(iteration + ahead);
      const bool wanted = iteration + ahead < iterations.end && place < tokens.size() && !work.full.contains(kv_tile);
      const decode::KeyBits bits = wanted ? call.bits<Config::kPath>(work.tile, tokens.begin + place, kv_tile) : 0;
      const int count = min(max(32 >> shift, 1), iterations.end - iteration);
      const bool ends = first_place + 32 >= tokens.size() || !__any_sync(ptx::kAllLanes, wanted);
#pragma unroll 1
      for (int own = 0; own < count; ++own) {
        shared.kv_tiles.acquire(n);
        if (wanted && own == ahead) shared.bits[shared.kv_tiles.stage(n)][place] = bits;
        if (ends) shared.kv_tiles.publish(n++), ++iteration;
      }
      first_place = ends ? 0 : first_place + 32;
    }
  });
}

}  // namespace anymask::sm90
