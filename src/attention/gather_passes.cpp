#include "attention/gather_passes.h"

#include "core/for_each.h"

namespace anymask::gather {
namespace {

struct CombineRow {
  using Workers = Team<kPassThreads>;
  Results results;
  ScoreOptions options;
  int heads, q_len;

  ANYMASK_HD void operator()(int64_t row) const {
    const Index4 at(row, heads, q_len);
    const SoftmaxState* parts = results.sums + row * results.splits;
    SoftmaxState all{-kInfinity, 0};
    for (int split = 0; split < results.splits; ++split) all.max = fmaxf(all.max, parts[split].max);
    for (int split = 0; split < results.splits; ++split) all.sum += parts[split].sum * parts[split].rescale(all.max);
    const RowResult total = finish_row(all, options.sink(static_cast<int>(at.b)));
    if (Workers::leads() && results.lse) results.lse.store(results.lse.offset(at.a, at.b, at.c), total.lse);
    for (int column = Workers::rank(); column < results.dim; column += Workers::size()) {
      const float* values = results.values + row * results.splits * results.dim + column;
      float sum = 0;
      for (int64_t split = 0; split < results.splits; ++split)
        sum += values[split * results.dim] * parts[split].rescale(all.max);
      results.out.store(results.out.offset(at.a, at.b, at.c, column), sum * total.normaliser);
    }
  }
};

/// On a GPU, a gradient's rows are whole, aligned chunks of 16 bytes.
struct WriteSums {
  using Workers = Team<8>;
  static constexpr int kChunk = 8;
  GradientSums sums;
  int first_column, dim;
  View gradient;

  ANYMASK_HD void operator()(int64_t row) const {
    const Index4 at(row, sums.heads, sums.length);
    for (int column = Workers::rank() * kChunk; column < dim; column += Workers::size() * kChunk) {
#ifdef __CUDA_ARCH__
      struct alignas(16) {
        uint16_t at[kChunk];
      } chunk;
#pragma unroll
      for (int n = 0; n < kChunk; ++n)
        chunk.at[n] = nearest_bits(sums.total(row, first_column + column + n), gradient.dtype);
      *reinterpret_cast<decltype(chunk)*>(gradient.as<uint16_t>() + gradient.offset(at.a, at.b, at.c, column)) = chunk;
#else
      for (int n = column; n < min(column + kChunk, dim); ++n)
        gradient.store(gradient.offset(at.a, at.b, at.c, n), sums.total(row, first_column + n));
#endif
    }
  }
};

struct AddToEntries {
  using Workers = Team<kWarp>;
  Unions unions;
  mask::Lists lists;
  ListSums sums;
  View weights;
  int heads_per_list, kv_len;

  ANYMASK_HD void operator()(int64_t flat) const {
    const auto index = static_cast<int>(flat / sums.lists), list = static_cast<int>(flat % sums.lists);
    const Union& own = unions.unions[index];
    if (own.tokens.empty() || list > sums.list(own.tokens.begin, own.tokens.end - 1)) return;
    const int head = own.mask_head / heads_per_list, row = own.tokens.begin / sums.q_size + list, size = own.size;
    float* of_list = sums.of(unions, index, list);
    const auto key_at = [&](int n) {
      return unions.tiles != nullptr ? unions.tile(index, n).column * kMaskTile : unions.keys_of(index)[n];
    };

    // An entry takes its sums away, which leaves nothing for a later one that is equal.
    for (int first = 0; first < lists.entries; first += Workers::size()) {
      const int entry = first + Workers::rank();
      const Range keys = entry < lists.entries ? lists.keys(lists.chosen.offset(own.batch, head, row, entry), kv_len)
                                               : Range{kv_len, kv_len};
      float total = 0;
      if (Workers::is_first_with(keys.begin)) {
        for (int n = first_above(size, keys.begin - 1, key_at); n < size && key_at(n) < keys.end; ++n)
          total += of_list[n], of_list[n] = 0;
      }
      if (total != 0) atomic_add(weights.as<float>() + weights.offset(own.batch, head, row, entry), total);
      Workers::sync();
    }
  }
};

struct CountSteps {
  using Workers = Team<kWarp>;
  Unions unions;
  int heads;
  bool skips_per_warpgroup;
  StepCounts* totals;

  ANYMASK_HD void operator()(int64_t own_index) const {
    const auto index = static_cast<int>(own_index);
    const Union& own = unions.unions[index];
    StepCounts counts{};
    for (int step = Workers::rank(); step < own.steps; step += Workers::size()) {
      counts.steps += ceil_div(unions.tokens * heads, kMaskTile);
      if (skips_per_warpgroup && unions.tiles != nullptr && unions.tokens * heads > kMaskTile) {
        for (const uint8_t state : unions.tile(index, step).states) counts.steps -= state == kEmpty;
      }
      for (int token = 0; token < own.tokens.size(); ++token) {
        const KeyBits bits = unions.bits(index, step, token);
        counts.visible_pairs +=
            int64_t{heads} * (count_bits(static_cast<uint32_t>(bits)) + count_bits(bits >> kWordBits));
      }
    }
    counts = {Workers::sum(counts.steps), Workers::sum(counts.visible_pairs)};
    if (Workers::leads())
      atomic_add(&totals->steps, counts.steps), atomic_add(&totals->visible_pairs, counts.visible_pairs);
  }
};

}  // namespace

void combine_splits(const Executor& executor, const AttentionParams& attn, const Results& results, int64_t rows) {
  for_each(executor, rows, CombineRow{results, attn.score_options, attn.shape.heads, attn.shape.q_len});
}

void write_sums(const Executor& executor, const GradientSums& sums, int first_column, const Tensor& gradient) {
  for_each(executor, sums.rows, WriteSums{sums, first_column, static_cast<int>(gradient.shape[3]), View(gradient)});
}

void add_to_entries(const Executor& executor, const Params& call, const mask::Lists& lists, const ListSums& sums,
                    const View& weights) {
  const planning::Shape& shape = call.attn.shape;
  const int mask_heads = shape.heads / call.heads / call.head_sets;
  for_each(executor, int64_t{call.unions.count} * sums.lists,
           AddToEntries{call.unions, lists, sums, weights, mask_heads / lists.heads, shape.kv_len});
}

void count_steps(const Executor& executor, const Params& call, bool skips_per_warpgroup, StepCounts* counts) {
  for_each(executor, call.unions.count, CountSteps{call.unions, call.heads, skips_per_warpgroup, counts});
}

}  // namespace anymask::gather
