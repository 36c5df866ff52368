// What the plain kernels have in common. They follow unions (plan/unions.h), to which any mask can be reduced. A CTA of
// four warps takes 64 rows. Both sides of every GEMM stream through shared memory 64 columns at a time, so one kernel
// serves every head dim. Where a result is too wide for the registers, several CTAs each compute S, and take a share of
// its columns.
#pragma once

#include "gpu/common/gather.cuh"
#include "gpu/common/launch.cuh"
#include "gpu/generic/math.cuh"

namespace anymask::generic {

using gpu::AsyncTensor;

template <class Variant>
using MathOf = Math<typename Variant::Element, Variant::kShape.instruction>;

/// How a call's slabs are loaded.
struct Streaming {
  bool float8_q, float8_kv;
  int key_slabs, value_slabs;
  int stages;

  Streaming(const gather::Inputs& inputs, int stages)
      : float8_q(inputs.q.dtype == DType::kFloat8E4M3),
        float8_kv(inputs.k.dtype == DType::kFloat8E4M3),
        key_slabs(ceil_div(inputs.k.shape[3], kMaskTile)),
        value_slabs(ceil_div(inputs.v.shape[3], kMaskTile)),
        stages(stages) {}
};

/// A kernel's shared memory: some slabs of its own, and then the stages of the stream.
template <class Math, int kOwnSlabs>
struct SharedSlabs {
  using Slab = typename Math::Slab;
  Slab slabs[kOwnSlabs + 2];

  static constexpr int bytes(int stages) { return (kOwnSlabs + 2 * stages) * sizeof(Slab); }

  /// Only the GEMMs on padded slabs have an Exchange.
  static constexpr bool fits(int stages, int gpu_bytes) {
    const bool exchanges = std::is_same_v<Slab, PaddedSlab<typename Slab::Element>>;
    return bytes(stages) + (exchanges ? kThreads / 32 * sizeof(Exchange) : 0) <= gpu_bytes;
  }

  /// Before sm_80 loads are synchronous, and there is little room.
  static int stages_for(const Target& target) {
    if constexpr (sizeof(Slab) == 2 * kMaskTile * kMaskTile) return 3;
    static_assert(fits(1, gpu::kSmallGpu));
    return fits(2, target.shared_bytes) ? 2 : 1;
  }

  ANYMASK_DEVICE Slab* stages() { return slabs + kOwnSlabs; }
};

template <class Kernel>
void launch_ctas(const Executor& executor, int64_t ctas, const typename Kernel::Params& params) {
  require(ctas <= INT32_MAX, "the problem has too many tiles for one call");
  gpu::launch<gpu::run_cta<Kernel>>(executor, static_cast<int>(ctas), kThreads,
                                    Kernel::Shared::bytes(params.streaming.stages), params);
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

template <class Math>
class SlabStream {
 public:
  using Slab = typename Math::Slab;

  struct Stage {
    Slab rows, keys;
  };

  /// Only the backward pass has `d_out`.
  ANYMASK_DEVICE SlabStream(const gather::Args& args, const Streaming& streaming, const gather::WorkTile& work,
                            SlabOrder order, Slab* stages, const AsyncTensor* d_out = nullptr)
      : args_(args),
        streaming_(streaming),
        work_(work),
        order_(order),
        stages_(reinterpret_cast<Stage*>(stages)),
        d_out_(d_out),
        next_key_(key(0)) {
#pragma unroll 1
    for (int stage = 0; stage < streaming.stages - 1; ++stage) load(stages_[stage]);
  }

  /// Waits for the next slabs. Every warp is then done with those before.
  ANYMASK_DEVICE const Stage& next() {
    const int own = oldest_, last = streaming_.stages - 1;
    last == 2 ? ptx::cp_async_wait<1>() : ptx::cp_async_wait<0>();
    __syncthreads();
    oldest_ = own == last ? 0 : own + 1;
    load(stages_[own == 0 ? last : own - 1]);
    if (last == 0) ptx::cp_async_wait<0>(), __syncthreads();
    return stages_[own];
  }

  /// The product of the next so many pairs of slabs.
  ANYMASK_DEVICE void multiply(Sums& product, int slabs) {
    tile::clear(product);
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
      const Stage& stage = next();
      Math::template multiply<false, false>(product, stage.rows, stage.keys);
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
        load(stage.rows, tensor, streaming_.float8_q, args_.row(tensor, work_, row, is_live_), slab);
      }
      if (!is_last || d_out_ == nullptr) {
        const AsyncTensor& tensor = of_values ? args_.kv.v : args_.kv.k;
        load(stage.keys, tensor, streaming_.float8_kv,
             slot_.exists() ? tensor.at(slot_.page, work_.kv_head, slot_.row) : nullptr, slab);
      }
      if (++place_ == order_.count()) place_ = 0, ++iteration_;
    }
    ptx::cp_async_commit();
  }

  /// Lane n gives the warp's nth row, or null for zeros.
  ANYMASK_DEVICE static void load(Slab& to, const AsyncTensor& tensor, bool is_float8, const std::byte* row, int slab) {
    using Element = typename Slab::Element;
    if constexpr (std::is_same_v<Math, generic::Math<Element, Instruction::kMmaSync>>) {
      if (is_float8) return dequantise(to, tensor, row, slab);
    }
    const int byte = slab * kMaskTile * sizeof(Element);
    tensor.from_byte(byte).template gather<kWarpRows>(to, warp_row(), row == nullptr ? nullptr : row + byte);
  }

  ANYMASK_DEVICE static void dequantise(Slab& to, const AsyncTensor& tensor, const std::byte* row, int slab) {
#pragma unroll 1
    for (int column = ptx::lane() / kWarpRows * 8; column < kMaskTile; column += 16) {
      const bool exists = row != nullptr && slab * kMaskTile + column < tensor.row_bytes;
      const uint64_t eight = exists ? *reinterpret_cast<const uint64_t*>(row + slab * kMaskTile + column) : 0;
      const auto element = [&](int n) { return static_cast<float>(Float8{static_cast<uint8_t>(eight >> 8 * n)}); };
      const auto pair = [&](int n) { return ptx::pack<typename Slab::Element>(element(n), element(n + 1)); };
      *reinterpret_cast<uint4*>(to.bytes + Slab::offset(warp_row() + ptx::lane() % kWarpRows, column)) = {
          pair(0), pair(2), pair(4), pair(6)};
    }
  }

  const gather::Args& args_;
  const Streaming& streaming_;
  const gather::WorkTile& work_;
  SlabOrder order_;
  Stage* stages_;
  const AsyncTensor* d_out_;
  bool is_live_ = args_.call.is_live(work_, work_.rows.begin + warp_row() + ptx::lane() % kWarpRows);
  int oldest_ = 0;
  // How far the loads have got.
  int iteration_ = 0, place_ = 0, next_key_;
  decode::Slot slot_;
};

/// A thread's scores of one step, as ScoreMod reaches them. Its keys are not neighbours, so each is looked up.
template <class Variant>
struct GatheredScores {
  using Value = float;

  const gather::Args& args;
  const gather::WorkTile& work;
  int step, first_row;
  float *values, *derivatives;
  uint32_t visible = args.visible(work, step, first_row);

  /// Turns q·k into scores, with minus infinity for the hidden pairs.
  ANYMASK_DEVICE void modify_and_mask() const {
    if constexpr (Variant::kShape.instruction == Instruction::kMmaSync) {
      const float descale = args.call.descales.of_qk(work.batch, work.kv_head);
      tile::scale_rows(*reinterpret_cast<Sums*>(values), {descale, descale});
    }
    RuntimeScoreMod::apply(args.call.attn.score_options, *this);
    tile::apply_mask<32>(values, visible, -kInfinity);
  }

  /// Accumulator n must be visible.
  ANYMASK_DEVICE Pair pair(int n) const {
    const int key = args.call.unions.key(work.index, step, fragment_column(ptx::lane(), n));
    return args.call.attn.score_options.at_positions(args.call.pair(work, row(n), key));
  }

  /// A bit for each pair that dropout keeps.
  ANYMASK_DEVICE uint32_t kept() const {
    if (!args.call.attn.dropout) return kAllVisible;
    uint32_t bits = 0;
    for (uint32_t left = visible; left != 0; left &= left - 1)
      bits |= uint32_t{args.call.keeps(pair(lowest_bit(left)))} << lowest_bit(left);
    return bits;
  }

  /// The instruction has only 11 bits, and Volta lacks it.
  ANYMASK_DEVICE static float tanh(float x) {
    if constexpr (Variant::kShape.instruction == Instruction::kMmaSync) {
      return ptx::tanh(x);
    } else {
      const float square = x * x;
      const float series =
          x + x * square * (-1 / 3.0F + square * (2 / 15.0F + square * (-17 / 315.0F + square * 62 / 2835.0F)));
      return square < 1 / 16.0F ? series : 1 - 2 / (ptx::exp2(2 * kLog2E * x) + 1);
    }
  }

  template <class Change>
  ANYMASK_DEVICE void update(Change change) const {
#pragma unroll
    for (int n = 0; n < 32; ++n) values[n] = change(values[n], derivatives[n]);
  }

  template <class Bias, class Change>
  ANYMASK_DEVICE void update_with(const Bias& bias, Change change) const {
    float elements[32];
    of_pairs(elements, [&](const Pair& own) { return element_of(bias, own); });
#pragma unroll
    for (int n = 0; n < 32; ++n) values[n] = change(values[n], elements[n]);
  }

  template <class Change>
  ANYMASK_DEVICE void update_by_distance(const View& tensor, Change change) const {
    const auto of_row = [&](int n) { return tensor.real(work.batch, args.call.pair(work, row(n)).head); };
    const float of_head[2] = {of_row(0), of_row(2)};
    float distances[32];
    of_pairs(distances, [](const Pair& own) { return static_cast<float>(own.distance); });
#pragma unroll
    for (int n = 0; n < 32; ++n) values[n] = change(values[n], of_head[half_of(n)], distances[n]);
  }

 private:
  ANYMASK_DEVICE int row(int n) const { return first_row + fragment_row(ptx::lane(), n); }

  /// The loop is not unrolled, since look-ups are long. That puts the numbers in local memory.
  template <class Number>
  ANYMASK_DEVICE void of_pairs(float (&numbers)[32], Number number) const {
#pragma unroll 2
    for (int n = 0; n < 32; ++n) numbers[n] = (visible >> n & 1) != 0 ? number(pair(n)) : 0;
  }
};

/// Calls `visit(step, scores)` for each step of a work tile, for the passes that need S but no V.
template <class Variant, class Visit>
ANYMASK_DEVICE void for_each_step(const gather::Args& args, const Streaming& streaming, const gather::WorkTile& work,
                                  SharedSlabs<MathOf<Variant>, 0>& shared, Visit visit) {
  SlabStream<MathOf<Variant>> stream(args, streaming, work, {streaming.key_slabs, 0, {}, {}}, shared.stages());
  for (int iteration = 0; iteration < work.steps.size(); ++iteration) {
    Sums scores, unused;
    const GatheredScores<Variant> pairs{args, work, work.step(iteration), work.rows.begin + warp_row(), scores, unused};
    stream.multiply(scores, streaming.key_slabs);
    pairs.modify_and_mask();
    visit(pairs.step, scores);
  }
  ptx::cp_async_wait<0>();
}

}  // namespace anymask::generic
