// What the gather kernels of every architecture share: their arguments, and the ways out for their results. A warp has
// 16 rows of the Q tile, from some `first_row` on.
#pragma once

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
  }

  /// P, from the score of accumulator n.
  ANYMASK_DEVICE float p(float score, int n) const {
    return ptx::exp2(RowStatistics::log2_p(score, max[half_of(n)], lse_log2[half_of(n)]));
  }
};

/// Scales a warp's rows, and stores them from `first_column` on. Packed rows are no box that TMA could store. So the
/// four lanes of a row trade their pairs until each has 16 contiguous bytes.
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
#pragma unroll
      for (int n = 2 * half; n < kCount; n += 4)
        ptx::store_if(reinterpret_cast<float2*>(to + n / 4 * 8), n / 4 * 8 < columns,
                      {values[n] * factor[half], values[n + 1] * factor[half]});
    }
  }
};

/// Adds a thread's terms to the sums of its two rows, which count from `first_row` or are kNoKey, from `column` on.
template <GradientSums::Order kOrder, int kCount>
ANYMASK_DEVICE void add_to_sums(const GradientSums& sums, int64_t first_row, const int (&rows)[2], int column,
                                const float (&terms)[kCount]) {
  const int lane = ptx::lane() % 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* to = static_cast<float*>(sums.data) + (first_row + rows[half]) * sums.width + column;
#pragma unroll
    for (int base = 0; base < kCount; base += 8) {
      const auto term = [&](int n) { return terms[base + 2 * half + n / 2 * 4 + n % 2]; };
      if constexpr (kOrder == GradientSums::Order::kByFours) {
        ptx::red_add_if(reinterpret_cast<float4*>(to + 2 * base) + lane, rows[half] != kNoKey,
                        {term(0), term(1), term(2), term(3)});
      } else if (rows[half] != kNoKey) {
#pragma unroll
        for (int n = 0; n < 4; ++n) atomicAdd(to + 2 * base + 4 * n + lane, term(n));
      }
    }
  }
}

struct BackwardArgs : Args {
  gpu::AsyncTensor d_out, dq;
  const RowStatistics* statistics;
  GradientSums sums;
  View d_bias;

  BackwardArgs(const BackwardProblem& problem, int rows)
      : Args(problem, rows),
        d_out(problem.d_out),
        dq(problem.dq),
        statistics(problem.statistics),
        sums(problem.sums),
        d_bias(problem.d_bias) {}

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
        atomicMax(sums.largest + row, largest);
      } else {
        const float scale = sums.integer_scale(row);
        auto* to = static_cast<unsigned long long*>(sums.data) + row * sums.width + column + ptx::lane() % 4;
#pragma unroll
        for (int n = 0; n < kCount / 2; ++n)
          atomicAdd(to + 4 * n, static_cast<long long>(__float2int_rn(term(n) * scale)));
      }
    }
  }
};

struct WeightsArgs : Args {
  const RowStatistics* statistics;
  ListSums sums;

  explicit WeightsArgs(const WeightsProblem& problem)
      : Args(problem, kMaskTile), statistics(problem.statistics), sums(problem.sums) {}
};

/// A warp that adds up P over the rows that share a list, which are neighbours, and then adds that to the list's sums.
class ListAdder {
 public:
  ANYMASK_DEVICE ListAdder(const WeightsArgs& args, const WorkTile& work, int first_row)
      : by_tiles_(args.call.unions.tiles != nullptr) {
    const int lane = ptx::lane();
    int lists[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int list = lists[half] =
          args.sums.list(work.first_token, args.call.pair(work, first_row + fragment_row(lane, 2 * half)).query);
      joins_[half] = 0;
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        joins_[half] |= __shfl_down_sync(ptx::kAllLanes, list, distance) == list && lane + distance < 32 ? distance : 0;
      const bool leads = __shfl_up_sync(ptx::kAllLanes, list, 4) != list || lane < 4;
      sums_[half] = leads ? args.sums.of(args.call.unions, work.index, list) : nullptr;
    }
    has_one_list_ = __all_sync(ptx::kAllLanes, lists[0] == lists[1]);
    shares_lists_ = __any_sync(ptx::kAllLanes, (joins_[0] | joins_[1]) != 0);
  }

  ANYMASK_DEVICE void add(int step, const tile::Accumulator<kMaskTile>& p) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && has_one_list_) break;
      float own[16];
#pragma unroll
      for (int n = 0; n < 16; ++n)
        own[n] = p[n / 2 * 4 + 2 * half + n % 2] + (half == 0 && has_one_list_ ? p[n / 2 * 4 + 2 + n % 2] : 0);
      if (by_tiles_) {
        float total[1] = {};
#pragma unroll
        for (int n = 0; n < 16; ++n) total[0] += own[n];
        total[0] = tile::row_sum(total[0]);
        join(total, half);
        if (sums_[half] != nullptr && ptx::lane() % 4 == 0 && total[0] != 0) atomicAdd(sums_[half] + step, total[0]);
        continue;
      }
      join(own, half);
      if (sums_[half] == nullptr) continue;
      float* to = sums_[half] + step * kMaskTile + fragment_column(ptx::lane(), 0);
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        if (own[n] != 0) atomicAdd(to + n / 2 * 8 + n % 2, own[n]);
      }
    }
  }

 private:
  template <int kCount>
  ANYMASK_DEVICE void join(float (&values)[kCount], int half) const {
    if (!shares_lists_) return;
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const float below = __shfl_down_sync(ptx::kAllLanes, values[n], distance);
        if ((joins_[half] & distance) != 0) values[n] += below;
      }
    }
  }

  bool by_tiles_, has_one_list_, shares_lists_;
  /// The distances, in lanes, to the rows that have the same list.
  int joins_[2];
  /// Null but for a list's first row.
  float* sums_[2];
};

}  // namespace anymask::gather
