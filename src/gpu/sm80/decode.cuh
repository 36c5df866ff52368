// The decode kernel on cp.async and mma.sync: the portable back end's, and Hopper's for an FP8 cache.
//
// A CTA of four warps streams keys through a ring of stages, and a warp takes 16 rows by 16 keys at a time. With 64
// GQA-packed rows each warp has its own. With fewer they share the rows, split the keys, and combine at the end:
//
//   up to 16 rows      up to 32 rows      up to 64 rows       (keys across, rows down)
//   | 0 | 1 | 2 | 3 |  | 0 | 2 | 0 | 2 |  | 0 | 0 | 0 | 0 |
//                      | 1 | 3 | 1 | 3 |  | 1 | 1 | 1 | 1 | ...
//
// MLA's 512 columns of O are too many for a warp, so two compute the same P and keep half each.
#pragma once

#include "gpu/common/decode.cuh"
#include "gpu/sm80/cta.cuh"
#include "gpu/tile/float8_gemm.cuh"
#include "gpu/tile/softmax.cuh"

namespace anymask::sm80 {

using namespace decode;

struct DecodeKernelParams {
  int stages, stage_bytes;
  bool v_aliases_k;
  DecodeArgs args;
};

template <class Kernel>
__global__ __launch_bounds__(kLoadThreads,
                             Kernel::kCtas) void run_decode(const __grid_constant__ DecodeKernelParams params) {
  extern __shared__ __align__(1024) std::byte memory[];
  Kernel(params, memory).run();
}

template <class Variant>
class DecodeKernel {
  /// The cache's type. FP8 is dequantised in registers to float16, which holds it exactly. wgmma would need that done
  /// in shared memory, which has not the bandwidth.
  using Stored = typename Variant::Element;
  static constexpr DecodeShape kShape = Variant::kShape;
  static constexpr int kDim = kShape.dim, kKeys = kShape.stage_keys, kShares = kShape.column_shares;
  static constexpr int kColumns = kShape.value_dim / kShares, kWorkers = kLoadWarps / kShares;
  static constexpr int kSlice = 16, kOwnKeys = kKeys / kLoadWarps, kStagesPerTile = kMaskTile / kKeys,
                       kPerWord = 2 / sizeof(Stored);
  static constexpr bool kFloat8 = kPerWord == 2, kHoldsQueries = kShares == 1;
  static constexpr auto kSwizzle = kDim / kPerWord % 64 == 0 ? ptx::Swizzle::k128 : ptx::Swizzle::k64;
  using Element = std::conditional_t<kFloat8, Float16, Stored>;

  using LongSum = tile::LongSum<Element, kColumns / 2>;

  /// The warps' partial results, which take the place of the stages when a work tile ends.
  struct Sums {
    float values[kLoadWarps][kWarpRows][kColumns + 8];
    SoftmaxState rows[kLoadWarps][kWarpRows];
  };

 public:
  using KeyTile = tile::SharedTile<Element, kKeys, kDim / kPerWord, kSwizzle>;
  using ValueTile = tile::SharedTile<Element, kKeys, kShape.value_dim / kPerWord, kSwizzle>;
  static constexpr int kCtas = kShape.ctas_per_sm, kMaxStages = 6;
  static constexpr int kQueryBytes = kHoldsQueries ? 0 : kWarpRows * kDim * 2;

  static void launch(Executor& executor, const Problem& given, const Target& target) {
    Problem problem = given;
    if constexpr (kFloat8) problem.q = given.q.dtype == given.k.dtype ? gpu::dequantise(executor, given.q) : given.q;
    const int stage_bytes = sizeof(KeyTile) + (problem.v_aliases_k() ? 0 : sizeof(ValueTile));
    const auto bytes = [&](int stages) { return kQueryBytes + max<int>(stages * stage_bytes, sizeof(Sums)); };
    const auto ctas = [&](int stages) { return min(gpu::ctas_that_fit(target.shared_bytes, bytes(stages)), kCtas); };
    // As many stages as cost no CTA, but two if they fit at all.
    int stages = ctas(2) > 0 ? 2 : 1;
    while (stages < kMaxStages && ctas(stages + 1) == ctas(stages)) ++stages;
    const DecodeArgs args = DecodeArgs::make(executor, problem, kShape.rows, ctas(stages) * target.sm_count);
    gpu::launch<run_decode<DecodeKernel>>(executor, args.schedule.ctas(), kLoadThreads, bytes(stages),
                                          DecodeKernelParams{stages, stage_bytes, problem.v_aliases_k(), args});
    if constexpr (Variant::kArch == 90) {
      gpu::combine_splits_early(executor, args.call, args.schedule, args.outputs);
    } else {
      combine_splits(executor, args.call, args.schedule, args.outputs);
    }
  }

  ANYMASK_DEVICE DecodeKernel(const DecodeKernelParams& params, std::byte* memory)
      : params_(params), args_(params.args), call_(params.args.call), memory_(memory), warp_(ptx::warp()) {}

  ANYMASK_DEVICE void run() {
    ptx::griddep_launch_dependents();
    auto& finder = *reinterpret_cast<StartFinder*>(memory_);
    finder.find(args_, [] { __syncthreads(); });
    __syncthreads();
    const Start start = finder.start();
    args_.schedule.for_each_work_tile(call_, blockIdx.x, start, threadIdx.x == 0, [&](const WorkTile& work) {
      const int rows = work.tile.rows.size();
      row_warps_ = rows <= kWarpRows ? 1 : rows <= 2 * kWarpRows ? 2 : 4;
      __syncthreads();
      mainloop(work);
      __syncthreads();
      share_partial_results();
      __syncthreads();
      for (int row = warp_; row < rows; row += kLoadWarps) write_row(work, row);
    });
  }

 private:
  /// Iteration n loads the stage that is `ahead` of the one that it uses. Most have contiguous keys, and no masking or
  /// score modifier. They have a loop of their own, which is short enough to stay in the instruction cache.
  ANYMASK_DEVICE void mainloop(const WorkTile& work) {
    const int ahead = params_.stages - 1, count = work.iterations.size() * kStagesPerTile;
    tile::clear(out_[0]);
    softmax_.restart();
    typename LongSum::Totals totals;
    LongSum long_sum(totals);
    for (int n = -ahead, filled = 0, used = 0; n < count; ++n) {
      for (const int end = n > 0 ? end_of_fast_iterations(work, n, ahead) : n; n < end; ++n) {
        wait_for_stage(ahead - 1);
        load_run(n + ahead, stage(filled));
        ptx::cp_async_commit();
        attend<true>(work, n, stage(used), long_sum);
      }
      if (n >= 0) wait_for_stage(ahead - 1);
      if ((n + ahead) % 32 == 0)
        look_ahead(work, n + ahead, count), long_sum.template count<32 / kStagesPerTile>(out_[0]);
      if (n + ahead < count) load(work, n + ahead, stage(filled));
      ptx::cp_async_commit();
      if (n == -ahead) read_queries(work.tile);
      if (ahead == 0) wait_for_stage(0);
      if (n >= 0) attend<false>(work, n, stage(used), long_sum);
    }
    long_sum.finish(out_[0]);
  }

  /// They end before the next `look_ahead`, and before the work tile does. If a KV tile and a later one are both full,
  /// so are those between.
  ANYMASK_DEVICE int end_of_fast_iterations(const WorkTile& work, int n, int ahead) const {
    const int lane = (n + ahead) % 32;
    const uint32_t runs = __ballot_sync(ptx::kAllLanes, runs_.k != nullptr) >> lane;
    const bool is_fast = !args_.has_score_mod && ahead > 0 && lane > 0 && work.full.contains(kv_tile_of(work, n));
    return is_fast ? n + lowest_bit(~runs) : n;
  }

  /// Gives a stage, and moves its index on.
  ANYMASK_DEVICE std::byte* stage(int& index) const {
    std::byte* own = memory_ + kQueryBytes + index * params_.stage_bytes;
    index = index + 1 == params_.stages ? 0 : index + 1;
    return own;
  }

  ANYMASK_DEVICE void wait_for_stage(int pending) const {
    pending >= 4   ? ptx::cp_async_wait<4>()
    : pending >= 2 ? ptx::cp_async_wait<2>()
    : pending == 1 ? ptx::cp_async_wait<1>()
                   : ptx::cp_async_wait<0>();
    // With few rows, a warp uses just the keys that it has copied itself.
    kOwnKeys == kSlice&& row_warps_ == 1 ? __syncwarp() : ptx::sync_cta();
  }

  ANYMASK_DEVICE static int kv_tile_of(const WorkTile& work, uint32_t n) {
    return work.kv_tiles.at(work.iterations.begin + n / kStagesPerTile);
  }
  ANYMASK_DEVICE static int first_key(const WorkTile& work, uint32_t n) {
    return kv_tile_of(work, n) * kMaskTile + n % kStagesPerTile * kKeys;
  }

  ANYMASK_DEVICE static KeyTile& keys(std::byte* stage) { return *reinterpret_cast<KeyTile*>(stage); }
  ANYMASK_DEVICE ValueTile& values(std::byte* stage) const {
    return *reinterpret_cast<ValueTile*>(stage + (params_.v_aliases_k ? 0 : sizeof(KeyTile)));
  }

  /// Each lane finds this warp's keys and values for one of the next 32 stages, if they lie in one page and are all
  /// wanted.
  ANYMASK_DEVICE void look_ahead(const WorkTile& work, int n, int count) {
    n += ptx::lane();
    const bool is_run = args_.contiguous_keys != 0 && n < count && work.full.contains(kv_tile_of(work, n));
    runs_ = args_.locate(work, first_key(work, n) + warp_ * kOwnKeys, is_run);
  }

  ANYMASK_DEVICE void load_run(int n, std::byte* stage) const {
    args_.kv.load_run<kOwnKeys>(keys(stage), values(stage), params_.v_aliases_k, warp_ * kOwnKeys, runs_, n);
  }

  ANYMASK_DEVICE void load(const WorkTile& work, int n, std::byte* stage) const {
    if (ptx::shuffle(runs_.k, n) != nullptr) return load_run(n, stage);
    if (call_.skips(work.tile, kv_tile_of(work, n))) return;
    const int row = warp_ * kOwnKeys, key = first_key(work, n) + row + ptx::lane() % kOwnKeys;
    const PagedKv::Address own = args_.locate(work, key, work.bounds.contains(key));
    args_.kv.gather<kOwnKeys>(keys(stage), values(stage), params_.v_aliases_k, row, own);
  }

  ANYMASK_DEVICE int worker() const { return warp_ / kShares; }
  ANYMASK_DEVICE int first_row(const QTile& tile) const {
    return tile.rows.begin + (worker() & (row_warps_ - 1)) * kWarpRows;
  }
  ANYMASK_DEVICE int key_shares() const { return kWorkers >> row_warps_ / 2; }

  template <bool kFast>
  ANYMASK_DEVICE void attend(const WorkTile& work, int n, std::byte* stage, const LongSum& long_sum) {
    const QTile& tile = work.tile;
    const int first = first_key(work, n), row = first_row(tile);
    const bool partial = !kFast && !work.full.contains(kv_tile_of(work, n));
    if (row >= tile.rows.end) return;
    KeyBits top = 0, bottom = 0;
    if (partial) {
      if (call_.skips(tile, first / kMaskTile)) return;
      const KeyBits bits =
          call_.bits(tile, call_.token_of(tile, row + ptx::lane() % 16), first / kMaskTile) >> first % kMaskTile;
      top = __shfl_sync(ptx::kAllLanes, bits, ptx::lane() / 4),
      bottom = __shfl_sync(ptx::kAllLanes, bits, ptx::lane() / 4 + 8);
    }
    for (int key = (worker() >> row_warps_ / 2) * kSlice; key < kKeys; key += key_shares() * kSlice) {
      tile::Accumulator<kSlice> scores[1] = {};
      score(scores, tile::operand_b(keys(stage), key));
      const uint32_t visible = partial ? fragment_word<kSlice>(top >> key, bottom >> key) : kAllVisible;
      if (!kFast && args_.has_score_mod) modify_scores(scores[0], visible, call_, tile, row, first + key);
      if (partial) tile::apply_mask<kSlice / 2>(scores[0], visible, -kInfinity);
      tile::Packed<kSlice> p[1];
      float factor[2] = {1, 1};
      if (ANYMASK_RARELY(softmax_.step(scores[0], p[0], factor, args_.scale())))
        tile::scale_rows(out_[0], factor), long_sum.scale_rows(factor);
      const auto own_values = tile::operand_b<true>(values(stage), warp_ % kShares * kColumns / kPerWord, key);
      if constexpr (kFloat8) {
        tile::float8_pv_gemm(out_[0], p[0], own_values);
      } else {
        tile::warp_gemm<kSlice>(out_, p, own_values);
      }
    }
  }

  /// The left operand of Q Kᵀ: each thread's own fragments, in its registers or in shared memory.
  struct Queries {
    std::conditional_t<kHoldsQueries, uint4[kDim / 16], uint4*> held;

    ANYMASK_DEVICE uint4& at(int k) { return held[kHoldsQueries ? k / 16 : 2 * k]; }
    ANYMASK_DEVICE void load(uint32_t (&cta)[4], int /*index*/, int k) const {
      const uint4 own = held[kHoldsQueries ? k / 16 : 2 * k];
      cta[0] = own.x, cta[1] = own.y, cta[2] = own.z, cta[3] = own.w;
    }
  };

  template <class Keys>
  ANYMASK_DEVICE void score(tile::Accumulator<kSlice> (&scores)[1], const Keys& own_keys) const {
    if constexpr (kFloat8) {
      tile::float8_qk_gemm<kDim>(scores[0], queries_, own_keys);
      tile::scale_rows(scores[0], row_scale_);
    } else {
      tile::warp_gemm<kDim>(scores, queries_, own_keys);
    }
  }

  ANYMASK_DEVICE void read_queries(const QTile& tile) {
    const int lane = ptx::lane(), row = first_row(tile) + lane / 4;
    const std::byte* rows[2] = {args_.query(tile, row), args_.query(tile, row + 8)};
    const auto read = [&](int k, int n) {
      const int byte = 2 * (k + (kFloat8 ? tile::float8_depth(lane, 2 * n) : fragment_column(lane, 2 * n)));
      return ptx::load_if(reinterpret_cast<const uint32_t*>(rows[n % 2] + byte),
                          rows[n % 2] != nullptr && byte < args_.q.row_bytes, 0U);
    };
    // bfloat16 has the wider range, so each row goes into float16 times a power of two.
    const bool converts = kFloat8 && args_.outputs.out.dtype == DType::kBFloat16;
    float gain[2] = {1, 1};
    if (converts) {
      float largest[2] = {0x1p-100F, 0x1p-100F};
#pragma unroll
      for (int n = 0; n < kDim / 4; ++n) {
        const float2 pair = ptx::unpack<BFloat16>(read(n / 4 * 16, n % 4));
        largest[n % 2] = fmaxf(largest[n % 2], fmaxf(fabsf(pair.x), fabsf(pair.y)));
      }
      for (int half = 0; half < 2; ++half)
        gain[half] =
            0x1p14F / bits_as<float>(bits_as<uint32_t>(min(tile::row_max(largest[half]), 0x1p125F)) & 0x7f800000);
    }
    for (int half = 0; half < 2; ++half)
      row_scale_[half] = kFloat8 ? call_.descales.of_qk(tile.request.batch, tile.kv_head) / gain[half] : 1;
    const auto fragment = [&](int k, int n) {
      const uint32_t given = read(k, n);
      const float2 pair = ptx::unpack<BFloat16>(given);
      return converts ? ptx::pack<Float16>(pair.x * gain[n % 2], pair.y * gain[n % 2]) : given;
    };
    if constexpr (!kHoldsQueries) queries_.held = reinterpret_cast<uint4*>(memory_) + lane;
#pragma unroll
    for (int k = 0; k < kDim; k += kHoldsQueries ? 16 : 16 * kLoadWarps) {
      const int own = kHoldsQueries ? k : k + 16 * warp_;
      queries_.at(own) = {fragment(own, 0), fragment(own, 1), fragment(own, 2), fragment(own, 3)};
    }
  }

  ANYMASK_DEVICE Sums& sums() const { return *reinterpret_cast<Sums*>(memory_ + kQueryBytes); }

  ANYMASK_DEVICE void share_partial_results() const {
    const int lane = ptx::lane();
#pragma unroll
    for (int n = 0; n < kColumns / 2; ++n) {
      sums().values[warp_][fragment_row(lane, n)][kFloat8 ? tile::float8_column(lane, n) : fragment_column(lane, n)] =
          out_[0][n];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SoftmaxState own = softmax_.row(half, args_.scale());
      if (lane % 4 == 0) sums().rows[warp_][fragment_row(lane, 2 * half)] = own;
    }
  }

  /// A warp combines the partial results of the warps that shared a row.
  ANYMASK_DEVICE void write_row(const WorkTile& work, int index) const {
    const int row = index % kWarpRows, first = index / kWarpRows * kShares, step = row_warps_ * kShares;
    SoftmaxState all{-kInfinity, 0};
    for (int warp = first; warp < kLoadWarps; warp += step) all.max = fmaxf(all.max, sums().rows[warp][row].max);
    for (int warp = first; warp < kLoadWarps; warp += step)
      all.sum += sums().rows[warp][row].sum * sums().rows[warp][row].rescale(all.max);
    index += work.tile.rows.begin;
    const float factor = args_.outputs.finish_row(call_, work.tile, work.split, index, all, ptx::lane() == 0);
    for (int column = 4 * ptx::lane(); column < kShape.value_dim; column += 4 * 32) {
      Four total{};
      for (int warp = first + column / kColumns; warp < kLoadWarps; warp += step) {
        total.add(reinterpret_cast<const Four&>(sums().values[warp][row][column % kColumns]),
                  sums().rows[warp][row].rescale(all.max));
      }
      args_.outputs.write(call_, work.tile, work.split, index, column, total, factor);
    }
  }

  const DecodeKernelParams& params_;
  const DecodeArgs& args_;
  const DecodeParams& call_;
  std::byte* memory_;
  int warp_, row_warps_;
  PagedKv::Address runs_;
  Queries queries_;
  float row_scale_[2];
  tile::Softmax<Element> softmax_;
  tile::Accumulator<kColumns> out_[1];
};

}  // namespace anymask::sm80
