// Decode, which here includes short prefill: few queries, or a paged KV cache. With GQA packing, the G query heads of
// one KV head become rows of one tile, so that row r is head r % G of token r / G.
#pragma once

#include <algorithm>
#include <numeric>

#include "attention/paged_kv.h"
#include "attention/problem.h"
#include "plan/direct_mask.h"

namespace anymask::decode {

/// The most heads times tokens, or heads times requests, so that rows and splits can be counted in an int.
inline constexpr int kMaxRows = 1 << 27;

/// Some rows of one request and key head.
struct QTile {
  Request request;
  int kv_head;
  Range rows;
};

struct PackedRow {
  /// Within the request.
  int token;
  int head;
};

/// A decode kernel is so short that its jumps over unused code show, since each misses the instruction cache. So there
/// is a fast path, built apart, for a call with no score modifier whose mask is all band (Problem::takes_fast_path).
enum class Path { kFast, kGeneral };

/// What kernels take by value. The mask is the band, with either a plan or a direct mask.
struct DecodeParams {
  AttentionParams attn;
  /// Query heads for each key head.
  Divisor group;
  Requests requests;
  PageTable page_table;
  Descales descales;
  /// Requests with at least so many new tokens are left to the prefill kernel.
  int prefill_from = INT32_MAX;
  DirectMask direct_mask;

  ANYMASK_HD PackedRow row(const QTile& tile, int index) const {
    return {index / group, tile.kv_head * group + index % group};
  }

  ANYMASK_HD Range tokens(const QTile& tile) const {
    return {tile.rows.begin / group, (tile.rows.end - 1) / group + 1};
  }

  /// An element's offset in q, `out` or `lse`.
  ANYMASK_HD static int64_t offset(const View& view, const QTile& tile, PackedRow row) {
    return view.offset(tile.request.entry, row.head, tile.request.origin + row.token);
  }

  /// A row past the tile's end stands for its last.
  ANYMASK_HD Pair pair(const QTile& tile, int index, int key) const {
    const auto [token, head] = row(tile, min(index, tile.rows.end - 1));
    const Request& own = tile.request;
    return {own.batch, own.entry, head, own.origin + token, key, token + own.kv_len - own.q_len - key};
  }

  template <Path kPath = Path::kGeneral>
  ANYMASK_HD KeyBounds bounds(const QTile& tile) const {
    const planning::Band band = requests.band(tile.request);
    const int first = tokens(tile).begin, last = tokens(tile).end - 1;
    KeyBounds bounds{
        band.seen_by({first, last + 1}), {}, band.seen_by({first, first + 1}) & band.seen_by({last, last + 1})};
    if (kPath == Path::kFast) return bounds;
    if (attn.plan.is_planned()) return {bounds.outer & attn.plan.valid_ranges(band, tile.request.batch).keys, {}, {}};
    return ANYMASK_RARELY(!direct_mask.empty()) ? bounds & direct_mask.bounds(token(tile, first), token(tile, last))
                                                : bounds;
  }

  /// Whether a plan hides a KV tile that lies within the bounds.
  template <Path kPath = Path::kGeneral>
  ANYMASK_HD bool skips(const QTile& tile, int kv_tile) const {
    return kPath == Path::kGeneral && attn.plan.is_planned() && mask_ref(tile, kv_tile) == kEmptyRef;
  }

  /// The token of a row. A row past the tile's end stands for its last, so that it has a row max like any other.
  ANYMASK_HD int token_of(const QTile& tile, int index) const { return min(index, tile.rows.end - 1) / group; }

  /// What one of the Q tile's tokens sees of a KV tile.
  template <Path kPath = Path::kGeneral>
  ANYMASK_HD KeyBits bits(const QTile& tile, int own, int kv_tile) const {
    if (kPath == Path::kGeneral && attn.plan.is_planned()) return attn.plan.row_bits(mask_ref(tile, kv_tile), own);
    const KeyBits in_band = bits_of(requests.band(tile.request).seen_by({own, own + 1}), kv_tile);
    return kPath == Path::kGeneral && ANYMASK_RARELY(!direct_mask.empty())
               ? in_band & direct_mask.bits(token(tile, own), kv_tile)
               : in_band;
  }

 private:
  ANYMASK_HD static mask::Token token(const QTile& tile, int index) {
    return {tile.request.batch, 0, 1, index, tile.request.q_len, tile.request.kv_len};
  }

  /// Decode uses a plan only when q_len <= 64. One row of mask tiles always fits in the bit pool, so these kernels
  /// never meet an unstored tile.
  ANYMASK_HD int mask_ref(const QTile& tile, int kv_tile) const {
    const planning::PlanView& plan = attn.plan;
    return plan.planned_ref(plan.mask_head(tile.request.batch, tile.kv_head, attn.shape.kv_heads), 0, kv_tile);
  }
};

struct Problem {
  DecodeParams call;
  /// `k` and `v` are [pages, Hkv, page size, dim].
  Tensor q, k, v, out;
  View lse;
  bool batch_invariant, float8_probs;

  /// How many keys are sure to lie together in one page, from each multiple of that number on: 16, 32 or 64; or 0.
  int contiguous_keys() const {
    const PageTable& pages = call.page_table;
    const int run = call.attn.shape.kv_len > pages.size ? std::gcd(int{pages.size}, kMaskTile) : kMaskTile;
    return run >= 16 && pages.count > 0 ? run : 0;
  }

  bool takes_fast_path() const {
    return call.direct_mask.empty() && !call.attn.plan.is_planned() && contiguous_keys() != 0 && !batch_invariant &&
           !call.attn.has_score_mod();
  }

  bool v_aliases_k() const { return aliases(v, k); }
};

/// A forward problem as a decode problem, if it has few enough queries to gain from GQA packing and split-KV. If it is
/// batch invariant, the answer must not depend on the room that the batch has for keys.
inline std::optional<Problem> instead_of(const ForwardProblem& forward) {
  constexpr int kManyKeys = 512;
  const AttentionParams& attn = forward.attn;
  const planning::Shape& shape = attn.shape;
  if (shape.q_len > kMaskTile || (shape.kv_len < kManyKeys && !forward.batch_invariant) || attn.dropout ||
      attn.plan.heads > shape.kv_heads || int64_t{shape.heads} * max(shape.q_len, shape.batch) > kMaxRows)
    return {};
  const DecodeParams call{
      attn, attn.group(), {shape.batch, attn.plan.bands, {}}, {{}, shape.batch, shape.kv_len}, forward.descales};
  return Problem{
      call, forward.q, forward.k, forward.v, forward.out, forward.lse, forward.batch_invariant, forward.float8_probs};
}

}  // namespace anymask::decode
