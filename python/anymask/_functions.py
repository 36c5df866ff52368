"""Evaluates a FlexAttention `mask_mod` into one bit per pair, a few rows at a time."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._comparisons import Formula, SortedKeys
from ._native import is_traced

Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_PAIRS_AT_ONCE = 1 << 24
_WORDS_AT_ONCE = 1 << 25
_SAMPLES = 2048


class Grid(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int
    device: torch.device
    most_pairs: int | None = None  # a picture of more than this is drawn from samples

    def of_lengths(self, q_len: int, kv_len: int) -> "Grid":
        return Grid(self.batch, self.heads, max(q_len, 0), max(kv_len, 0), self.device, self.most_pairs)


class InBlocks:
    """A function whose value matters only in some blocks."""

    def __init__(self, function: Predicate, blocks: Tensor, size: tuple[int, ...]) -> None:
        self.function, self.blocks, self.size = function, blocks, size

    def __call__(self, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return self.function(b, h, i, j)


def device_of(function: Predicate) -> torch.device | None:
    """The device of a tensor that the function closes over, if there is one."""
    if not inspect.isfunction(function):
        return None
    used = inspect.getclosurevars(function)
    return next((x.device for x in (*used.nonlocals.values(), *used.globals.values()) if isinstance(x, Tensor)), None)


def entry(table: Tensor, b: Tensor, n: Tensor) -> Tensor:
    """Of `[batch or 1, length]`, within a function. PyTorch 2.9 cannot map an index that has no axes."""
    return (table[0][n[None]] if len(table) == 1 else table[b[None], n[None]])[0]


class Selection(NamedTuple):
    """The arguments of `Mask.select`."""

    kept: Tensor
    length: int
    kv_kept: Tensor | None


def among(function: Predicate, selections: Sequence[Selection], grid: Grid) -> Predicate:
    """The function of some tokens of a longer sequence. Each selection picks from the tokens of the next."""
    steps, counts = [], (grid.q_len, grid.kv_len)
    for kept, length, kv_kept in selections:
        sides = kept, kept if kv_kept is None else kv_kept
        # The core checks these too, but only after the function has been evaluated.
        for name, indices, count in zip(("kept", "kv_kept"), sides, counts, strict=True):
            if indices.shape not in ((count,), (1, count), (grid.batch, count)):
                raise ValueError(f"the mask's {name} has shape {list(indices.shape)}, but must be [batch, {count}]")
        steps.append([torch.atleast_2d(indices).long().clamp(0, length - 1) for indices in sides])
        counts = length, length

    def of_kept(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        for rows, columns in steps:
            i, j = entry(rows, b, i), entry(columns, b, j)
        return function(b, h, i, j)

    return of_kept


def sample(function: Predicate, grid: Grid) -> tuple[Tensor, int, int]:
    """The arguments of `blocks` for a likeness of the function, from one pair in each block."""
    sizes = [64 * -(-n // (64 * _SAMPLES)) for n in (grid.q_len, grid.kv_len)]
    function, b, h, i, j = _over_axes(function, grid)
    return function(b, h, i[:: sizes[0]], j[:: sizes[1]]).to(grid.device, torch.bool), sizes[0], sizes[1]


def _mapped(function: Callable[..., Any]) -> Callable[..., Any]:
    for axis in (3, 2, 1, 0):
        function = torch.vmap(function, in_dims=tuple(0 if n == axis else None for n in range(4)))
    return function


def _over_axes(function: Predicate, grid: Grid) -> tuple[Predicate, Tensor, Tensor, Tensor, Tensor]:
    """The function of four vectors of indices, and the indices that it needs."""
    function = _mapped(function)
    b, h, i, j = (torch.arange(size, device=grid.device) for size in grid[:4])
    probe = function(b, h, i[:1], j[:1])
    if probe.dim() != 4 or probe.is_floating_point():
        raise TypeError(f"f gave {probe.dtype} of shape {list(probe.shape[4:])} for one pair, but must give a boolean")
    # vmap expands its result along each axis whose index was not used.
    return function, b if probe.stride(0) else b[:1], h if probe.stride(1) else h[:1], i, j


def tabulate(function: Predicate, grid: Grid) -> Tensor:
    """uint8 [batch, heads, q_len, ceil(kv_len / 8)], with size 1 on the axes that the function does not look at."""
    row_bytes = (grid.kv_len + 7) // 8
    if grid.batch * grid.heads * grid.q_len * grid.kv_len == 0:
        return torch.zeros(1, 1, grid.q_len, row_bytes, dtype=torch.uint8, device=grid.device)
    over_axes, b, h, i, j = _over_axes(function, grid)
    if isinstance(function, InBlocks) and _may_wait_for(function, grid):
        return _tabulate_blocks(function, len(b), len(h), grid)
    if len(b) * len(h) * grid.q_len * grid.kv_len > _PAIRS_AT_ONCE and not torch.compiler.is_compiling():
        table = tabulate_comparisons(function, b, h, i, j)
        if table is not None:
            return table
    parts = []  # nothing is written in place, since selective checkpointing may have saved it
    rows = max(1, _PAIRS_AT_ONCE // (len(b) * len(h) * grid.kv_len))
    for first in range(0, grid.q_len, rows):
        parts.append(_packed(over_axes(b, h, i[first : first + rows], j), grid.device))
    return torch.cat(parts, 2)


def tabulate_comparisons(function: Predicate, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor | None:
    """The same as `tabulate`, and many times faster; or None, if the function is not a formula of comparisons."""
    formula = Formula(i.device)
    try:
        sides = _mapped(functools.partial(formula.record, function))(b, h, i, j)
    except Exception:  # a function may fail on symbols in any way, and is then given tensors
        return None

    def own(numbers: Tensor) -> Tensor:
        return numbers[: None if numbers.stride(0) else 1, : None if numbers.stride(1) else 1]

    comparisons = [(SortedKeys.of(own(key[:, :, 0])), own(query[..., 0])) for key, query in sides]
    words = len(b) * len(h) * -(-len(j) // 64) * len(formula.steps)
    rows = max(1, _WORDS_AT_ONCE // words)
    parts = [
        formula.words([(keys, limits[..., first : first + rows]) for keys, limits in comparisons])
        for first in range(0, len(i), rows)
    ]
    table = torch.cat(parts, 2)
    return table.flatten().view(torch.uint8).view(*table.shape[:3], -1)[..., : -(-len(j) // 8)]


def _packed(visible: Tensor, device: torch.device) -> Tensor:
    """Each eight flags along the last axis as a byte, the first in its lowest bit."""
    flags = visible.to(device, torch.bool).to(torch.uint8)
    eights: Tensor = F.pad(flags, (0, -flags.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (eights << torch.arange(8, dtype=torch.uint8, device=device)).sum(-1, dtype=torch.uint8)


def _may_wait_for(function: InBlocks, grid: Grid) -> bool:
    """Whether the blocks can be counted, and fit the grid in whole bytes. If they do not fit, the core says so."""
    if torch.compiler.is_compiling() or is_traced(function.blocks) or function.size[1] % 8 != 0:
        return False
    if grid.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    batch, heads, rows, columns = function.blocks.shape
    fits = (rows, columns) == (-(-grid.q_len // function.size[0]), -(-grid.kv_len // function.size[1]))
    return fits and batch in (1, grid.batch) and heads in (1, grid.heads)


def _tabulate_blocks(function: InBlocks, batch: int, heads: int, grid: Grid) -> Tensor:
    """The other blocks' bits are 0. `batch` and `heads` are 1 if the function does not look at them."""
    wanted, (height, width) = function.blocks.to(grid.device), function.size
    for axis, size in enumerate((batch, heads)):
        wanted = wanted.any(axis, keepdim=True) if size == 1 else wanted
    wanted = wanted.expand(batch, heads, -1, -1)
    in_block = torch.vmap(torch.vmap(function.function, (None, None, None, 0)), (None, None, 0, None))
    places, parts = wanted.nonzero(), []
    for some in places.split(max(1, _PAIRS_AT_ONCE // (height * width))) if len(places) else ():
        b, h, row, column = some.unbind(1)
        i = (row[:, None] * height + torch.arange(height, device=grid.device)).clamp(max=grid.q_len - 1)
        j = (column[:, None] * width + torch.arange(width, device=grid.device)).clamp(max=grid.kv_len - 1)
        parts.append(_packed(torch.vmap(in_block)(b, h, i, j), grid.device))
    table = wanted.new_zeros(batch, heads, wanted.shape[2], height, wanted.shape[3], width // 8, dtype=torch.uint8)
    if parts:
        table.transpose(3, 4)[places.unbind(1)] = torch.cat(parts)
    return table.flatten(4, 5).flatten(2, 3)[:, :, : grid.q_len, : (grid.kv_len + 7) // 8]
