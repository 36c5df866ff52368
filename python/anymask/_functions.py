"""Evaluates a FlexAttention `mask_mod` into one bit per pair, a few rows at a time."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_PAIRS_AT_ONCE = 1 << 24


class Grid(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int
    device: torch.device


def device_of(function: Predicate) -> torch.device | None:
    """The device of a tensor that the function closes over, if there is one."""
    if not inspect.isfunction(function):
        return None
    used = inspect.getclosurevars(function)
    return next((x.device for x in (*used.nonlocals.values(), *used.globals.values()) if isinstance(x, Tensor)), None)


def tabulate(function: Predicate, grid: Grid) -> Tensor:
    """uint8 [batch, heads, q_len, ceil(kv_len / 8)], with size 1 on the axes that the function does not look at."""
    row_bytes = (grid.kv_len + 7) // 8
    if grid.batch * grid.heads * grid.q_len * grid.kv_len == 0:
        return torch.zeros(1, 1, grid.q_len, row_bytes, dtype=torch.uint8, device=grid.device)
    for axis in (3, 2, 1, 0):
        function = torch.vmap(function, in_dims=tuple(0 if n == axis else None for n in range(4)))
    b, h, i, j = (torch.arange(size, device=grid.device) for size in grid[:4])

    # vmap expands its result along each axis whose index was not used.
    probe = function(b, h, i[:1], j[:1])
    if probe.dim() != 4 or probe.is_floating_point():
        raise TypeError(f"f gave {probe.dtype} of shape {list(probe.shape[4:])} for one pair, but must give a boolean")
    b, h = b if probe.stride(0) else b[:1], h if probe.stride(1) else h[:1]

    bits = torch.empty(len(b), len(h), grid.q_len, row_bytes, dtype=torch.uint8, device=grid.device)
    shifts = torch.arange(8, dtype=torch.uint8, device=grid.device)
    rows = max(1, _PAIRS_AT_ONCE // (len(b) * len(h) * grid.kv_len))
    for first in range(0, grid.q_len, rows):
        visible = function(b, h, i[first : first + rows], j).to(grid.device, torch.bool)
        eights = F.pad(visible.to(torch.uint8), (0, 8 * row_bytes - grid.kv_len)).unflatten(-1, (row_bytes, 8))
        bits[:, :, first : first + rows] = (eights << shifts).sum(-1, dtype=torch.uint8)
    return bits
