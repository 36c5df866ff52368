#include "attention/backward_preprocess.h"

#include "core/check.h"
#include "core/divisor.h"
#include "core/for_each.h"

namespace anymask {
namespace {

/// Rows are taken a few of each head at a time, so that neighbours in memory are read together in either layout.
struct PreprocessRow : BackwardPreprocess {
  using Workers = Team<4>;
  static constexpr int kRun = kPassThreads / Workers::kGpuThreads, kRuns = kMaskTile / kRun;
  AttentionParams attn;
  Divisor runs, heads;
  int* counters;
  int64_t counter_count, row_count;

  ANYMASK_HD void operator()(int64_t index) const {
    const auto run = static_cast<int>(static_cast<uint64_t>(index) / kRun);
    const int batch = run / heads / runs, head = run % heads;
    const int place = run / heads % runs * kRun + (static_cast<int>(index) & (kRun - 1)), within = place % kMaskTile;
    const int tile = attn.q_tile_index(batch, head, place / kMaskTile);
    float own_lse = -kInfinity, delta = 0;
    if (place < attn.shape.q_len) {
      const int i = attn.plan.permutation.token(place);
      const Range valid = attn.plan.valid_ranges(attn.plan.bands.of(batch), batch).queries;
      own_lse = lse.as<float>()[lse.offset(batch, head, i)];
      if (valid.contains(place)) delta = Workers::sum(dot(batch, head, i));
      if (d_lse) delta -= d_lse.as<float>()[d_lse.offset(batch, head, i)];
    }
    if (!Workers::leads()) return;
    ANYMASK_NO_UNROLL
    for (int64_t n = index; n < counter_count; n += row_count) counters[n] = 0;
    statistics[tile].set(within, own_lse, delta, attn.score_options.scale);
  }

#ifdef __CUDA_ARCH__
  ANYMASK_HD float dot(int batch, int head, int i) const {
    if (out.dtype == DType::kFloat32) return dot_of<float>(batch, head, i);
    return out.dtype == DType::kBFloat16 ? dot_of<BFloat16>(batch, head, i) : dot_of<Float16>(batch, head, i);
  }

  template <class Element>
  ANYMASK_HD float dot_of(int batch, int head, int i) const {
    constexpr int kCount = 16 / sizeof(Element);
    struct alignas(16) Chunk {
      Element at[kCount];
    };
    const auto row = [&](const View& view) {
      return reinterpret_cast<const Chunk*>(view.as<Element>() + view.offset(batch, head, i));
    };
    float total = 0;
#pragma unroll 4
    for (int chunk = Workers::rank(); chunk < dim / kCount; chunk += Workers::size()) {
      const Chunk a = row(out)[chunk], b = row(d_out)[chunk];
      ANYMASK_UNROLL
      for (int n = 0; n < kCount; ++n) total += static_cast<float>(a.at[n]) * static_cast<float>(b.at[n]);
    }
    return total;
  }
#else
  float dot(int batch, int head, int i) const {
    double total = 0;
    for (int d = 0; d < dim; ++d) total += double{out.real(batch, head, i, d)} * d_out.real(batch, head, i, d);
    return static_cast<float>(total);
  }
#endif
};

/// A sink is a key whose value is 0, so the gradient of its score is its P times -delta.
struct SinkGradient {
  using Workers = Team<kPassThreads>;
  AttentionParams attn;
  const RowStatistics* statistics;
  View d_sinks;

  ANYMASK_HD void operator()(int64_t index) const {
    const auto head = static_cast<int>(index);
    const float sink = attn.score_options.sink(head);
    double total = 0;
    for (int batch = 0; batch < attn.shape.batch; ++batch) {
      const RowStatistics* tiles = statistics + attn.q_tile_index(batch, head, 0);
      for (int i = Workers::rank(); i < attn.shape.q_len; i += Workers::size()) {
        const RowStatistics& rows = tiles[i / kMaskTile];
        total -= exp2f(rows.log2_p(sink, i % kMaskTile)) * rows.delta[i % kMaskTile];
      }
    }
    total = Workers::sum(total);
    if (Workers::leads()) d_sinks.store(d_sinks.offset(head), static_cast<float>(total));
  }
};

}  // namespace

BackwardPreprocess make_preprocess(Executor& executor, const AttentionParams& attn, const AttentionOutputs& outputs,
                                   const AttentionOutputs& d_outputs) {
  const int64_t tiles = attn.q_tile_count();
  require(tiles <= INT32_MAX / PreprocessRow::kRuns, "the problem has ", tiles,
          " tiles of queries, which is too many for one call");
  return {View(outputs.out),
          View(outputs.lse),
          View(d_outputs.out),
          View(d_outputs.lse),
          static_cast<int>(outputs.out.shape[3]),
          executor.scratch<RowStatistics>(tiles)};
}

void preprocess_backward(const Executor& executor, const AttentionParams& attn, const BackwardPreprocess& rows,
                         std::span<int> counters) {
  const int64_t count = attn.q_tile_count() * kMaskTile;
  for_each(executor, count,
           PreprocessRow{rows, attn, attn.plan.rows * PreprocessRow::kRuns, attn.shape.heads, counters.data(),
                         std::ssize(counters), count});
}

void sink_gradients(const Executor& executor, const AttentionParams& attn, const RowStatistics* statistics,
                    const Tensor& d_sinks) {
  for_each(executor, attn.shape.heads, SinkGradient{attn, statistics, View(d_sinks)});
}

}  // namespace anymask
