// What the portable gather kernels have in common. A CTA of four warps takes 64 rows. Both sides of every GEMM stream
// through shared memory 64 columns at a time, so one kernel serves every head dim, in 48 KB. Where a result is too wide
// for the registers, several CTAs each compute S, and take a share of its columns.
#pragma once

#include "gpu/common/gather.cuh"
#include "gpu/sm80/cta.cuh"

namespace anymask::sm80 {

inline constexpr int kGatherThreads = 128;

/// The types of q, and of k and v.
struct Float8Inputs {
  bool q, kv;

  explicit Float8Inputs(const gather::Inputs& inputs)
      : q(inputs.q.dtype == DType::kFloat8E4M3), kv(inputs.k.dtype == DType::kFloat8E4M3) {}
};

ANYMASK_HD int slabs_of(const AsyncTensor& tensor, bool is_float8 = false) {
  return ceil_div(tensor.row_bytes, is_float8 ? kMaskTile : 2 * kMaskTile);
}

/// The nth share of some slabs.
ANYMASK_HD Range share_of(int slabs, int n, int each) { return Range{n * each, (n + 1) * each} & Range{0, slabs}; }

/// What each step loads, in this order: Q and K for S; dO and V for dP; Q and K for dK and dQ; and last V for O, or dO
/// for dV.
struct SlabOrder {
  int for_scores, for_dp;
  Range for_keys, for_values;

  ANYMASK_DEVICE int count() const { return for_scores + for_dp + for_keys.size() + for_values.size(); }
};

template <class Element>
class SlabStream {
 public:
  using Slab = tile::SharedTile<Element, kMaskTile, kMaskTile>;

  struct Stage {
    Slab rows, keys;
  };

  static constexpr int kStages = 3;
  using Stages = Stage[kStages];

  /// Only the backward pass has `d_out`.
  ANYMASK_DEVICE SlabStream(const gather::Args& args, Float8Inputs float8, const gather::WorkTile& work,
                            SlabOrder order, Stages& stages, const AsyncTensor* d_out = nullptr)
      : args_(args), float8_(float8), work_(work), order_(order), stages_(stages), d_out_(d_out), next_key_(key(0)) {
    for (int stage = 0; stage < kStages - 1; ++stage) load(stages[stage]);
  }

  ANYMASK_DEVICE static int warp_row() { return ptx::thread_index() / 32 * kWarpRows; }

  /// Waits for the next slabs. Every warp is then done with those before.
  ANYMASK_DEVICE const Stage& next() {
    ptx::cp_async_wait<kStages - 2>();
    __syncthreads();
    const int own = oldest_;
    oldest_ = own == kStages - 1 ? 0 : own + 1;
    load(stages_[own == 0 ? kStages - 1 : own - 1]);
    return stages_[own];
  }

  /// The product of the next so many pairs of slabs.
  ANYMASK_DEVICE void multiply(tile::Accumulator<kMaskTile> (&product)[1], int slabs) {
    tile::clear(product[0]);
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
      const Stage& stage = next();
      tile::warp_gemm<kMaskTile>(product, tile::operand_a(stage.rows, warp_row()), tile::operand_b(stage.keys));
    }
  }

 private:
  ANYMASK_DEVICE int key(int iteration) const {
    return args_.call.unions.key(work_.index, work_.step(iteration), warp_row() + ptx::lane() % kWarpRows);
  }

  ANYMASK_DEVICE void load(Stage& stage) {
    if (iteration_ < work_.iterations()) {
      if (place_ == 0) slot_ = args_.call.slot(work_, next_key_), next_key_ = key(iteration_ + 1);
      const int dp_end = order_.for_scores + order_.for_dp, keys_end = dp_end + order_.for_keys.size();
      const bool is_last = place_ >= keys_end, of_values = is_last || (place_ >= order_.for_scores && place_ < dp_end);
      const int slab = is_last            ? order_.for_values.begin + place_ - keys_end
                       : place_ >= dp_end ? order_.for_keys.begin + place_ - dp_end
                                          : place_ - (of_values ? order_.for_scores : 0);
      if (!is_last || d_out_ != nullptr) {
        const AsyncTensor& tensor = of_values ? *d_out_ : args_.q;
        const int row = work_.rows.begin + warp_row() + ptx::lane() % kWarpRows;
        load(stage.rows, tensor, float8_.q, args_.row(tensor, work_, row, is_live_), slab);
      }
      if (!is_last || d_out_ == nullptr) {
        const AsyncTensor& tensor = of_values ? args_.kv.v : args_.kv.k;
        load(stage.keys, tensor, float8_.kv, slot_.exists() ? tensor.at(slot_.page, work_.kv_head, slot_.row) : nullptr,
             slab);
      }
      if (++place_ == order_.count()) place_ = 0, ++iteration_;
    }
    ptx::cp_async_commit();
  }

  /// Lane n gives the warp's nth row, or null for zeros.
  ANYMASK_DEVICE static void load(Slab& to, const AsyncTensor& tensor, bool is_float8, const std::byte* row, int slab) {
    const int byte = slab * Slab::kRowBytes;
    if (!is_float8)
      return tensor.from_byte(byte).template gather<kWarpRows>(to, warp_row(), row == nullptr ? nullptr : row + byte);
#pragma unroll 1
    for (int column = ptx::lane() / kWarpRows * 8; column < kMaskTile; column += 16) {
      const bool exists = row != nullptr && slab * kMaskTile + column < tensor.row_bytes;
      const uint64_t eight = exists ? *reinterpret_cast<const uint64_t*>(row + slab * kMaskTile + column) : 0;
      const auto element = [&](int n) { return static_cast<float>(Float8{static_cast<uint8_t>(eight >> 8 * n)}); };
      const auto pair = [&](int n) { return ptx::pack<Element>(element(n), element(n + 1)); };
      *reinterpret_cast<uint4*>(to.bytes + Slab::offset(warp_row() + ptx::lane() % kWarpRows, column)) = {
          pair(0), pair(2), pair(4), pair(6)};
    }
  }

  const gather::Args& args_;
  Float8Inputs float8_;
  const gather::WorkTile& work_;
  SlabOrder order_;
  Stages& stages_;
  const AsyncTensor* d_out_;
  bool is_live_ = args_.call.is_live(work_, work_.rows.begin + warp_row() + ptx::lane() % kWarpRows);
  int oldest_ = 0;
  // How far the loads have got.
  int iteration_ = 0, place_ = 0, next_key_;
  decode::Slot slot_;
};

/// A thread's scores of one step, as ScoreMod reaches them. Its keys are not neighbours, so each is looked up.
struct GatheredScores {
  using Value = float;

  const gather::Args& args;
  const gather::WorkTile& work;
  int step, first_row;
  float *values, *derivatives;
  uint32_t visible = args.visible(work, step, first_row);

  /// Turns q·k into scores, with minus infinity for the hidden pairs.
  ANYMASK_DEVICE void modify_and_mask() const {
    const float descale = args.call.descales.of_qk(work.batch, work.kv_head);
    tile::scale_rows(*reinterpret_cast<tile::Accumulator<kMaskTile>*>(values), {descale, descale});
    RuntimeScoreMod::apply(args.call.attn.score_options, *this);
    tile::apply_mask<32>(values, visible, -kInfinity);
  }

  ANYMASK_DEVICE Pair pair(int n) const {
    const int lane = ptx::lane();
    return args.call.pair(work, first_row + fragment_row(lane, n),
                          args.call.unions.key(work.index, step, fragment_column(lane, n)));
  }

  /// A bit for each pair that dropout keeps.
  ANYMASK_DEVICE uint32_t kept() const {
    if (!args.call.attn.dropout) return kAllVisible;
    uint32_t bits = 0;
    for (uint32_t left = visible; left != 0; left &= left - 1)
      bits |= uint32_t{args.call.keeps(pair(lowest_bit(left)))} << lowest_bit(left);
    return bits;
  }

  ANYMASK_DEVICE static float tanh(float x) { return ptx::tanh(x); }

  template <class Change>
  ANYMASK_DEVICE void update(Change change) const {
#pragma unroll
    for (int n = 0; n < 32; ++n) values[n] = change(values[n], derivatives[n]);
  }

  template <class Change>
  ANYMASK_DEVICE void update_with(const View& tensor, Change change) const {
    update_by_pair([&](const Pair& own) { return tensor.real(own.entry, own.head, own.query, own.key); }, change);
  }

  template <class Change>
  ANYMASK_DEVICE void update_by_distance(const View& tensor, Change change) const {
    const float of_head[2] = {tensor.real(work.batch, pair(0).head), tensor.real(work.batch, pair(2).head)};
    float distances[32];
    of_pairs(distances, [](const Pair& own) { return static_cast<float>(own.distance); });
#pragma unroll
    for (int n = 0; n < 32; ++n) values[n] = change(values[n], of_head[half_of(n)], distances[n]);
  }

 private:
  /// The loop is not unrolled, since look-ups are long. That puts the numbers in local memory.
  template <class Number>
  ANYMASK_DEVICE void of_pairs(float (&numbers)[32], Number number) const {
#pragma unroll 4
    for (int n = 0; n < 32; ++n) numbers[n] = (visible >> n & 1) != 0 ? number(pair(n)) : 0;
  }

  template <class Number, class Change>
  ANYMASK_DEVICE void update_by_pair(Number number, Change change) const {
    float numbers[32];
    of_pairs(numbers, number);
#pragma unroll
    for (int n = 0; n < 32; ++n) values[n] = change(values[n], numbers[n]);
  }
};

/// Calls `visit(step, scores)` for each step of a work tile, for the passes that need S but no V.
template <class Element, class Visit>
ANYMASK_DEVICE void for_each_step(const gather::Args& args, Float8Inputs float8, const gather::WorkTile& work,
                                  typename SlabStream<Element>::Stages& stages, Visit visit) {
  const int slabs = slabs_of(args.kv.k);
  SlabStream<Element> stream(args, float8, work, {slabs, 0, {}, {}}, stages);
  for (int iteration = 0; iteration < work.steps.size(); ++iteration) {
    tile::Accumulator<kMaskTile> scores[1], unused;
    const GatheredScores pairs{args,      work,  work.step(iteration), work.rows.begin + stream.warp_row(),
                               scores[0], unused};
    stream.multiply(scores, slabs);
    pairs.modify_and_mask();
    visit(pairs.step, scores[0]);
  }
  ptx::cp_async_wait<0>();
}

}  // namespace anymask::sm80
