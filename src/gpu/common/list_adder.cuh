// How the kernels of `index_weights` add up P for each list.
#pragma once

#include "gpu/common/gather.cuh"

namespace anymask::gather {

struct WeightsArgs : Args {
  const RowStatistics* statistics;
  ListSums sums;

  WeightsArgs(const WeightsProblem& problem, int rows)
      : Args(problem, rows), statistics(problem.statistics), sums(problem.sums) {}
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
      sums_[half] = args.sums.of(args.call.unions, work.index, list), leads_[half] = leads;
    }
    has_one_list_ = __all_sync(ptx::kAllLanes, lists[0] == ptx::uniform(lists[0]) && lists[1] == lists[0]);
    shares_lists_ = __any_sync(ptx::kAllLanes, (joins_[0] | joins_[1]) != 0);
  }

  ANYMASK_DEVICE void add(int step, const tile::Accumulator<kMaskTile>& p) const {
    if (!by_tiles_ && has_one_list_) {
      const float2 sums = column_sums(p);
      return add_pair(sums_[0] + step * kMaskTile + 2 * ptx::lane(), true, sums.x, sums.y);
    }
    float rows[2][16];
#pragma unroll
    for (int n = 0; n < 32; ++n) rows[half_of(n)][n / 4 * 2 + n % 2] = p[n];
    if (by_tiles_) return add_to_tile(step, rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      join(rows[half], half);
      float* to = sums_[half] + step * kMaskTile + fragment_column(ptx::lane(), 0);
#pragma unroll
      for (int n = 0; n < 16; n += 2) add_pair(to + 4 * n, leads_[half], rows[half][n], rows[half][n + 1]);
    }
  }

  /// Over the warp's rows, of columns 2 * lane and the next. In each round, lanes give half of their columns to those
  /// of other rows.
  ANYMASK_DEVICE static float2 column_sums(const tile::Accumulator<kMaskTile>& p) {
    float own[16];
#pragma unroll
    for (int n = 0; n < 16; ++n) own[n] = p[n / 2 * 4 + n % 2] + p[n / 2 * 4 + 2 + n % 2];
    halve<8>(own), halve<4>(own), halve<2>(own);
    return {own[0], own[1]};
  }

 private:
  ANYMASK_DEVICE void add_to_tile(int step, const float (&rows)[2][16]) const {
    float totals[2][1];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float partial[4] = {};
#pragma unroll
      for (int n = 0; n < 16; ++n) partial[n % 4] += rows[half][n];
      totals[half][0] = (partial[0] + partial[1]) + (partial[2] + partial[3]);
    }
    if (has_one_list_) {
      float total = totals[0][0] + totals[1][0];
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) total += __shfl_xor_sync(ptx::kAllLanes, total, distance);
      return ptx::red_add_if(sums_[0] + step, ptx::lane() == 0, total);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      totals[half][0] = tile::row_sum(totals[half][0]);
      join(totals[half], half);
      ptx::red_add_if(sums_[half] + step, leads_[half] && ptx::lane() % 4 == 0 && totals[half][0] != 0,
                      totals[half][0]);
    }
  }

  template <int kKept>
  ANYMASK_DEVICE static void halve(float* own) {
    const bool is_high = (ptx::lane() & 2 * kKept) != 0;
#pragma unroll
    for (int n = 0; n < kKept; ++n) {
      const float low = own[n], high = own[kKept + n];
      own[n] = (is_high ? high : low) + __shfl_xor_sync(ptx::kAllLanes, is_high ? low : high, 2 * kKept);
    }
  }

  ANYMASK_DEVICE static void add_pair(float* to, bool wanted, float first, float second) {
    ptx::red_add_if(reinterpret_cast<float2*>(to), wanted && first + second != 0, {first, second});
  }

  /// Gives a list's first row the sum of its rows.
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
  /// Whether a row is the first of its list.
  bool leads_[2];
  float* sums_[2];
};

}  // namespace anymask::gather
