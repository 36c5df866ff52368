// What the gather kernels of every architecture share: their arguments, and the ways out for their results. A warp has
// 16 rows of the Q tile, from some `first_row` on.
#pragma once

#include <concepts>

#include "attention/gather_problem.h"
#include "gpu/common/decode.cuh"

namespace anymask::gather {

struct Args {
  Params call;
  Schedule schedule;
  gpu::AsyncTensor q;
  decode::PagedKv kv;

  Args(const Inputs& inputs, int rows, int splits = 1)
      : call(inputs.call), schedule(inputs.call, rows, splits), q(inputs.q), kv{inputs.k, inputs.v} {}

  /// A row of a tensor that is laid out as q. It is null unless `wanted`.
  ANYMASK_DEVICE std::byte* row(const gpu::AsyncTensor& tensor, const WorkTile& work, int index, bool wanted) const {
    const Pair own = call.pair(work, index);
    return wanted ? tensor.at(own.entry, own.head, own.query) : nullptr;
  }

  /// A thread's word of mask bits.
  ANYMASK_DEVICE uint32_t visible(const WorkTile& work, int step, int first_row) const {
    const int top = first_row + fragment_row(ptx::lane(), 0);
    return decode::fragment_word<kMaskTile>(call.bits(work, step, top), call.bits(work, step, top + 8));
  }
};

/// The statistics of a thread's two rows. One that is not live gets a P of 0.
struct RowValues {
  float lse_log2[2], delta[2], max[2];
  /// Whether any of the warp's has a huge LSE.
  bool has_huge;

  ANYMASK_DEVICE RowValues(const Params& call, const RowStatistics* statistics, const WorkTile& work, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = first_row + fragment_row(ptx::lane(), 2 * half);
      const Pair row = call.pair(work, index);
      const RowStatistics& own = statistics[call.statistics_tile(row)];
      const bool is_live = call.is_live(work, index);
      lse_log2[half] = is_live ? own.lse_log2[row.query % kMaskTile] : kInfinity;
      delta[half] = is_live ? own.delta[row.query % kMaskTile] : 0;
      max[half] = own.max[row.query % kMaskTile];
    }
    has_huge = __any_sync(ptx::kAllLanes, max[0] != 0 || max[1] != 0);
  }

  /// P, from the score of accumulator n.
  ANYMASK_DEVICE float p(float score, int n) const {
    return ptx::exp2(RowStatistics::log2_p(score, max[half_of(n)], lse_log2[half_of(n)]));
  }

  /// q·k becomes P, where there is no score modifier.
  template <int kCount>
  ANYMASK_DEVICE void recompute_p(float (&scores)[kCount], uint32_t visible, float scale) const {
    if (__any_sync(ptx::kAllLanes, visible != kAllVisible)) tile::apply_mask<kCount>(scores, visible, -kInfinity);
    if (ANYMASK_RARELY(has_huge)) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) scores[n] = p(__fmul_rn(scores[n], scale), n);
    } else {
#pragma unroll
      for (int n = 0; n < kCount; ++n) scores[n] = ptx::exp2(fmaf(scores[n], scale * kLog2E, -lse_log2[half_of(n)]));
    }
  }
};

/// Scales one of a thread's rows, and stores it as far as `columns` from its first.
template <int kCount>
ANYMASK_DEVICE void store_floats(float* to, int columns, const float (&values)[kCount], int half, float factor) {
#pragma unroll
  for (int n = 2 * half; n < kCount; n += 4)
    ptx::store_if(reinterpret_cast<float2*>(to + n / 4 * 8), n / 4 * 8 < columns,
                  {values[n] * factor, values[n + 1] * factor});
}

/// Scales a warp's rows, and stores them from `first_column` on.
template <std::same_as<float> Element, int kCount>
ANYMASK_DEVICE void store_rows(const Args& args, const gpu::AsyncTensor& to, const WorkTile& work, int first_row,
                               int first_column, const float (&values)[kCount], const float (&factor)[2]) {
  const int column = first_column + fragment_column(ptx::lane(), 0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int index = first_row + fragment_row(ptx::lane(), 2 * half);
    store_floats(reinterpret_cast<float*>(args.row(to, work, index, true)) + column,
                 index < work.rows.end ? to.row_bytes / 4 - column : 0, values, half, factor[half]);
  }
}

/// Packed rows are no box that TMA could store. So in 16 bits, the four lanes of a row trade their pairs until each has
/// 16 contiguous bytes.
template <class Element, int kCount>
ANYMASK_DEVICE void store_rows(const Args& args, const gpu::AsyncTensor& to, const WorkTile& work, int first_row,
                               int first_column, const float (&values)[kCount], const float (&factor)[2]) {
  const int lane = ptx::lane(), first_byte = 2 * first_column + lane % 4 * 16;
  const auto trade = [&](uint32_t& low, uint32_t& high, int distance) {
    const bool is_high = (lane & distance) != 0;
    const uint32_t got = __shfl_xor_sync(ptx::kAllLanes, is_high ? low : high, distance);
    low = is_high ? got : low, high = is_high ? high : got;
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int index = first_row + fragment_row(lane, 2 * half);
    std::byte* row = args.row(to, work, index, true) + first_byte;
    const int bytes = index < work.rows.end ? to.row_bytes - first_byte : 0;
#pragma unroll
    for (int base = 0; base < kCount; base += 16) {
      const auto pair = [&](int n) {
        const float* own = values + base + 4 * n + 2 * half;
        return ptx::pack<Element>(own[0] * factor[half], own[1] * factor[half]);
      };
      uint4 chunk{pair(0), pair(1), pair(2), pair(3)};
      trade(chunk.x, chunk.y, 1), trade(chunk.z, chunk.w, 1), trade(chunk.x, chunk.z, 2), trade(chunk.y, chunk.w, 2);
      ptx::store_if(reinterpret_cast<uint4*>(row + 4 * base), 4 * base < bytes, chunk);
    }
  }
}

struct ForwardArgs : Args {
  Results results;
  gpu::AsyncTensor out;

  ForwardArgs(const ForwardProblem& problem, int rows)
      : Args(problem, rows, problem.results.splits), results(problem.results), out(problem.out) {}

  /// Writes the LSE if this warp `leads`, and gives what O must be multiplied by.
  template <class Softmax>
  ANYMASK_DEVICE void finish_rows(float (&factor)[2], const Softmax& softmax, float scale, const WorkTile& work,
                                  int first_row, bool leads = true) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor[half] = results.finish_row(call, work, first_row + fragment_row(ptx::lane(), 2 * half),
                                        softmax.row(half, scale), leads && ptx::lane() % 4 == 0);
    }
  }

  template <class Element, int kCount>
  ANYMASK_DEVICE void store(const WorkTile& work, int first_row, int first_column, const float (&values)[kCount],
                            const float (&factor)[2]) const {
    if (results.splits == 1) return store_rows<Element>(*this, out, work, first_row, first_column, values, factor);
    const int column = first_column + fragment_column(ptx::lane(), 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = first_row + fragment_row(ptx::lane(), 2 * half);
      const int columns = index < work.rows.end ? results.dim - column : 0;
      float* to = results.values + results.place(call, call.pair(work, index), work.split) * results.dim + column;
      store_floats(to, columns, values, half, factor[half]);
    }
  }
};

/// Adds a thread's terms to the sums of its two rows, which count from `first_row` or are kNoKey, from `column` on.
template <GradientSums::Order kOrder, int kCount>
ANYMASK_DEVICE void add_to_sums(const GradientSums& sums, int64_t first_row, const int (&rows)[2], int column,
                                const float (&terms)[kCount]) {
  const int lane = ptx::lane();
  const auto place = [&](int row) { return static_cast<float*>(sums.data) + (first_row + row) * sums.width + column; };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto term = [&](int n) { return terms[n / 2 * 4 + 2 * half + n % 2]; };
    if constexpr (kOrder == GradientSums::Order::kByFours) {
      // L2 adds a quarter faster in whole lines of 128 bytes, and a row's four lanes have only 64. So the lanes of two
      // rows trade, and all eight add to one row and then to the other.
      const bool is_odd = (lane & 4) != 0;
      const int other = __shfl_xor_sync(ptx::kAllLanes, rows[half], 4);
      const int even = is_odd ? other : rows[half], odd = is_odd ? rows[half] : other;
#pragma unroll
      for (int base = 0; base < kCount / 2; base += 8) {
        float first[4], second[4];
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const float low = term(base + n), high = term(base + 4 + n);
          const float got = __shfl_xor_sync(ptx::kAllLanes, is_odd ? low : high, 4);
          first[n] = is_odd ? got : low, second[n] = is_odd ? high : got;
        }
        const auto add = [&](int row, const float* four) {
          ptx::red_add_if(reinterpret_cast<float4*>(place(row)) + base + lane % 8, row != kNoKey,
                          {four[0], four[1], four[2], four[3]});
        };
        add(even, first), add(odd, second);
      }
    } else if (rows[half] != kNoKey) {
      const auto add = [&](GradientSums::Order order) {
        int own = GradientSums::place(order, fragment_column(lane, 0));
        ptx::fence_registers(own);  // or each address is worked out afresh, in 64 bits
        float* first = place(rows[half]) + own;
#pragma unroll
        for (int n = 0; n < kCount / 2; ++n)
          atomicAdd(first + n / 4 * GradientSums::kRun + GradientSums::place(order, n % 4 / 2 * 8 + n % 2), term(n));
      };
      // An sm90 kernel may be adding to the same sums.
      sums.order == GradientSums::Order::kByFours ? add(GradientSums::Order::kByFours) : add(kOrder);
    }
  }
}

struct BackwardArgs : Args {
  gpu::AsyncTensor d_out, dq;
  const RowStatistics* statistics;
  GradientSums sums;
  BiasGradients d_biases;

  BackwardArgs(const BackwardProblem& problem, int rows, int splits = 1)
      : Args(problem, rows, splits),
        d_out(problem.d_out),
        dq(problem.dq),
        statistics(problem.statistics),
        sums(problem.sums),
        d_biases(problem.d_biases) {}

  /// `add_to_sums` for dK or dV, in any mode.
  template <GradientSums::Order kOrderOfFloats, int kCount>
  ANYMASK_DEVICE void add(int64_t first_key, const int (&keys)[2], int column, const float (&terms)[kCount]) const {
    if (ANYMASK_RARELY(sums.mode != GradientSums::Mode::kFloats)) return add_repeatably(first_key, keys, column, terms);
    add_to_sums<kOrderOfFloats>(sums, first_key, keys, column, terms);
  }

 private:
  template <int kCount>
  ANYMASK_DEVICE void add_repeatably(int64_t first_key, const int (&keys)[2], int column,
                                     const float (&terms)[kCount]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (keys[half] == kNoKey) continue;
      const int64_t row = first_key + keys[half];
      const auto term = [&](int n) { return terms[n / 2 * 4 + 2 * half + n % 2]; };
      if (sums.mode == GradientSums::Mode::kLargest) {
        uint32_t largest = 0;  // as bits, so that NaN wins
#pragma unroll
        for (int n = 0; n < kCount / 2; ++n) largest = anymask::max(largest, bits_as<uint32_t>(term(n)) & 0x7fffffff);
        atomicMax(&sums.largest_of(row, column), largest);
      } else {
        const float scale = sums.integer_scale(row, column);
        auto* to = static_cast<unsigned long long*>(sums.data) + row * sums.width + column + ptx::lane() % 4;
#pragma unroll
        for (int n = 0; n < kCount / 2; ++n)
          atomicAdd(to + 4 * n, static_cast<long long>(__float2int_rn(term(n) * scale)));
      }
    }
  }
};

}  // namespace anymask::gather
