#include "attention/gather_passes.h"

#include "core/for_each.h"

namespace anymask::gather {
namespace {

struct CombineRow {
  using Workers = Team<kPassThreads>;
  Results results;
  ScoreOptions options;
  int heads;

  ANYMASK_HD void operator()(int64_t row) const {
    Index4 at(row, heads, results.queries.size());
    at.c += results.queries.begin;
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
  static constexpr int kRun = GradientSums::kRun, kChunk = 8;
  GradientSums sums;
  int first_column, dim;
  float scale;
  View gradient;

  ANYMASK_HD void operator()(int64_t row) const {
    const Index4 at(row, sums.heads, sums.length);
    for (int column = Workers::rank() * kRun; column < dim; column += Workers::size() * kRun) {
      float totals[kRun];
      sums.read_totals(totals, row, first_column + column);
      ANYMASK_UNROLL
      for (int n = 0; n < kRun; ++n) totals[n] *= scale;
#ifdef __CUDA_ARCH__
      if (gradient.dtype != DType::kFloat32) {
        struct alignas(16) Chunk {
          uint16_t at[kChunk];
        } chunks[2];
#pragma unroll
        for (int n = 0; n < kRun; ++n) chunks[n / kChunk].at[n % kChunk] = nearest_bits(totals[n], gradient.dtype);
        auto* to = reinterpret_cast<Chunk*>(gradient.as<uint16_t>() + gradient.offset(at.a, at.b, at.c, column));
        to[0] = chunks[0];
        if (column + kChunk < dim) to[1] = chunks[1];
        continue;
      }
#endif
      ANYMASK_UNROLL
      for (int n = 0; n < kRun; ++n) {
        if (column + n < dim) gradient.store(gradient.offset(at.a, at.b, at.c, column + n), totals[n]);
      }
    }
  }
};

/// A team takes some lists of one union, and searches that for each entry's keys.
struct AddToEntries {
  using Workers = Team<2 * kPassThreads>;
  /// So many of the union's keys, evenly spaced, are searched in shared memory first. Most unions have no more.
  static constexpr int kSamples = 8192, kInFlight = 4;
  Unions unions;
  mask::Lists lists;
  ListSums sums;
  View weights;
  int heads_per_list, kv_len;
  Divisor entries;
  int teams_per_union;

  ANYMASK_HD void operator()(int64_t team) const {
    ANYMASK_TEAM_SHARED int samples[kSamples];
    const auto index = static_cast<int>(team / teams_per_union);
    const Union& own = unions.unions[index];
    if (own.tokens.empty() || own.size == 0) return;
    const int size = own.size, spacing = ceil_div(size, kSamples), sampled = size / spacing;
    const auto key_at = [&](int n) {
      return unions.tiles != nullptr ? unions.tile(index, n).column * kMaskTile : unions.keys_of(index)[n];
    };
    Workers::sync();
    for (int n = Workers::rank(); n < sampled; n += Workers::size()) samples[n] = key_at((n + 1) * spacing - 1);
    Workers::sync();
    const auto keys_below = [&](int key) {
      const int first = count_below(samples, sampled, key) * spacing;
      return first + first_above(min(spacing - 1, size - first), key - 1, [&](int n) { return key_at(first + n); });
    };

    const Range some = Range{0, sums.list(own.tokens.begin, own.tokens.end - 1) + 1}.split(
        static_cast<int>(team % teams_per_union), teams_per_union);
    const int head = own.mask_head / heads_per_list, first_row = own.tokens.begin / sums.q_size;
    const int end = some.end * entries;
    for (int first = some.begin * entries; first < end; first += kInFlight * Workers::size()) {
      const auto unclamped = [&](int n) { return first + n * Workers::size() + Workers::rank(); };
      const auto list = [&](int n) { return min(unclamped(n), end - 1) / entries; };
      const auto offset = [&](const View& view, int n, int entry) {
        return view.offset(own.batch, head, first_row + list(n), entry);
      };
      Range places[kInFlight];

      ANYMASK_UNROLL
      for (int n = 0; n < kInFlight; ++n)
        places[n] = lists.keys(offset(lists.chosen, n, unclamped(n) % entries), kv_len);
      ANYMASK_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        const Range keys = places[n];
        const int place = keys_below(keys.begin);
        const bool is_there =
            unclamped(n) < end && place < size && (spacing == 1 ? samples[place] : key_at(place)) < keys.end;
        places[n] = {place, !is_there ? place : lists.kv_size == 1 ? place + 1 : keys_below(keys.end)};
      }
      // An entry takes its first sum away, and leaves its own number unless a lower one is there. Whichever of several
      // equal entries gets the sums thus knows the first of them.
      const auto slot = [&](int n) {
        return reinterpret_cast<int*>(sums.of(unions, index, list(n)) + places[n].begin);
      };
      int taken[kInFlight], any_repeat = 0;
      ANYMASK_UNROLL
      for (int n = 0; n < kInFlight; ++n)
        taken[n] = places[n].empty() ? 0 : atomic_min(slot(n), INT32_MIN + unclamped(n) % entries);
      ANYMASK_UNROLL
      for (int n = 0; n < kInFlight; ++n) any_repeat |= is_number(taken[n]) ? 1 : 0;
      any_repeat = Workers::bit_or(any_repeat);
      ANYMASK_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        if (places[n].empty() || is_number(taken[n])) continue;
        auto total = bits_as<float>(taken[n]);
        for (int next = 1; next < places[n].size(); ++next) total += bits_as<float>(slot(n)[next]);
        const int entry = any_repeat != 0 ? atomic_min(slot(n), 0) - INT32_MIN : unclamped(n) % entries;
        if (total != 0) atomic_add(weights.as<float>() + offset(weights, n, entry), total);
      }
    }
  }

  /// No sum has such bits, not even NaN.
  ANYMASK_HD static bool is_number(int bits) { return bits < INT32_MIN / 2; }

  /// A binary search whose steps do not depend on the key, so that a warp stays together.
  ANYMASK_HD static int count_below(const int* ascending, int count, int key) {
    int first = 0;
    for (int left = count; left > 1; left -= left / 2) first += ascending[first + left / 2 - 1] < key ? left / 2 : 0;
    return first + (ascending[first] < key ? 1 : 0);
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
  for_each(executor, rows, CombineRow{results, attn.score_options, attn.shape.heads});
}

void write_sums(const Executor& executor, const GradientSums& sums, int first_column, const Tensor& gradient,
                float scale) {
  for_each(executor, sums.rows,
           WriteSums{sums, first_column, static_cast<int>(gradient.shape[3]), scale, View(gradient)});
}

void add_to_entries(const Executor& executor, const Params& call, const mask::Lists& lists, const ListSums& sums,
                    const View& weights) {
  const planning::Shape& shape = call.attn.shape;
  const int mask_heads = shape.heads / call.heads / call.head_sets;
  const auto teams =
      static_cast<int>(min<int64_t>(ceil_div(int64_t{sums.lists} * lists.entries, AddToEntries::kSamples), sums.lists));
  for_each(
      executor, int64_t{call.unions.count} * teams,
      AddToEntries{call.unions, lists, sums, weights, mask_heads / lists.heads, shape.kv_len, lists.entries, teams});
}

void count_steps(const Executor& executor, const Params& call, bool skips_per_warpgroup, StepCounts* counts) {
  for_each(executor, call.unions.count, CountSteps{call.unions, call.heads, skips_per_warpgroup, counts});
}

}  // namespace anymask::gather
