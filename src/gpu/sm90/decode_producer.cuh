// The producer warps of the decode kernel. A lone warp issues an instruction about every six cycles, so they prepare
// many iterations at once, one in each lane.
//
//   scheduler  --work tiles-->  two loaders, 32 keys of each iteration apiece  --K, V-->  consumers
//                               mask warp                                      --bits-->
//              --------------------------------------------------------------------Q--->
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
        for (int row = 0; row < own.rows.size(); row += kWarpRows)
          args.q.gather<kWarpRows>(shared.q, row, args.query(own, own.rows.begin + row + ptx::lane() % kWarpRows));
        shared.queries.full(n).track_cp_async();
        shared.queries.publish(n++);
      });
  shared.work_tiles.acquire(n);
  shared.work(n).tile.rows = {};
  shared.work_tiles.publish(n);
}

/// One of the two warps that load K and V. Pages that are too small for TMA's boxes go by cp.async.
template <class Config>
ANYMASK_DEVICE void load_kv(const DecodeKernelParams& params, typename Config::Shared& shared, int first_key) {
  using Source = PagedSource<Config::kPath>;
  const decode::DecodeArgs& args = params.args;
  auto& stages = shared.kv_tiles;
  uint32_t count = 0;
  const auto by_tma = [&](const decode::WorkTile& work, int first, int iterations) {
    const Source source(args, work, first_key, first, iterations);
#pragma unroll 1
    for (int n = 0; n < iterations; ++n, ++count) {
      const uint32_t stage = stages.stage(count);
      ptx::Mbarrier& full = stages.full(count);
      const typename Source::Address address = source.locate(n);
      stages.acquire(count);
      if (!ptx::elect_one()) continue;
      full.arrive_expect_tx(source.keys() * Config::kKeyBytes);
      source.load(shared.k[stage], params.k, address, full, params.reuse);
      if (!Config::kMla) source.load(shared.v(stage), params.v, address, full, params.reuse);
    }
  };
  const auto by_cp_async = [&](const decode::WorkTile& work, int first, int iterations) {
#pragma unroll 1
    for (int n = first; n < first + iterations; ++n) {
      const int key = work.kv_tiles.at(n) * kMaskTile + first_key + ptx::lane(), stage = stages.stage(count);
      const decode::PagedKv::Address address = args.locate(work, key, work.bounds.contains(key));
      stages.acquire(count);
      args.kv.gather<32>(shared.k[stage], shared.v(stage), Config::kMla, first_key, address);
      stages.full(count).track_cp_async();
      stages.publish(count++);
    }
  };
  shared.found.wait(0);
  if (shared.finder.start().total > 0)
    args.prefetch_page(shared.finder.start().sets.request.batch, (first_key + ptx::lane()) * 32);
  shared.for_each_work_tile([&](const decode::WorkTile& work, uint32_t /*n_work*/) {
    for (int first = work.iterations.begin, end = work.iterations.end; first < end; first += Source::kIterations) {
      const int iterations = min(end - first, Source::kIterations);
      Config::kFast || args.contiguous_keys != 0 ? by_tma(work, first, iterations)
                                                 : by_cp_async(work, first, iterations);
      args.prefetch_pages(work, first + Source::kIterations);
    }
  });
}

/// Computes each token's mask bits for the KV tiles that are not full. An iteration takes a power of two of places, one
/// for each token, and the lanes take 32 places at a time.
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
