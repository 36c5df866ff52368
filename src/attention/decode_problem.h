// Attention for serving: few queries, or a paged cache. The query heads of one key head are folded into rows, so that
// with G of them, row r is head r % G of token r / G.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/paged_kv.h"
#include "attention/problem.h"
#include "plan/direct_mask.h"

namespace anymask::serving {

/// Latent attention's head dims, which are the largest.
inline constexpr int kLatentDim = 576, kLatentValueDim = 512;

/// The most heads times tokens, or heads times requests, so that rows and parts can be counted in an int.
inline constexpr int kMostRows = 1 << 27;

/// Some rows of one request and key head.
struct Tile {
  Request request;
  int kv_head;
  Range rows;
};

struct Row {
  /// Within the request.
  int token;
  int head;
};

/// A step of decoding is so short that its jumps over unused code show, since each misses the instruction cache. So a
/// kernel may be built apart for the usual call (Job::is_usual), whose mask is all band.
enum class Call { kUsual, kAny };

/// The part of a problem that kernels take by value. The mask is the band, with the plan's cells or the rules.
struct Scene {
  Setting setting;
  /// Query heads for each key head.
  Divisor group;
  Requests requests;
  Pages pages;
  Scales scales;
  Rules rules;

  ANYMASK_HD Row row(const Tile& tile, int index) const {
    return {index / group, tile.kv_head * group + index % group};
  }

  ANYMASK_HD Range tokens(const Tile& tile) const { return {tile.rows.begin / group, (tile.rows.end - 1) / group + 1}; }

  /// An element's offset in q, `out` or `lse`.
  ANYMASK_HD static int64_t offset(const View& view, const Tile& tile, Row row) {
    return view.offset(tile.request.entry, row.head, tile.request.origin + row.token);
  }

  /// A key past the request's last has the last one's.
  ANYMASK_HD float bias(const Tile& tile, Row row, int key) const {
    const Request& request = tile.request;
    return setting.scoring.bias.real(request.entry, row.head, request.origin + row.token,
                                     lesser(key, request.kv_len - 1));
  }

  template <Call kCall = Call::kAny>
  ANYMASK_HD Reach reach(const Tile& tile) const {
    const planning::Band band = requests.band(tile.request);
    const int first = tokens(tile).begin, last = tokens(tile).end - 1;
    Reach reach{band.seen_by({first, last + 1}), {}, band.seen_by({first, first + 1}) & band.seen_by({last, last + 1})};
    if (kCall == Call::kUsual) return reach;
    if (setting.plan.has_cells()) return {reach.hull & setting.plan.extent(band, tile.request.batch).keys, {}, {}};
    return ANYMASK_RARELY(!rules.empty()) ? reach & rules.reach(token(tile, first), token(tile, last)) : reach;
  }

  /// Whether a plan hides a cell that lies within the reach.
  template <Call kCall = Call::kAny>
  ANYMASK_HD bool skips(const Tile& tile, int cell) const {
    return kCall == Call::kAny && setting.plan.has_cells() && slot(tile, cell) == planning::kEmptySlot;
  }

  /// The token of a row. A row past the tile's end stands for its last, which keeps softmax on its usual path.
  ANYMASK_HD int token_of(const Tile& tile, int index) const { return lesser(index, tile.rows.end - 1) / group; }

  /// What one of the tile's tokens sees of a cell.
  template <Call kCall = Call::kAny>
  ANYMASK_HD KeyBits bits(const Tile& tile, int own, int cell) const {
    if (kCall == Call::kAny && setting.plan.has_cells()) return setting.plan.row_bits(slot(tile, cell), own);
    const KeyBits in_band = bits_of(requests.band(tile.request).seen_by({own, own + 1}), cell);
    return kCall == Call::kAny && ANYMASK_RARELY(!rules.empty()) ? in_band & rules.bits(token(tile, own), cell)
                                                                 : in_band;
  }

 private:
  ANYMASK_HD static mask::Token token(const Tile& tile, int index) {
    return {tile.request.batch, 0, 1, index, tile.request.q_len, tile.request.kv_len};
  }

  /// A plan serves only if it has one row of cells, which its pool always holds.
  ANYMASK_HD int slot(const Tile& tile, int cell) const {
    const planning::PlanView& plan = setting.plan;
    return plan.listed_slot(plan.plane(tile.request.batch, tile.kv_head, setting.shape.kv_heads), 0, cell);
  }
};

struct Problem {
  Scene scene;
  /// `k` and `v` are [pages, Hkv, page size, dim].
  Tensor q, k, v, out;
  View lse;
  bool batch_invariant;

  /// Whether the values are the keys' first columns.
  bool values_in_keys() const {
    return v.data == k.data && v.shape[3] <= k.shape[3] &&
           std::equal(k.strides.begin(), k.strides.begin() + 4, v.strides.begin());
  }
};

}  // namespace anymask::serving
