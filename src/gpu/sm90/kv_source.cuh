// Where the producer warps get K and V. A source is made before its warp waits for a free stage, and does all its
// look-ups then, so that the loads start as soon as the wait ends. Consumers never see a source.
#pragma once

#include "gpu/common/decode.cuh"
#include "gpu/sm90/tma_tensor.cuh"

namespace anymask::sm90 {

/// A warp zeroes the rows that are not `valid`, among `count` of a tile from `first` on. `valid` counts from there too.
/// Masking sets P to 0, but 0 * NaN is NaN in a GEMM, and TMA knows nothing of what is valid.
template <class Tile>
ANYMASK_DEVICE void zero_invalid_rows(Tile& tile, int first, int count, Range valid) {
  constexpr int kChunks = Tile::kRowBytes / 16;
  valid = valid & Range{0, count};
  const int lane = ptx::lane();
#pragma unroll 1
  for (int invalid = lane / kChunks; invalid < count - valid.size(); invalid += 32 / kChunks) {
    const int row = invalid < valid.begin ? invalid : invalid + valid.size();
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += Tile::kSlabColumns)
      ptx::zero_shared_chunk(ptx::shared_address(&tile) + Tile::plain_offset(first + row, column) +
                             lane % kChunks * 16);
  }
}

/// The tokens of one or two mask tiles, which need not be neighbours, in one head of a dense tensor. It serves Q and dO
/// too. `indices` may lie in shared memory, which saves the registers to hold them while the warp waits.
template <class Tile>
class DenseSource {
 public:
  static constexpr int kMaskTiles = Tile::kRows / kMaskTile;

  ANYMASK_DEVICE DenseSource(const TmaTensor& tensor, int batch, int head, const int* indices, int origin = 0)
      : tensor_(tensor), indices_(indices) {
#pragma unroll
    for (int n = 0; n < kMaskTiles; ++n) boxes_[n] = tensor.box(batch, head, origin + indices[n] * kMaskTile);
  }

  /// One lane calls it.
  ANYMASK_DEVICE void load(Tile& tile, ptx::Mbarrier& barrier, ptx::Reuse reuse = ptx::Reuse::kLikely) const {
#pragma unroll
    for (int n = 0; n < kMaskTiles; ++n) tensor_.load(tile, n * kMaskTile, boxes_[n], barrier, reuse);
  }

  /// Tokens past the tensor's `length` do not count, since TMA gives zeros for them.
  ANYMASK_DEVICE bool has_invalid_rows(Range valid, int length) const {
    int found = 0;
#pragma unroll
    for (int n = 0; n < kMaskTiles; ++n) {
      const Range tokens = tokens_of(indices_[n]) & Range{0, length};
      found |= !tokens.empty() && (tokens.begin < valid.begin || tokens.end > valid.end);
    }
    ptx::fence_registers(found);
    return found;
  }

  ANYMASK_DEVICE void zero_fill(Tile& tile, const Range& valid) const {
#pragma unroll 1
    for (int n = 0; n < kMaskTiles; ++n)
      zero_invalid_rows(tile, n * kMaskTile, kMaskTile,
                        valid - (n == 0 ? +indices_[0] : +indices_[kMaskTiles - 1]) * kMaskTile);
  }

 private:
  const TmaTensor& tensor_;
  const int* indices_;
  TmaTensor::Box boxes_[kMaskTiles];
};

/// The same in a paged cache, whose boxes have `box_keys` rows. `slots` has the place of every 16 keys.
template <class Tile>
class PagedTileSource : public DenseSource<Tile> {
 public:
  ANYMASK_DEVICE PagedTileSource(const TmaTensor& cache, int kv_head, const int* indices, const decode::Slot* slots,
                                 int box_keys)
      : DenseSource<Tile>(cache, 0, 0, indices), cache_(cache), slots_(slots), kv_head_(kv_head), box_keys_(box_keys) {}

  ANYMASK_DEVICE void load(Tile& tile, ptx::Mbarrier& barrier) const {
#pragma unroll 1
    for (int row = 0; row < Tile::kRows; row += box_keys_) {
      const decode::Slot slot = slots_[row / kWarpRows];
      cache_.load(tile, row, cache_.row_box(slot.page, kv_head_, slot.row), barrier);
    }
  }

 private:
  const TmaTensor& cache_;
  const decode::Slot* slots_;
  int kv_head_, box_keys_;
};

/// The slabs of V that a pass has transposed (gpu/common/transposed_values.h), from those of one head.
template <class Tile>
struct TransposedSource {
  const std::byte* slabs;
  const int* indices;

  ANYMASK_DEVICE void load(Tile& tile, ptx::Mbarrier& barrier) const {
#pragma unroll
    for (int n = 0; n < Tile::kSlabs; ++n)
      ptx::bulk_load(tile.bytes + n * Tile::kSlabBytes, slabs + int64_t{indices[n]} * Tile::kSlabBytes,
                     Tile::kSlabBytes, barrier);
  }

  ANYMASK_DEVICE static bool has_invalid_rows(Range /*valid*/, int /*length*/) { return false; }
  ANYMASK_DEVICE static void zero_fill(Tile& /*tile*/, Range /*valid*/) {}
};

/// A box that has no key to show comes from outside the tensor, as zeros. A negative page would not do: it is
/// multiplied by 0 if the cache has only one.
ANYMASK_DEVICE decode::Slot or_zeros(decode::Slot slot) { return {slot.page, slot.exists() ? slot.row : -kMaskTile}; }

/// Fills a stage that may have invalid rows. If it has, the load completes on a barrier of the warp's own, and the warp
/// zeroes them before it tells the consumers.
class ZeroFillingLoad {
 public:
  ANYMASK_DEVICE explicit ZeroFillingLoad(ptx::Mbarrier& landed) : landed_(landed) {}

  template <class Load, class ZeroFill>
  ANYMASK_DEVICE void fill(ptx::Mbarrier& full, uint32_t bytes, bool has_invalid_rows, Load load, ZeroFill zero_fill) {
    ptx::Mbarrier& target = has_invalid_rows ? landed_ : full;
    if (ptx::elect_one()) {
      load(target);
      target.arrive_expect_tx(bytes);
    }
    if (!has_invalid_rows) return;
    landed_.wait(parity_);
    parity_ ^= 1;
    zero_fill();
    ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::elect_one()) full.arrive();
  }

 private:
  ptx::Mbarrier& landed_;
  uint32_t parity_ = 0;
};

/// 32 keys of each KV tile, from `first_key` on, in a paged cache whose pages hold whole TMA boxes of 16, 32 or 64
/// keys. Each two lanes look up the pages of one iteration, so a source serves up to 16.
template <decode::Path kPath>
class PagedSource {
 public:
  static constexpr int kIterations = 16;

  struct Address {
    int pages[2], rows[2];
  };

  ANYMASK_DEVICE PagedSource(const decode::DecodeArgs& args, const decode::WorkTile& work, int first_key,
                             int first_iteration, int count)
      : first_key_(first_key), kv_head_(work.tile.kv_head), box_keys_(args.contiguous_keys) {
    boxes_ = box_keys_ == 16 ? 2 : box_keys_ == 32 || first_key == 0 ? 1 : 0;
    const int lane = ptx::lane(), kv_tile = work.kv_tiles.at(first_iteration + lane / 2);
    const int key = first_key + lane % 2 * box_keys_;
    const bool wanted = lane / 2 < count && lane % 2 < boxes_ &&
                        (work.bounds.bits(kv_tile) & decode::bits_of({key, key + box_keys_}, 0)) != 0 &&
                        !args.call.skips<kPath>(work.tile, kv_tile);
    slot_ = or_zeros(args.find(work, kv_tile * kMaskTile + key, wanted));
  }

  ANYMASK_DEVICE int keys() const { return boxes_ * box_keys_; }

  ANYMASK_DEVICE Address locate(int iteration) const {
    const auto of_box = [&](int value, int n) { return __shfl_sync(ptx::kAllLanes, value, 2 * iteration + n); };
    return {{of_box(slot_.page, 0), of_box(slot_.page, 1)}, {of_box(slot_.row, 0), of_box(slot_.row, 1)}};
  }

  /// One lane calls it.
  template <class Tile>
  ANYMASK_DEVICE void load(Tile& tile, const TmaTensor& cache, const Address& at, ptx::Mbarrier& barrier,
                           ptx::Reuse reuse) const {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      if (n < boxes_)
        cache.load(tile, first_key_ + 16 * n, cache.row_box(at.pages[n], kv_head_, at.rows[n]), barrier, reuse);
    }
  }

 private:
  int first_key_, kv_head_, box_keys_, boxes_;
  decode::Slot slot_;
};

}  // namespace anymask::sm90
