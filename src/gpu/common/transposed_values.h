// V for a PV GEMM in 8 bits. wgmma cannot transpose such an operand, so a pass does it first, into tiles that a bulk
// copy moves to shared memory as they are.
//
// An 8-bit A operand gives each thread four neighbouring columns, but the accumulators of S give it two of every eight.
// So rather than shuffle P, the keys of each 16 are put in the order in which threads hold them:
//
//   0 1 8 9   2 3 10 11   4 5 12 13   6 7 14 15
#pragma once

#include "attention/problem.h"
#include "core/executor.h"
#include "gpu/tile/shared_tile.h"

namespace anymask::gpu {

/// Each slab is one mask tile of keys.
template <int kDim, int kKeys>
using TransposedValues = tile::SharedTile<Float8, kDim, kKeys, ptx::Swizzle::k64>;

/// Where a slab is. Each head has one more than it has columns of mask tiles, which is all zeros.
ANYMASK_HD int64_t transposed_slab(const AttentionParams& attn, int batch, int kv_head, int column) {
  return (int64_t{batch} * attn.shape.kv_heads + kv_head) * (attn.plan.columns + 1) + column;
}

/// Pads the head dim to `dim` with zeros. Keys outside the valid range become zeros too. The next kernel may start
/// early, and read all else before it waits.
const std::byte* transpose_values(Executor& executor, const AttentionParams& attn, const Tensor& v, int dim);

}  // namespace anymask::gpu
