"""Rotary position embedding, as FlashAttention's cache calls and its `layers.rotary` apply it."""

import torch
from torch import Tensor

from .._native import tensor
from .flash_layouts import Segments, per_sequence, picked

_LARGEST_FLOAT8 = 448.0


def turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns pairs of the first columns of `[..., heads, dim]`, in float32 or wider. `cos` is `[..., pairs]`."""
    half = cos.shape[-1]
    if cos.shape != sin.shape or 2 * half > x.shape[-1]:
        raise ValueError(
            f"cos and sin have {half} and {sin.shape[-1]} columns, but need the same, up to {x.shape[-1] // 2}"
        )
    wide = x if x.dtype is torch.float64 else x.float()
    cos, sin = cos.to(wide.dtype).unsqueeze(-2), sin.to(wide.dtype).unsqueeze(-2)
    axis, pairs = (-1, (half, 2)) if interleaved else (-2, (2, half))
    a, b = wide[..., : 2 * half].unflatten(-1, pairs).unbind(axis)
    front = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    if x.dtype is torch.float8_e4m3fn:  # which would overflow to NaN
        front = front.clamp(-_LARGEST_FLOAT8, _LARGEST_FLOAT8)
    return torch.cat([front, wide[..., 2 * half :]], -1).to(x.dtype)


def positions_of(x: Tensor, name: str, starts: int | Tensor, offsets: Tensor | None, advances: bool = True) -> Tensor:
    """Of each token of `[batch, length, ...]`, or with `offsets` of `[tokens, ...]`; or of its sequence's first."""
    batch = len(x) if offsets is None else len(offsets) - 1
    starts = (
        per_sequence(name, starts, batch)
        if isinstance(starts, Tensor)
        else x.new_full((batch,), starts, dtype=torch.long)
    )
    if offsets is None:
        return starts[:, None] + torch.arange(x.shape[1], device=x.device) * advances
    segments = Segments.of("q", offsets, None, x)
    owners, places = segments.of_tokens()
    return (picked(starts, owners) + places * advances) * segments.is_used()


def turned_at(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """With tables `[positions, pairs]`. A position past their end raises on the CPU; a GPU takes their last row."""
    if tensor("cos", cos).dim() != 2 or tensor("sin", sin).shape != cos.shape:
        raise ValueError(
            f"cos and sin have shapes {list(cos.shape)} and {list(sin.shape)}, but must be [positions, pairs]"
        )
    if positions.is_cpu and not torch.compiler.is_compiling() and ((positions < 0) | (positions >= len(cos))).any():
        raise ValueError(f"cos has {len(cos)} rows, but the positions run from {positions.min()} to {positions.max()}")
    return turned(x, picked(cos, positions), picked(sin, positions), interleaved)
