"""Joins results over disjoint sets of keys."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._native import context, optional_view, tensor, view
from .._operator import define_operator, refuse_second_derivatives
from .results import empty_lse


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The `out` and `lse` of attention over all the parts' keys, in the widest type given.

    A row that saw no key in one part is neutral. `lse` includes sinks, so only one part may have had them.
    """
    outs = [tensor(f"outs[{n}]", x) for n, x in enumerate(outs)]
    lses = [tensor(f"lses[{n}]", x) for n, x in enumerate(lses)]
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts and lses has {len(lses)}; each needs one for every part")
    out, lse = _merge(outs, lses)
    return out, lse


def _empty_results(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    widest = functools.reduce(torch.promote_types, (x.dtype for x in outs))
    return torch.empty_like(outs[0], dtype=widest), empty_lse(outs[0])


def _forward(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = _empty_results(outs, lses)
    parts = [(view(part), view(part_lse)) for part, part_lse in zip(outs, lses, strict=True)]
    _C.merge(parts, (view(out), view(lse)), context(out))
    return out, lse


def _empty_gradients(part: Tensor, part_lse: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(part), torch.empty_like(part_lse)


def _backward(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    gradients = _empty_gradients(*tensors)
    given = (*tensors, *gradients)
    part, merged, d_merged, d_part = ((view(given[n]), optional_view(given[n + 1])) for n in range(0, 8, 2))
    _C.merge_backward(part, merged, d_merged, d_part, context(tensors[0]))
    return gradients


def _save(ctx: Any, inputs: tuple[list[Tensor], list[Tensor]], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[0], *inputs[0], *inputs[1])


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    out, *parts = ctx.saved_tensors
    count = len(parts) // 2
    # A huge LSE has swallowed the logarithm of its sum, so the parts' are taken relative to their own largest.
    lses = torch.stack(parts[count:])
    lses = lses - lses.amax(0).nan_to_num(neginf=0.0)
    lse = lses.logsumexp(0)
    pairs = [_merge_backward(parts[n], lses[n], out, lse, d_out, d_lse) for n in range(count)]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


_merge = define_operator(
    "merge(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
    _forward,
    _empty_results,
    differentiate=_differentiate,
    save=_save,
)
_merge_backward = define_operator(
    "merge_backward(Tensor part, Tensor part_lse, Tensor out, Tensor lse, Tensor d_out, Tensor d_lse) "
    "-> (Tensor, Tensor)",
    _backward,
    _empty_gradients,
    differentiate=refuse_second_derivatives,
)
