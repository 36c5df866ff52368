// The producer warps of the serving kernel:
//
//   scheduler  --items-->  two loaders, 32 keys of each cell apiece  --Q, K, V-->  math warps
//                          masker                                    ---bits--->
#pragma once

#include "backends/hopper/serving_state.cuh"

namespace anymask::hopper {

template <class Config>
ANYMASK_DEVICE void schedule_items(const serving::Job& job, typename Config::Shared& shared, const serving::Start& start) {
  uint32_t n = 0;
  job.schedule.for_each_item(job.scene, blockIdx.x, start, ptx::lane() == 0, [&](const serving::Item& item) {
    shared.items.acquire(n);
    shared.item(n) = item;  // every lane writes the same
    shared.items.publish(n++);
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
    shared_.for_each_item([&](const serving::Item& item, uint32_t turn) {
      // The first keys need not wait for the buffer of the queries.
      const Range steps = item.steps;
      int step = steps.begin;
      do {
        if (step < steps.end) load_cell(item, step);
        if (step == steps.begin) load_queries(item.tile, turn);
      } while (++step < steps.end);
    });
  }

 private:
  ANYMASK_DEVICE void load_queries(const serving::Tile& tile, uint32_t turn) {
    shared_.queries.acquire(turn);
#pragma unroll 1
    for (int row = first_; row - first_ < tile.rows.size(); row += kCell) {
      job_.q.copy<32>(shared_.q, row, job_.q.query(job_.scene, tile, tile.rows.begin + row + ptx::lane()));
    }
    shared_.queries.full(turn).await_copies();
    shared_.queries.publish(turn);
  }

  ANYMASK_DEVICE void load_cell(const serving::Item& item, int step) {
    job_.prefetch_pages(item, step);
    const int cell = item.cells.at(step), kv_head = item.tile.kv_head, box = params_.box_rows;
    const serving::Slot slot = job_.find(item, cell * kCell + first_ + ptx::lane());
    const bool wanted = job_.scene.cover(item.tile, item.reach, cell) != planning::kNone, copies = params_.copies(item, cell);
    const uint32_t stage = shared_.cells.stage(n_);
    ptx::Barrier& full = shared_.cells.full(n_);

    shared_.cells.acquire(n_++);
    uint32_t bytes = 0;
    if (wanted && copies) {
      job_.k.copy<32>(shared_.k[stage], first_, job_.k.cached(slot, kv_head));
      if (!Config::kLatent) job_.v.copy<32>(shared_.v(stage), first_, job_.v.cached(slot, kv_head));
      full.await_copies();
    } else if (wanted && first_ % box == 0) {
#pragma unroll 1
      for (int key = 0; key < 32; key += box, bytes += box * Config::kKeyBytes) {
        const int page = __shfl_sync(ptx::kAllLanes, slot.page, key), row = __shfl_sync(ptx::kAllLanes, slot.row, key);
        if (ptx::elect()) {
          params_.k.load(shared_.k[stage], first_ + key, page, kv_head, row, full);
          if (!Config::kLatent) params_.v.load(shared_.v(stage), first_ + key, page, kv_head, row, full);
        }
      }
    }
    if (ptx::elect()) full.arrive_expecting(bytes);
  }

  const ServingParams& params_;
  const serving::Job& job_;
  typename Config::Shared& shared_;
  int first_;
  uint32_t n_ = 0;
};

/// Describes each cell, and works out what each token sees of those that are not full.
template <class Config>
ANYMASK_DEVICE void mask_cells(const ServingParams& params, typename Config::Shared& shared) {
  const serving::Scene& scene = params.job.scene;
  uint32_t n = 0;
  shared.for_each_item([&](const serving::Item& item, uint32_t /*turn*/) {
    for (int step = item.steps.begin; step < item.steps.end; ++step) {
      const int cell = item.cells.at(step);
      const planning::Cover cover = scene.cover(item.tile, item.reach, cell);
      const uint32_t stage = shared.cells.stage(n);
      shared.cells.acquire(n);
      shared.steps[stage] = {cell, cover, params.copies(item, cell)};
      if (cover == planning::kSome) {
        const Range tokens = scene.tokens(item.tile);
#pragma unroll 1
        for (int token = tokens.begin + ptx::lane(); token < tokens.end; token += 32) {
          shared.bits[stage][token - tokens.begin] = scene.bits(item.tile, token, cell);
        }
      }
      shared.cells.publish(n++);
    }
  });
}

}  // namespace anymask::hopper
