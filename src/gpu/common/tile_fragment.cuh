// What the mask, the score modifier and dropout do to a thread's accumulators, for every GPU kernel.
#pragma once

#include "attention/problem.h"
#include "gpu/tile/fragment.cuh"

namespace anymask::gpu {

/// A thread's `kCount` scores, as ScoreMod reaches them. With Major::kKey its two rows are keys, and not queries.
template <Major kMajor, int kCount>
struct FragmentScores {
  using Value = float;
  float *values, *derivatives;
  /// Tensors are read only for visible pairs, which all lie inside them.
  uint32_t visible;
  /// The first pair of each row.
  Pair first[2];

  ANYMASK_DEVICE static float tanh(float x) { return ptx::tanh(x); }

  template <class Change>
  ANYMASK_DEVICE void update(Change change) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) values[n] = change(values[n], derivatives[n]);
  }

  template <class Bias, class Change>
  ANYMASK_DEVICE void update_with(const Bias& bias, Change change) const {
    if (bias.dtype == DType::kFloat32) return update_with<float>(bias, change);
    const bool is_bfloat16 = bias.dtype == DType::kBFloat16;
    update_with<uint16_t>(bias, [&](float score, uint16_t bits) {
      const auto as_bfloat16 = static_cast<float>(BFloat16{bits}), as_float16 = static_cast<float>(Float16{bits});
      return change(score, is_bfloat16 ? as_bfloat16 : as_float16);
    });
  }

  template <class Change>
  ANYMASK_DEVICE void update_by_distance(const View& tensor, Change change) const {
    const float top = tensor.real(first[0].batch, first[0].head);
    const float bottom = first[1].head == first[0].head ? top : tensor.real(first[1].batch, first[1].head);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      values[n] =
          change(values[n], half_of(n) == 0 ? top : bottom, first[half_of(n)].distance + static_cast<float>(step(n)));
    }
  }

 private:
  /// What the distance of accumulator n has over the first of its row.
  ANYMASK_DEVICE static constexpr int step(int n) {
    return kMajor == Major::kQuery ? -fragment_column(0, n) : fragment_column(0, n);
  }

  /// Each pair needs an address of its own, which unrolled would be a third of a kernel, and spill. Registers cannot be
  /// indexed, so the loop turns them round instead.
  template <class Raw, class Change>
  ANYMASK_DEVICE void update_with(const RelativeBias& bias, Change change) const {
#pragma unroll 1
    for (int base = 0; base < kCount; base += 4) {
      float changed[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const Pair& own = first[half_of(n)];
        const int more = step(base) + step(n), query = own.query + (kMajor == Major::kQuery ? 0 : more);
        const Raw* at = bias.as<Raw>() + bias.offset(own.entry, own.head, query, bias.column(own.distance + more));
        changed[n] = change(values[n], ptx::load_if(at, visible >> base & 1U << n, Raw{}));
      }
#pragma unroll
      for (int n = 0; n < kCount; ++n) values[n] = n + 4 < kCount ? values[n + 4] : changed[n % 4];
    }
  }

  template <class Raw, class Change>
  ANYMASK_DEVICE void update_with(const DenseBias& tensor, Change change) const {
    const Pair &a = first[0], &b = first[1];
    const int64_t down = tensor.offset(0, b.head - a.head, b.query - a.query, b.key - a.key);
    const int64_t across = tensor.strides[kMajor == Major::kQuery ? 3 : 2];
    const Raw* at = tensor.as<Raw>() + tensor.offset(a.entry, a.head, a.query, a.key);
#pragma unroll
    for (int base = 0; base < kCount; base += 4, at += 8 * across) {
      const Raw* places[] = {at, at + across, at + down, at + down + across};
#pragma unroll
      for (int n = base; n < base + 4; ++n)
        values[n] = change(values[n], ptx::load_if(places[n - base], visible & 1U << n, Raw{}));
    }
  }
};

/// A thread's fragment of the mask tile at (row, column) of the plan. With Major::kKey it holds transposed scores.
template <Major kMajor>
struct TileFragment {
  const AttentionParams& attn;
  const HeadMask& head;
  int row, column;
  int thread;  // of 128

  /// The pair of accumulator `first + n`, where `first` is a multiple of 4 and `n` is known at compile time.
  ANYMASK_DEVICE Pair pair(int first, int n = 0) const {
    const int down = fragment_row(thread, 0) + fragment_row(0, n);
    const int across = fragment_column(thread, first) + fragment_column(0, n);
    constexpr bool kByQuery = kMajor == Major::kQuery;
    return attn.pair(head, row * kMaskTile + (kByQuery ? down : across),
                     column * kMaskTile + (kByQuery ? across : down));
  }

  /// A bit for each visible pair.
  ANYMASK_DEVICE uint32_t visible(MaskRef ref) const {
    return ANYMASK_RARELY(ref <= kUnstoredRef) ? computed(ref) : stored(ref);
  }

  ANYMASK_DEVICE uint32_t computed(MaskRef ref) const {
    return attn.plan.evaluate<kMajor>(head, row, column, ref, thread);
  }

  /// It gives 0 for the tiles that must be computed.
  ANYMASK_DEVICE uint32_t stored(MaskRef ref) const {
    const uint32_t* words = attn.plan.stored(ref);
    const uint32_t uniform = ref == kFullRef ? kAllVisible : 0;
    if constexpr (kMajor == Major::kQuery) return ptx::load_if(words + thread, ref >= 0, uniform);
    if (ref < 0) return uniform;
    return tile::transposed_word(
        thread, [&](int word, int byte) { return __ldg(bits_as<const uint8_t*>(words + word) + byte); });
  }

  /// A bit for each pair that dropout keeps.
  ANYMASK_DEVICE uint32_t kept() const {
    constexpr bool kByQuery = kMajor == Major::kQuery;
    const int warp = thread / 32, lane = thread % 32, block = lane % 4;
    const uint32_t unit = attn.dropout.kept_unit(attn.batch_head(head.batch, head.head), row, column,
                                                 kByQuery ? warp : block, kByQuery ? block : warp, lane / 4);
    const uint32_t blocks = tile::transposed_bytes(unit, lane);
    return kByQuery ? blocks : tile::transposed_blocks(blocks, lane);
  }

  /// Applies a score modifier to accumulators `first` and on. Bit 0 of `visible` is that of accumulator `first`.
  template <class Mod, int kCount>
  ANYMASK_DEVICE void modify(float* scores, int first, uint32_t visible, float (&derivatives)[kCount]) const {
    Mod::apply(attn.score_options,
               FragmentScores<kMajor, kCount>{scores, derivatives, visible, {pair(first), pair(first, 2)}});
  }

  template <class Mod>
  ANYMASK_DEVICE void modify(float* scores, uint32_t visible) const {
    float unused[kWordBits];
    modify<Mod>(scores, 0, visible, unused);
  }
};

/// A warp adds its dS to the biases' gradients. `pair_of(n)` gives the pair of each accumulator that is `visible`. Its
/// loops are not unrolled, since they are long, and that puts the terms in local memory.
template <int kCount, class PairOf>
ANYMASK_DEVICE void add_to_biases(const BiasGradients& gradients, const float (&d_scores)[kCount], uint32_t visible,
                                  PairOf pair_of) {
  float terms[kCount];
#pragma unroll
  for (int n = 0; n < kCount; ++n) terms[n] = d_scores[n];
  gradients.for_each_wanted([&](const View& sums, auto offset_of) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      PendingSum pending;
#pragma unroll 1
      for (uint32_t left = visible & low_bits(kCount) & kFirstRowBits << 2 * half; left != 0; left &= left - 1)
        pending.add(gradients, sums, offset_of(pair_of(lowest_bit(left))), terms[lowest_bit(left)]);
      // Far from the diagonal, all pairs add to one element of a relative bias, and would queue for it.
      if (__all_sync(ptx::kAllLanes, pending.offset == ptx::uniform(pending.offset))) {
        pending.sum = Team<kWarp>::sum(pending.sum);
        if (ptx::lane() != 0) pending.sum = 0;
      }
      gradients.add(sums, pending.offset, pending.sum);
    }
  });
}

/// A producer warp prefetches into L1 what consumers will make the bits of two mask tiles from. Those are stored bits,
/// or else the tags of the side that changes from one iteration to the next, which is at `indices`.
template <Major kMajor>
ANYMASK_DEVICE void prefetch_bits(const planning::PlanView& plan, const MaskRef (&refs)[2], const HeadMask& head,
                                  const int* indices) {
  const int lane = ptx::lane(), half = lane / 4 % 2, ref = refs[half], line = lane % 4;
  ptx::prefetch_if(plan.stored(ref) + 32 * line, ref >= 0 && lane < 8);
  const planning::TaggedMask& program = plan.program;
  const int n = lane / 8;
  if (!ANYMASK_RARELY(ref == kUnstoredRef) || n >= program.terms) return;
  const int tagged = program.term[n].tagged;
  if constexpr (kMajor == Major::kQuery) {
    ptx::prefetch(program.key_summaries + program.column_index(head.mask_head, n, indices[half]));
    ptx::prefetch_if(program.keys(head.mask_head, tagged, indices[half]).wide + line * kMaskTile / 4, tagged >= 0);
  } else {
    ptx::prefetch(program.query_summaries + program.row_index(head.mask_head, n, *indices));
    ptx::prefetch_if(program.queries(head.mask_head, tagged, *indices) + line * kMaskTile / 4, tagged >= 0);
  }
}

}  // namespace anymask::gpu
