// What the decode kernels of every architecture share: their arguments, KV source, and start in the stream-K schedule.
#pragma once

#include "gpu/common/async_tensor.cuh"
#include "gpu/common/pdl_passes.h"
#include "gpu/common/tile_fragment.cuh"

namespace anymask::decode {

inline constexpr int kLoadWarps = 4, kLoadThreads = 32 * kLoadWarps;

/// The KV source for a paged cache on cp.async. A warp loads `kRows` keys of a stage from row `first` on, and their
/// values unless those alias the keys.
struct PagedKv {
  gpu::AsyncTensor k, v;

  /// Null for a key that is not there.
  struct Address {
    const std::byte *k, *v;
  };

  ANYMASK_DEVICE Address locate(Slot slot, int kv_head) const {
    return slot.exists() ? Address{k.at(slot.page, kv_head, slot.row), v.at(slot.page, kv_head, slot.row)} : Address{};
  }

  /// Lane n gives the nth key.
  template <int kRows, class Keys, class Values>
  ANYMASK_DEVICE void gather(Keys& keys, Values& values, bool v_aliases_k, int first, Address own) const {
    k.gather<kRows>(keys, first, own.k);
    if (!v_aliases_k) v.gather<kRows>(values, first, own.v);
  }

  /// One lane gives the first key, and the others follow it in its page.
  template <int kRows, class Keys, class Values>
  ANYMASK_DEVICE void load_run(Keys& keys, Values& values, bool v_aliases_k, int first, Address own, int lane) const {
    k.load_run<kRows>(keys, first, ptx::shuffle(own.k, lane));
    if (!v_aliases_k) v.load_run<kRows>(values, first, ptx::shuffle(own.v, lane));
  }
};

struct DecodeArgs {
  StreamK schedule;
  Outputs outputs;
  gpu::AsyncTensor q;
  PagedKv kv;
  bool has_score_mod;
  int contiguous_keys;
  DecodeParams call;

  static DecodeArgs make(Executor& executor, const Problem& problem, int tile_rows, int ctas, int splits_per_cta = 1) {
    StreamK schedule = StreamK::make(problem, tile_rows, ctas, splits_per_cta);
    const Outputs outputs = Outputs::make(executor, problem, schedule);
    const bool has_score_mod = problem.call.attn.has_score_mod();
    return {schedule,    outputs, problem.q, {problem.k, problem.v}, has_score_mod, problem.contiguous_keys(),
            problem.call};
  }

  /// Null for a row past the tile's end.
  ANYMASK_DEVICE const std::byte* query(const QTile& tile, int index) const {
    const PackedRow row = call.row(tile, index);
    return index < tile.rows.end ? q.at(tile.request.entry, row.head, tile.request.origin + row.token) : nullptr;
  }

  /// What softmax multiplies the scores by.
  ANYMASK_DEVICE float scale() const { return has_score_mod ? 1 : call.attn.score_options.scale; }

  /// The page table is read only if the key is `wanted`, so entries that no row needs may hold anything.
  ANYMASK_DEVICE Slot find(const WorkTile& work, int key, bool wanted) const {
    return wanted ? call.page_table.find(work.tile.request.batch, key) : Slot{Slot::kNoPage, 0};
  }

  ANYMASK_DEVICE PagedKv::Address locate(const WorkTile& work, int key, bool wanted) const {
    return kv.locate(find(work, key, wanted), work.tile.kv_head);
  }

  /// Starts an entry of the page table on its way to L1, if there is one.
  ANYMASK_DEVICE void prefetch_page(int batch, int entry) const {
    const View& table = call.page_table.table;
    if (!table || call.page_table.starts != nullptr || entry > (call.attn.shape.kv_len - 1) / call.page_table.size)
      return;
    ptx::prefetch(table.as<std::byte>() + table.offset(batch, entry) * (table.dtype == DType::kInt32 ? 4 : 8));
  }

  /// A warp does that for 32 iterations.
  ANYMASK_DEVICE void prefetch_pages(const WorkTile& work, int step) const {
    step += ptx::lane();
    if (step < work.iterations.end)
      prefetch_page(work.tile.request.batch, work.kv_tiles.at(step) * kMaskTile / call.page_table.size);
  }
};

/// Four warps add up the lengths of all requests, a few each, to find where the CTA's stream-K range begins.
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
