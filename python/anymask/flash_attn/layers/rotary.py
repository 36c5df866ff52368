"""FlashAttention's `layers.rotary`, in plain PyTorch. Tables are `[positions, pairs]`."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.rotary import positions_of, turned, turned_at


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """A quarter turn of every pair of columns."""
    axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = x.unflatten(-1, pairs).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """`cos` and `sin` have a row for each token: `[length, pairs]` or `[batch, length, pairs]`."""
    return turned(x, cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns `[batch, length, heads, dim]`, or with `cu_seqlens` `[tokens, heads, dim]`, by each token's position."""
    if isinstance(seqlen_offsets, int) and cu_seqlens is None and seqlen_offsets + x.shape[1] > len(cos):
        raise ValueError(f"cos has {len(cos)} rows, but the positions reach {seqlen_offsets + x.shape[1] - 1}")
    result = turned_at(x, cos, sin, positions_of(x, "seqlen_offsets", seqlen_offsets, cu_seqlens), interleaved)
    return _written(x, result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place, in `[batch, length, 3, heads, dim]`; with `num_heads_q`, side by side in the heads."""
    if qkv.dim() == 4 and num_heads_q is None:
        raise ValueError(f"qkv has shape {list(qkv.shape)}, so num_heads_q must say which heads are the queries'")
    heads = qkv.flatten(2, -2)
    q_heads = qkv.shape[3] if qkv.dim() == 5 or num_heads_q is None else num_heads_q
    q, k, v = heads.tensor_split([q_heads, (heads.shape[2] + q_heads) // 2], 2)
    of_k = (cos, sin) if cos_k is None or sin_k is None else (cos_k, sin_k)
    q = apply_rotary_emb(q, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    k = apply_rotary_emb(k, *of_k, interleaved, seqlen_offsets=seqlen_offsets)
    return _written(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k in place, in `[batch, length, 2, heads, dim]`."""
    k = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    return _written(kv, torch.stack([k, kv[:, :, 1]], 2))


def _written(x: Tensor, result: Tensor) -> Tensor:
    """As in FlashAttention, even a leaf may be overwritten, and the gradient goes through what is returned."""
    x.detach().copy_(result.detach())
    return result if result.requires_grad else x


class RotaryEmbedding(nn.Module):
    """Keeps the tables for the first `dim` columns. With `scale_base`, it is xPos (arXiv 2212.10554)."""

    inv_freq: Tensor

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False, scale_base: float | None = None,
        device: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        # Subclasses, and callers of flash_attn_with_kvcache, use these by name.
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: int | Tensor = 0, max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
        """With `kv`, the first argument is q alone."""
        if max_seqlen is None:
            max_seqlen = qkv.shape[1] + int(seqlen_offset.max() if isinstance(seqlen_offset, Tensor) else seqlen_offset)
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self._cos_k_cached is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        frequencies: Tensor = self.base ** (
            torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / -self.dim
        )
        return frequencies

    @torch.inference_mode(False)  # the tables may be used in training later
    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: torch.dtype | None = None) -> None:
        kept = self._cos_cached
        if kept is not None and seqlen <= len(kept) and (kept.device, kept.dtype) == (device, dtype):
            return
        # A model that was cast to 16 bits has rounded its buffer.
        frequencies = (
            self.inv_freq.to(device) if self.inv_freq.dtype is torch.float32 else self._compute_inv_freq(device)
        )
        positions = torch.arange(seqlen, device=frequencies.device, dtype=torch.float32)[:, None]
        tables = torch.stack([(positions * frequencies).cos(), (positions * frequencies).sin()])
        gain = torch.ones_like(positions)
        if self.scale_base is not None:
            columns = torch.arange(0, self.dim, 2, device=frequencies.device)
            gain = ((columns / self.dim + 0.4) / 1.4) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / gain).to(dtype).unbind()
        self._seq_len_cached = seqlen
        self._cos_cached, self._sin_cached = (tables * gain).to(dtype).unbind()
