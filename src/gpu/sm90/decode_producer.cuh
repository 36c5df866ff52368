// The producer warps of the serving kernel. A lone warp runs an instruction about every six cycles, so they work out
// many cells at once, one in each lane.
//
//   scheduler  --items-->  two loaders, 32 keys of each cell apiece  --K, V-->  math warps
//                          masker                                    --bits-->
//              ----------------------------------------------------------Q--->
#pragma once

#include "gpu/sm90/decode_state.cuh"

namespace anymask::hopper {

template <class Config>
ANYMASK_DEVICE void schedule_items(const serving::Job& job, typename Config::Shared& shared) {
  uint32_t n = 0;
  shared.found.wait(0);
  job.schedule.for_each_item<Config::kCall>(
      job.scene, blockIdx.x, shared.finder.start(), ptx::lane() == 0, [&](const serving::Item& item) {
        shared.items.acquire(n);
        shared.item(n) = item;  // every lane writes the same
        shared.items.publish(n);
        shared.queries.acquire(n);
        const serving::Tile& own = shared.item(n).tile;
#pragma unroll 1
        for (int row = 0; row < own.rows.size(); row += tile::kWarpRows) {
          job.q.copy<tile::kWarpRows>(
              shared.q, row, job.q.query(job.scene, own, own.rows.begin + row + ptx::lane() % tile::kWarpRows));
        }
        shared.queries.full(n).await_copies();
        shared.queries.publish(n++);
      });
  shared.items.acquire(n);
  shared.item(n).tile.rows = {};
  shared.items.publish(n);
}

template <class Config>
class ServingLoader {
 public:
  ANYMASK_DEVICE ServingLoader(const ServingParams& params, typename Config::Shared& shared, int warp)
      : params_(params), job_(params.job), shared_(shared), first_(warp * 32) {}

  ANYMASK_DEVICE void run() {
    shared_.found.wait(0);
    if (shared_.finder.start().total > 0)
      job_.prefetch_page(shared_.finder.start().strands.request.batch, (first_ + ptx::lane()) * 32);
    shared_.for_each_item([&](const serving::Item& item, uint32_t /*turn*/) {
      const int end = item.steps.end;
      for (int step = item.steps.begin; step < end; step += kSteps) {
        Config::kUsual || job_.run != 0 ? load_boxes(item, step, lesser(end - step, kSteps))
                                        : copy_keys(item, step, lesser(end - step, kSteps));
        job_.prefetch_pages(item, step + kSteps);
      }
    });
  }

 private:
  static constexpr int kSteps = 16;

  /// A box with no key to show comes from outside the tensor, as zeros.
  ANYMASK_DEVICE void load_boxes(const serving::Item& item, int first_step, int count) {
    const int box = job_.run, boxes = box == 16 ? 2 : box == 32 || first_ == 0 ? 1 : 0, kv_head = item.tile.kv_head;
    const int lane = ptx::lane(), cell = item.cells.at(first_step + lane / 2), key = first_ + lane % 2 * box;
    const bool wanted = lane / 2 < count && lane % 2 < boxes &&
                        (item.reach.bits(cell) & serving::bits_of({key, key + box}, 0)) != 0 &&
                        !job_.scene.skips<Config::kCall>(item.tile, cell);
    const serving::Slot slot = wanted ? job_.scene.pages.find(item.tile.request.batch, cell * kCell + key)
                                      : serving::Slot{serving::Slot::kNoPage, 0};
    // A row before the page's first lies outside the tensor even if its pages are all one.
    const int own_row = slot.exists() ? slot.row : -kCell;
#pragma unroll 1
    for (int step = 0; step < count; ++step, ++n_) {
      const uint32_t stage = shared_.cells.stage(n_);
      ptx::Barrier& full = shared_.cells.full(n_);
      int pages[2], rows[2];
      for (int n = 0; n < 2; ++n)
        pages[n] = __shfl_sync(ptx::kAllLanes, slot.page, 2 * step + n),
        rows[n] = __shfl_sync(ptx::kAllLanes, own_row, 2 * step + n);
      shared_.cells.acquire(n_);
      if (!ptx::elect()) continue;
      full.arrive_expecting(boxes * box * Config::kKeyBytes);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        if (n >= boxes) break;
        params_.k.load(shared_.k[stage], first_ + 16 * n, params_.k.row_box(pages[n], kv_head, rows[n]), full,
                       params_.reuse);
        if (!Config::kLatent)
          params_.v.load(shared_.v(stage), first_ + 16 * n, params_.v.row_box(pages[n], kv_head, rows[n]), full,
                         params_.reuse);
      }
    }
  }

  ANYMASK_DEVICE void copy_keys(const serving::Item& item, int first_step, int count) {
    const int kv_head = item.tile.kv_head;
#pragma unroll 1
    for (int step = first_step; step < first_step + count; ++step) {
      const serving::Slot slot = job_.find(item, item.cells.at(step) * kCell + first_ + ptx::lane());
      const uint32_t stage = shared_.cells.stage(n_);
      shared_.cells.acquire(n_);
      job_.k.copy<32>(shared_.k[stage], first_, job_.k.cached(slot, kv_head));
      if (!Config::kLatent) job_.v.copy<32>(shared_.v(stage), first_, job_.v.cached(slot, kv_head));
      shared_.cells.full(n_).await_copies();
      shared_.cells.publish(n_++);
    }
  }

  const ServingParams& params_;
  const serving::Job& job_;
  typename Config::Shared& shared_;
  int first_;
  uint32_t n_ = 0;
};

/// Works out what each token sees of each cell that is not full. A step takes a power of two of places, one for each
/// token, and the lanes take 32 places at a time.
template <class Config>
ANYMASK_DEVICE void mask_cells(const serving::Scene& scene, typename Config::Shared& shared) {
  uint32_t n = 0;
  shared.for_each_item([&](const serving::Item& item, uint32_t /*turn*/) {
    const Range tokens = scene.tokens(item.tile), steps = item.steps;
    const int shift = highest_bit(2 * tokens.size() - 1), places = 1 << shift;
    for (int step = steps.begin, first_place = 0; step < steps.end;) {
      const int ahead = ptx::lane() >> shift, place = first_place + (ptx::lane() & (places - 1)),
                cell = item.cells.at(step + ahead);
      const bool wanted = step + ahead < steps.end && place < tokens.size() && !item.full.contains(cell);
      const serving::KeyBits bits = wanted ? scene.bits<Config::kCall>(item.tile, tokens.begin + place, cell) : 0;
      const int count = lesser(greater(32 >> shift, 1), steps.end - step);
      const bool ends = first_place + 32 >= tokens.size() || !__any_sync(ptx::kAllLanes, wanted);
#pragma unroll 1
      for (int own = 0; own < count; ++own) {
        shared.cells.acquire(n);
        if (wanted && own == ahead) shared.bits[shared.cells.stage(n)][place] = bits;
        if (ends) shared.cells.publish(n++), ++step;
      }
      first_place = ends ? 0 : first_place + 32;
    }
  });
}

}  // namespace anymask::hopper
