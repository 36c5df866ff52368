// Random layer-wise token dropping (random-LTD, arXiv 2211.11586). To run attention among the kept tokens, use
// Mask::select; the dense slices here are for code that needs a mask tensor.
//
// `kept` is int32 or int64, in any order and with any repeats. Its batch axis may be 1. Other tensors may have any
// type and strides. On a GPU, an index out of range reads zeros and writes nothing.
#pragma once

#include <cstdint>

#include "anymask/context.h"
#include "anymask/tensor.h"

namespace anymask::token_drop {

/// Fills each row of `kept`, [layers, batch, keep], with a uniform subset of `length` tokens, ascending. `seed` is one
/// int64 on the same device, and gives the same tokens on every device.
void sample(const Tensor& kept, int64_t length, const Tensor& seed, const Context& context = {});

/// part[b, n] = x[b, kept[b, n]], for `x` [batch, length, width].
void gather(const Tensor& x, const Tensor& kept, const Tensor& part, const Context& context = {});

/// The gradient of `gather`: each row of `d_x` is the sum of those of `d_part` that were read from it.
void gather_backward(const Tensor& d_part, const Tensor& kept, const Tensor& d_x, const Context& context = {});

/// `out` is `x` with the rows `kept` replaced by `part`. Of a token's repeats, the last counts.
void scatter(const Tensor& x, const Tensor& part, const Tensor& kept, const Tensor& out, const Context& context = {});

void scatter_backward(const Tensor& d_out, const Tensor& kept, const Tensor& d_x, const Tensor& d_part,
                      const Context& context = {});

/// Copies the top-left corner of `mask`, [B, H, L, L], to `out`, [B, H, keep, keep]. That is the mask among the kept
/// tokens only if the mask is purely causal.
void crop_mask(const Tensor& mask, const Tensor& out, const Context& context = {});

/// out[l, b, h, i, j] = mask[b, h, kept[l, b, i], kept[l, b, j]]. The mask's batch axis may be 1.
void slice_mask(const Tensor& mask, const Tensor& kept, const Tensor& out, const Context& context = {});

}  // namespace anymask::token_drop
