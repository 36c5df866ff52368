"""Dealing tokens to ranks. It needs no process group, and gives every rank the same answer."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _C, _native
from .._mask import Mask
from .._plan import plan

_TILE = 64
_MOST_BLOCKS = 2048
_GOOD_ENOUGH = 1.06  # the busiest rank's work over the mean


class Deal(NamedTuple):
    """Which rank has each block of tokens, and which it needs. `B` is 1 if the mask is the same for all entries."""

    block: int  # tokens
    owners: Tensor  # [B, blocks]
    needs: Tensor  # [B, ranks, blocks]: some query of the rank sees some key of the block
    work: Tensor  # [ranks]: tiles of 64 x 64

    @property
    def imbalance(self) -> float:
        """The busiest rank's work over the mean."""
        return _imbalance(self.work.tolist())

    @property
    def share_sent(self) -> float:
        """The keys and values that travel, as a share of those that an all-gather would send."""
        ranks = len(self.work)
        foreign = self.owners[:, None] != torch.arange(ranks, device="cpu")[:, None]
        return int((self.needs & foreign).sum()) / max(int(foreign.sum()), 1)


def deal(
    mask: Mask | None, length: int, ranks: int, *, batch: int = 1, heads: int = 1, kv_heads: int | None = None,
    device: torch.device | str | int | None = None,
) -> Deal:  # fmt: skip
    """Gives each rank as many tokens, and nearly as much work, as the others. It waits for the GPU.

    Tokens go out in runs, the longest that balance the work, since neighbours tend to need the same keys. `batch` and
    `heads` matter only if the mask has those axes.
    """
    if _native.integer("ranks", ranks) < 1 or _native.integer("length", length) < 1 or length % (_TILE * ranks):
        raise ValueError(f"length is {length}, but must be a multiple of {_TILE} for each of {ranks} ranks; pad it")
    tiles = length // (_TILE * ranks)
    finest = max(2 if tiles % 2 == 0 and tiles >= 16 else 1, -(-length // (_TILE * _MOST_BLOCKS)))
    block = _TILE * next((n for n in _divisors(tiles) if n >= finest), tiles)

    nothing = torch.empty((), device=_native.device_or(device, None if mask is None else mask._device()))
    planned = plan(mask, nothing.expand(batch, heads, length, 1), nothing.expand(batch, kv_heads or heads, length, 1))
    core = planned._to_core()
    counts = nothing.new_empty(core.batch, length // block, length // block, dtype=torch.int32)
    _C.count_tiles(core, block, _native.view(counts), _native.context(counts))
    counts = counts.cpu()

    rows, best = counts.sum(2), None
    for runs in _divisors(length // (block * ranks)):
        owners, work = _deal_runs(rows.view(len(rows), ranks * runs, -1).sum(2).tolist(), ranks)
        if best is None or max(work) < max(best[1]):
            best = owners, work
        if _imbalance(work) <= _GOOD_ENOUGH:
            break
    assert best is not None
    by_block = torch.tensor(best[0], device="cpu").repeat_interleave(rows.shape[1] // len(best[0][0]), 1)
    seen = counts.new_zeros(len(counts), ranks, counts.shape[2]).scatter_add_(
        1, by_block[..., None].expand_as(counts), counts
    )
    return Deal(block, by_block, seen > 0, torch.tensor(best[1], device="cpu"))


def _deal_runs(entries: list[list[int]], ranks: int) -> tuple[list[list[int]], list[int]]:
    """In each batch entry, the heaviest run goes first, to the rank with the least work among those with room."""
    work, owners = [0] * ranks, []
    for costs in entries:
        room, own = [len(costs) // ranks] * ranks, [0] * len(costs)
        for run in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
            own[run] = rank = min((r for r in range(ranks) if room[r]), key=work.__getitem__)
            work[rank] += costs[run]
            room[rank] -= 1
        owners.append(own)
    return owners, work


def _imbalance(work: list[int]) -> float:
    return max(work) * len(work) / sum(work) if any(work) else 1.0


def _divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]
