"""What `FlopCounterMode` counts. As for PyTorch's own attention, hidden pairs count too, so that figures compare."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from . import serving, weights  # noqa: F401  (they define the operators)

Shape = Sequence[int]


def _gemms(q: Shape, keys: int, *dims: int) -> int:
    """Of one GEMM over all pairs for each of `dims`."""
    return 2 * math.prod(q[:3]) * keys * sum(dims)


def _forward(q: Shape, k: Shape, v: Shape, *rest: Any, **more: Any) -> int:
    return _gemms(q, k[2], k[3], v[3])


def _backward(*arguments: Any, **more: Any) -> int:
    q, k, v = arguments[5:8]
    return _gemms(q, k[2], *[k[3]] * 3, *[v[3]] * 2)  # S again, dQ and dK; dP and dV


def _paged(q: Shape, k: Shape, v: Shape, page_table: Shape, *rest: Any, **more: Any) -> int:
    return _gemms(q, page_table[1] * k[2], k[3], v[3])


def _weights(q: Shape, k: Shape, *rest: Any, **more: Any) -> int:
    return _gemms(q, k[2], k[3])


_FORMULAS: dict[str, Any] = {
    "attention": _forward,
    "attention_backward": _backward,
    "paged_attention": _paged,
    "key_weights": _weights,
    "index_weights": _weights,
}
for _name, _formula in _FORMULAS.items():
    register_flop_formula([getattr(torch.ops.anymask, _name + twin) for twin in ("", "_extended")])(_formula)
