// Small biases as the tuned kernels read them: in float32, with minus infinity for what is hidden, and padded so that
// no load needs a bounds check.
#pragma once

#include "attention/problem.h"
#include "core/executor.h"

namespace anymask {

struct BiasTable {
  /// A relative bias repeats its first and last column so many times.
  static constexpr int kPadding = 2 * kMaskTile;

  /// [B, H, column]
  View values;

  ANYMASK_HD const float* of(const HeadMask& head) const {
    return values.as<float>() + values.offset(head.batch, head.head);
  }

  /// Where a key's bias is among those of its mask tile. The 16 keys of a thread are neighbours.
  ANYMASK_HD static int place(int key) { return (key & 6) * 8 + key / 8 * 2 + key % 2; }
};

/// Of a bias that is the same for all queries; and of a relative one that is.
BiasTable tabulate_key_bias(Executor& executor, const AttentionParams& attn);
BiasTable tabulate_relative_bias(Executor& executor, const AttentionParams& attn);

/// A dense bias as a tensor whose rows are aligned: itself, or else a copy.
Tensor aligned_bias(Executor& executor, const AttentionParams& attn);

}  // namespace anymask
