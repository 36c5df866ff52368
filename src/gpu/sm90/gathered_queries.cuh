// What the KV-major backward kernels have in common that gather their queries, by inverted lists (gather_by_keys.cuh)
// or by patches (gather_by_patches.cuh). Their consumers are those of backward_consumer.cuh.
#pragma once

#include "gpu/common/gather.cuh"
#include "gpu/sm90/backward_consumer.cuh"

namespace anymask::sm90 {

/// The statistics of an iteration's queries, in a call where some have a huge LSE. Those have no addend for it.
struct HugeRows {
  float max[kMaskTile], lse_log2[kMaskTile];

  /// Takes them away from q·k.
  ANYMASK_DEVICE void offset(tile::Accumulator<kMaskTile>& scores, float scale) const {
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int query = fragment_column(ptx::lane(), n);
      const float log2_p = RowStatistics::log2_p(__fmul_rn(scores[n], scale), max[query], lse_log2[query]);
      scores[n] = max[query] != 0 ? log2_p / (scale * kLog2E) : scores[n];
      if (n % 4 == 3) __syncwarp();  // or all the loads would be hoisted, and spill
    }
  }
};

/// One row of an iteration.
struct GatheredQuery {
  int batch, head, query;
  bool exists;

  /// Starts loading its statistics into the nth places of a stage. `huge` is null unless the call has such rows.
  ANYMASK_DEVICE void load_statistics(const gather::BackwardArgs& args, int n, Addends* addends, HugeRows* huge) const {
    const uint32_t own = exists ? query : 0, place = own % kMaskTile;
    const RowStatistics& rows = args.statistics[args.call.attn.q_tile_index(batch, head, own / kMaskTile)];
    ptx::cp_async(ptx::shared_address(addends + n), rows.addends + place, exists);
    if (!ANYMASK_RARELY(huge != nullptr)) return;
    ptx::cp_async_float(huge->lse_log2[n], rows.lse_log2 + place, exists);
    ptx::cp_async_float(huge->max[n], rows.max + place, exists);
  }
};

/// A warp starts loading 64 rows of Q or dO, of which each lane has two.
template <class Tile>
ANYMASK_DEVICE void gather_queries(Tile& tile, const gpu::AsyncTensor& tensor, const GatheredQuery (&rows)[2]) {
  const bool all_exist = __all_sync(ptx::kAllLanes, rows[0].exists && rows[1].exists);
#pragma unroll
  for (int n = 0; n < 2; ++n)
    tensor.gather_tuned<32>(tile, 32 * n, tensor.at(rows[n].batch, rows[n].head, rows[n].query), rows[n].exists,
                            all_exist);
}

/// Adds a thread's terms to the sums of its two rows. The tensor may be narrower than the kernel, and its sums then end
/// at `end_column`.
template <int kCount>
ANYMASK_DEVICE void add_by_slabs(const gather::GradientSums& sums, int64_t first_row, const int (&rows)[2], int column,
                                 int end_column, const float (&terms)[kCount]) {
#pragma unroll
  for (int slab = 0; slab < 2 * kCount; slab += kSlabColumns) {
    const int absent = column + slab < end_column ? 0 : gather::kNoKey;
    gather::add_to_sums<gather::GradientSums::Order::kByFours>(
        sums, first_row, {rows[0] | absent, rows[1] | absent}, column + slab,
        reinterpret_cast<const tile::Accumulator<kSlabColumns>&>(terms[slab / 2]));
  }
}

/// The same for dK and dV.
ANYMASK_DEVICE void add_dk_and_dv(const gather::BackwardArgs& args, int batch, int kv_head, const int (&keys)[2],
                                  auto& dk, const auto& dv) {
  const gather::GradientSums& sums = args.sums;
  const int64_t first_row = sums.row(batch, kv_head, 0);
  const float scale = args.call.attn.score_options.scale;
  tile::scale_rows(dk, {scale, scale});
  add_by_slabs(sums, first_row, keys, 0, sums.value_column > 0 ? sums.value_column : sums.width, dk);
  add_by_slabs(sums, first_row, keys, sums.value_column, sums.width, dv);
}

/// These kernels need no long sums, and keep nothing in shared memory for a store.
struct GatheredOutputs {
  ANYMASK_DEVICE static bool end_sums(const auto& /*work*/, auto& /*dk*/, auto& /*dv*/) { return true; }
  ANYMASK_DEVICE static void finish_stores(uint32_t /*kv_count*/) {}
};

}  // namespace anymask::sm90
