"""Attention on nested tensors of the jagged layout, which are packed sequences with their offsets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import masks
from .._mask import Mask


def is_jagged(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.jagged


def on_packed_values(
    function: Callable[..., Any], q: Any, k: Any, v: Any, mask: Any, **options: Any
) -> Tensor | tuple[Tensor, ...]:
    """Calls `attention` on tensors `[batch, heads, jagged length, dim]`. The mask holds within each sequence."""
    for name, x in zip("qkv", (q, k, v), strict=True):
        if not is_jagged(x) or x.dim() != 4 or x._ragged_idx != 2 or x.lengths() is not None:
            raise ValueError(f"{name} must be like the others: jagged, [batch, heads, length, dim], and without holes")
    if not (mask is None or isinstance(mask, Mask)):
        raise TypeError(f"mask is a {type(mask).__name__}, but with jagged tensors must be made by anymask.masks")
    for name in ("kv_lengths", "bias", "out"):
        if options.get(name) is not None:
            raise ValueError(f"{name} cannot be given with jagged tensors; pad them, or pack them under masks.ragged")
    for name in ("alibi_slopes", "relative_bias"):
        if options.get(name) is not None and q.offsets() is not k.offsets():
            raise ValueError(f"{name} needs jagged q and k to share one tensor of offsets; pad them otherwise")

    packed = (x.values()[None] for x in (q, k, v))
    results = function(*packed, masks.ragged(q.offsets(), k.offsets(), mask), **options)

    def nested(x: Tensor) -> Tensor:
        bounds = {"min_seqlen": q._maybe_min_seqlen, "max_seqlen": q._maybe_max_seqlen}
        return torch.nested.nested_tensor_from_jagged(x[0].transpose(0, 1), q.offsets(), **bounds).transpose(1, 2)

    return nested(results) if isinstance(results, Tensor) else tuple(map(nested, results))
