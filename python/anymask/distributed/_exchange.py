"""Moves blocks of keys and values between ranks, without blocking the kernels."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Transfer:
    """An all-to-all of rows, which starts at once. On a GPU it runs on the process group's own stream."""

    def __init__(self, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None) -> None:
        self._device = rows.device
        self._source = (rows.cpu() if dist.get_backend(group) == "gloo" else rows).contiguous()
        self._target = self._source.new_empty(sum(received), *rows.shape[1:])
        self._work: Any = dist.all_to_all_single(self._target, self._source, received, sent, group, async_op=True)

    def result(self) -> Tensor:
        self._work.wait()
        return self._target.to(self._device)


def pick_blocks(k: Tensor, v: Tensor, places: Tensor, block: int) -> Tensor:
    """`[blocks, tokens, heads, both dims]`, of the blocks at these places, which are numbered through the batch."""
    entry, own = places // (k.shape[2] // block), places % (k.shape[2] // block)
    return torch.cat([x.transpose(1, 2).unflatten(1, (-1, block))[entry, own] for x in (k, v)], 3)


def as_heads(blocks: Tensor, batch: int, dim: int) -> tuple[Tensor, Tensor]:
    """The keys and the values in all the blocks of a batch, as views."""
    both = blocks.view(batch, -1, *blocks.shape[2:]).transpose(1, 2)
    return both[..., :dim], both[..., dim:]
