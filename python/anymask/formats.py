"""Writes masks in the packed layouts of other libraries. `masks.packed` reads them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _C
from ._native import context, integer, tensor, view

__all__ = ["FORMATS", "pack"]

FORMATS = ("fmha_v1", "fmha_v1_volta", "trtllm", "flashinfer")
Lengths = Tensor | Sequence[int]


def pack(
    visible: Tensor,
    format: str,
    *,
    q_lengths: Lengths | None = None,
    kv_lengths: Lengths | None = None,
    warps: tuple[int, int] | None = None,
) -> Tensor:
    """Turns booleans `[B, Lq, Lk]` into the flat words of a format: uint8 for "flashinfer", and otherwise int32.

    The lengths default to the whole of each axis. The fmha formats need `warps=(WM, WN)`. It waits for the GPU.
    """
    if tensor("visible", visible).dim() != 3:
        raise ValueError(f"visible has shape {list(visible.shape)}, but must be [batch, queries, keys]")
    batch, q_len, kv_len = visible.shape
    q_lengths = [q_len] * batch if q_lengths is None else q_lengths
    kv_lengths = [kv_len] * batch if kv_lengths is None else kv_lengths
    code, rows, columns, pair = _packing(format, q_lengths, kv_lengths, warps, visible.device)
    packing = _C.packing(code, view(rows), view(columns), pair)
    count = _C.word_count(view(visible), packing, context(visible))
    words = visible.new_empty(count, dtype=torch.uint8 if format == "flashinfer" else torch.int32)
    _C.pack(view(visible), packing, view(words), context(visible))
    return words


def _packing(
    format: str, q_lengths: Lengths, kv_lengths: Lengths, warps: tuple[int, int] | None, device: torch.device
) -> tuple[int, Tensor, Tensor, tuple[int, ...] | None]:
    def as_tensor(name: str, lengths: Lengths) -> Tensor:
        if isinstance(lengths, (list, tuple)):
            return torch.tensor([integer(name, n) for n in lengths], dtype=torch.int64, device=device)
        return tensor(name, lengths)

    if format not in FORMATS:
        raise ValueError(f"format is {format!r}, but must be one of {', '.join(FORMATS)}")
    if warps is not None and not (isinstance(warps, (list, tuple)) and len(warps) == 2):
        raise ValueError(f"warps is {warps!r}, but must be a pair (WM, WN)")
    pair = None if warps is None else tuple(integer("warps", n) for n in warps)
    return FORMATS.index(format), as_tensor("q_lengths", q_lengths), as_tensor("kv_lengths", kv_lengths), pair
