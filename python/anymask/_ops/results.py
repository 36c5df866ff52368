"""The tensors that attention writes, and which of them a call returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._native import view
from .options import FIRST_OPTIONS, Options


def empty_out(q: Tensor, v: Tensor) -> Tensor:
    """It follows the memory layout of `q`."""
    dtype = torch.bfloat16 if q.dtype is torch.float8_e4m3fn else None
    if q.dim() != 4 or v.dim() != 4 or q.size(3) in (v.size(3), 0):
        return torch.empty_like(q, dtype=dtype)
    return torch.empty_like(q[..., :1].expand(-1, -1, -1, v.shape[3]), dtype=dtype)


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.float32)


def copy_into(out: Tensor, result: Tensor) -> Tensor:
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError(f"out must be {result.dtype} of shape {list(result.shape)} on {result.device}")
    return out.copy_(result)


def empty_results(q: Tensor, v: Tensor, options: Sequence[Any]) -> tuple[Tensor, ...]:
    """An extended operator also has the largest scores, which are empty unless they are wanted."""
    if len(options) == FIRST_OPTIONS:
        return empty_out(q, v), empty_lse(q)
    wanted = Options(*options).return_max_score
    return empty_out(q, v), empty_lse(q), empty_lse(q) if wanted else q.new_empty(0, dtype=torch.float32)


def views_of(results: Sequence[Tensor], options: Options) -> "_C.Outputs":
    return view(results[0]), view(results[1]), view(results[2]) if options.return_max_score else None


def pick_results(
    results: Sequence[Tensor], out: Tensor | None, return_lse: bool, return_max_score: bool
) -> Tensor | tuple[Tensor, ...]:
    """From those of an operator."""
    result = results[0] if out is None else copy_into(out, results[0])
    more = [results[n] for n, is_wanted in ((1, return_lse), (2, return_max_score)) if is_wanted]
    return (result, *more) if more else result


class Results:
    """Those of a call that goes straight to the core, which has only the ones that are wanted."""

    __slots__ = ("_is_given", "_more", "_out", "views")

    def __init__(self, q: Tensor, v: Tensor, out: Tensor | None, return_lse: bool, return_max_score: bool) -> None:
        self._out, self._is_given = empty_out(q, v) if out is None else out, out is not None
        lse, max_score = empty_lse(q) if return_lse else None, empty_lse(q) if return_max_score else None
        self._more = [x for x in (lse, max_score) if x is not None] if return_lse or return_max_score else None
        self.views = view(self._out), None if lse is None else view(lse), None if max_score is None else view(max_score)

    def written(self) -> Tensor | tuple[Tensor, ...]:
        if self._is_given:
            torch.autograd.graph.increment_version(self._out)
        return (self._out, *self._more) if self._more else self._out
