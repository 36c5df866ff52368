"""Draws a mask by planning it and counting the visible pairs under each pixel."""

import math
import shutil
import sys

import torch
from torch import Tensor

from . import _C, _functions, _native
from ._expression import Expression
from ._picture import Picture
from ._plan import plan

_DEFAULT_LENGTH = 1024
_MOST_FUNCTION_PAIRS = 1 << 26


def plot(mask: Expression, q_len: int, kv_len: int, batch: int, head: int, size: int) -> Picture:
    for name, value, least in (
        ("q_len", q_len, 1),
        ("kv_len", kv_len, 1),
        ("size", size, 1),
        ("batch", batch, 0),
        ("head", head, 0),
    ):
        if _native.integer(name, value) < least:
            raise ValueError(f"{name} is {value}, but must be at least {least}")
    device = mask._device() or torch.device("cpu")
    entries, heads, kv_heads = _axes(mask, batch, head)
    q, k = (torch.empty((), device=device).expand(entries, h, n, 1) for h, n in ((heads, q_len), (kv_heads, kv_len)))
    grid = _functions.Grid(entries, heads, q_len, kv_len, device, _MOST_FUNCTION_PAIRS)
    planned = plan(mask._tabulated(grid), q, k)

    # Where the mask is coarser than the pixels, each of its pairs gets one.
    per_token = min(1, size / max(q_len, kv_len))
    pixels = [min(n, max(math.ceil(n * per_token), min(size, 8))) for n in (q_len, kv_len)]
    density = torch.empty(pixels, dtype=torch.float32, device=device)
    _C.density(planned._to_core(), batch, head, _native.view(density), _native.context(density))
    return Picture(density.cpu())


def show(mask: Expression, q_len: int, kv_len: int, batch: int, head: int, size: int | None) -> None:
    picture = plot(
        mask, q_len, kv_len, batch, head, min(32, shutil.get_terminal_size().columns // 2) if size is None else size
    )
    text = str(picture)
    try:
        text.encode(sys.stdout.encoding or "ascii")
    except UnicodeEncodeError:
        text = picture.text(".:+*#")
    print(f"{mask}: {q_len} queries down, {kv_len} keys across\n{text}")


def notebook_png(mask: Expression) -> bytes | None:
    """The mask at the first lengths that it fits, among those that its arguments suggest."""
    for q_len, kv_len in dict.fromkeys([*_suggested_lengths(mask), (_DEFAULT_LENGTH, _DEFAULT_LENGTH)]):
        try:
            return plot(mask, q_len, kv_len, 0, 0, 256)._repr_png_()
        except (ValueError, IndexError):
            continue
    return None


def _axes(mask: Expression, batch: int, head: int) -> tuple[int, int, int]:
    """The batch size, heads and key heads that the mask's tensors imply."""
    entries, heads = {1}, {1}
    for call in mask._calls():
        for n, x in enumerate(call._arguments):
            if not isinstance(x, Tensor):
                continue
            if call._has_batch_axis(n):
                entries.add(x.shape[0])
            if x.dim() == 4:
                heads.add(x.shape[1])
    if mask._has_functions:  # which may look at any of them
        entries.add(batch + 1 if max(entries) == 1 else 1)
        heads.add(head + 1 if max(heads) == 1 else 1)
    return max(entries), max(heads), min(heads - {1}, default=1)


def _suggested_lengths(mask: Expression) -> list[tuple[int, int]]:
    found = []
    for call in mask._calls():
        kind, arguments = call._kind, call._arguments
        tensors = [x for x in arguments if isinstance(x, Tensor) and x.numel()]
        if kind in ("neighborhood", "natten"):
            found.append((math.prod(arguments[0]),) * 2)
        elif kind == "with_global_tokens":  # it comes after its operands
            found += [(n + sum(arguments[1:]),) * 2 for n, _ in found]
        elif not tensors:
            continue
        elif kind in ("dense", "blocks"):
            rows, columns = arguments[1:] or (1, 1)
            found.append((tensors[0].shape[-2] * rows, tensors[0].shape[-1] * columns))
        elif kind == "intervals":
            found.append((tensors[0].shape[2],) * 2)
        elif kind == "indices":
            q_len = tensors[0].shape[-2] * arguments[1]
            found.append((q_len, max(q_len, (int(tensors[0].max()) + 1) * arguments[2])))
        elif kind in ("ragged", "packed", "padding"):
            limits = [int(x.max()) for x in tensors[-2:]]
            found.append((limits[-1], limits[0]) if kind == "padding" else (limits[0], limits[-1]))
        elif kind != "prefix":
            found.append((tensors[0].shape[-1], tensors[-1].shape[-1]))
    return found  # type: ignore[return-value]
