#include "gpu/common/pdl_passes.h"

#include "gpu/common/launch.cuh"
#include "gpu/common/transposed_values.h"
#include "gpu/ptx/basics.cuh"

namespace anymask::gpu {
namespace {

/// Some rows of one head. A thread takes eight elements of several at a time, so that their loads overlap.
struct DequantiseRows {
  using Workers = Team<kPassThreads>;
  static constexpr int kRows = 64, kAtOnce = 8;
  View to, from, descales;
  int heads, group, length, chunks;

  ANYMASK_DEVICE void operator()(int64_t index) const {
    const Index4 at(index, ceil_div(length, kRows), heads);
    const int head = static_cast<int>(at.c), first = static_cast<int>(at.b) * kRows,
              count = min(kRows, length - first) * chunks;
    const float scale = Descales::of(descales, static_cast<int>(at.a), head / group);
    const auto* source = from.as<Float8>() + from.offset(at.a, head, first);
    auto* target = reinterpret_cast<uint4*>(to.as<BFloat16>() + to.offset(at.a, head, first));
    const auto pair = [&](uint32_t halves) {
      const float2 values = ptx::unpack<Float16>(halves);
      return ptx::pack<BFloat16>(values.x * scale, values.y * scale);
    };
    for (int base = Workers::rank(); base < count; base += kAtOnce * kPassThreads) {
      uint2 held[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int own = min(base + n * kPassThreads, count - 1);
        held[n] = __ldcs(reinterpret_cast<const uint2*>(source + own / chunks * from.strides[2]) + own % chunks);
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const uint2 low = ptx::cvt_e4m3_to_f16(held[n].x), high = ptx::cvt_e4m3_to_f16(held[n].y);
        if (base + n * kPassThreads < count)
          target[base + n * kPassThreads] = {pair(low.x), pair(low.y), pair(high.x), pair(high.y)};
      }
    }
  }
};

/// A warp takes 32 columns of a mask tile, and a thread four of them for 16 keys.
struct TransposeValues {
  using Workers = Team<kWarp>;
  AttentionParams attn;
  View from;
  std::byte* to;
  int dim, stored_dim;

  ANYMASK_DEVICE void operator()(int64_t index) const {
    const Index4 at(index, attn.shape.kv_heads, attn.plan.columns + 1, dim / 32);
    const auto batch = static_cast<int>(at.a), head = static_cast<int>(at.b), tile = static_cast<int>(at.c);
    const int column = static_cast<int>(at.d) * 32 + Workers::rank() / 4 * 4, first_key = Workers::rank() % 4 * 16;
    const Range valid = attn.plan.valid_ranges(attn.plan.bands.of(batch), batch).keys;
    uint32_t rows[16];
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const int key = tile * kMaskTile + first_key + n;
      const Float8* own = from.as<Float8>() + from.offset(batch, head, attn.plan.permutation.token(key)) + column;
      rows[n] = ptx::load_if(reinterpret_cast<const uint32_t*>(own), valid.contains(key) && column < stored_dim, 0U);
    }
    std::byte* slab = to + transposed_slab(attn, batch, head, tile) * dim * kMaskTile;
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      const auto two = [&](int key) { return __byte_perm(rows[key], rows[key + 1], 0x40 + 0x11 * byte); };
      const auto four = [&](int key) { return __byte_perm(two(key), two(key + 8), 0x5410); };
      *reinterpret_cast<uint4*>(slab + TransposedValues<8, kMaskTile>::offset(column + byte, first_key)) = {
          four(0), four(2), four(4), four(6)};
    }
  }
};

template <class Pass>
struct Counted {
  int64_t count;
  Pass pass;
};

template <class Pass>
__global__ __launch_bounds__(kPassThreads) void run_dependent_pass(const __grid_constant__ Counted<Pass> all) {
  ptx::griddep_wait();
  if constexpr (std::is_same_v<Pass, TransposeValues>) ptx::griddep_launch_dependents();
  run_share(all.count, all.pass);
}

template <class Pass>
void launch_pass(const Executor& executor, int64_t count, const Pass& pass) {
  if (count > 0)
    launch<run_dependent_pass<Pass>>(executor, ctas_for<Pass>(count), kPassThreads, 0, Counted<Pass>{count, pass},
                                     Start::kEarly);
}

}  // namespace

Tensor dequantise(Executor& executor, const Tensor& tensor, const View& descales, int group) {
  const auto& shape = tensor.shape;
  const Tensor wide = executor.scratch_tensor(DType::kBFloat16, {shape[0], shape[1], shape[2], shape[3]});
  launch_pass(executor, shape[0] * shape[1] * ceil_div(shape[2], DequantiseRows::kRows),
              DequantiseRows{View(wide), View(tensor), descales, static_cast<int>(shape[1]), group,
                             static_cast<int>(shape[2]), static_cast<int>(shape[3] / 8)});
  return wide;
}

const std::byte* transpose_values(Executor& executor, const AttentionParams& attn, const Tensor& v, int dim) {
  const int64_t slabs = transposed_slab(attn, attn.shape.batch, 0, 0);
  auto* to = executor.scratch<std::byte>(slabs * dim * kMaskTile);
  launch_pass(executor, slabs * (dim / 32), TransposeValues{attn, View(v), to, dim, static_cast<int>(v.shape[3])});
  return to;
}

void combine_splits_early(const Executor& executor, const decode::DecodeParams& call, const decode::StreamK& schedule,
                          const decode::Outputs& outputs) {
  decode::with_combine_pass(call, schedule, outputs,
                            [&](int64_t count, const auto& pass) { launch_pass(executor, count, pass); });
}

}  // namespace anymask::gpu
