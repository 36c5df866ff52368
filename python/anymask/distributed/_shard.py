"""One rank's share of a deal: its tokens, and the stages in which the keys that it needs arrive."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import masks
from .._mask import Mask
from .._native import device_or
from .._plan import Plan, plan
from ._deal import Deal, deal
from ._exchange import Transfer


class Keys(NamedTuple):
    """Some blocks of the sequence, side by side, as this rank's queries attend to them."""

    blocks: int  # in each batch entry; one that has fewer is padded
    places: Tensor  # [B, all blocks]: where each is among these, or -1
    tokens: Tensor  # [B, keys]
    mask: Mask
    plan: Plan


class Stage(NamedTuple):
    """In stage n, each rank sends to the nth rank after it, and receives from the nth before it."""

    number: int
    sent: list[int]  # blocks, for each rank
    received: list[int]
    outgoing: Tensor  # places among this rank's own blocks, numbered through the batch
    incoming: Tensor  # the same among those of `keys`
    keys: Keys | None  # if any arrive


class Shard:
    """Made by `shard`, once for each batch. It serves every layer.

    Attributes:
        tokens: `[B, length / ranks]`: this rank's tokens, ascending. They are its positions, for rotary tables.
        deal: What all ranks were dealt.
    """

    def __init__(
        self,
        dealt: Deal,
        mask: Mask | None,
        shape: tuple[int, int, int],
        device: torch.device,
        group: dist.ProcessGroup | None,
    ) -> None:
        self.deal, self.group, self.rank = dealt, group, dist.get_rank(group)
        self._mask, self._shape, self._ranks = mask, shape, len(dealt.work)
        self._owners, self._needs = dealt.owners.expand(shape[0], -1), dealt.needs.expand(shape[0], -1, -1)
        self._all_tokens = self._tokens_of(self._owners.argsort(stable=True)).to(device)
        self.tokens = self._all_tokens.chunk(self._ranks, 1)[self.rank]
        self._own_keys = self._keys(self._owners == self.rank)
        # A stage in which nothing travels between any two ranks is left out.
        distances = (torch.arange(self._ranks, device="cpu")[:, None] - self._owners[:, None]) % self._ranks
        self._stages = [self._stage(number) for number in distances[self._needs].unique().tolist() if number]

    @functools.cached_property
    def plan(self) -> Plan:
        """That of this rank's queries and all the keys that they need, whose `stats` say what the rank computes."""
        return self._keys(self._needs[:, self.rank]).plan

    def split(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of a tensor whose first axis is the batch and whose axis `dim` has the whole sequence."""
        return x.take_along_dim(self._along(self.tokens, x, dim, self._all_tokens.shape[1]), dim)

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """The whole sequence again, from every rank's tokens. It has no gradient."""
        order, each = self._along(self._all_tokens.argsort(), x, dim, self.tokens.shape[1]), [1] * self._ranks
        parts = Transfer(x.detach().expand(self._ranks, *x.shape), each, each, self.group).result()
        return torch.cat(parts.unbind(), dim).take_along_dim(order, dim)

    def _stage(self, number: int) -> Stage:
        target, source, device = (
            (self.rank + number) % self._ranks,
            (self.rank - number) % self._ranks,
            self.tokens.device,
        )
        own, wanted = self._owners == self.rank, self._needs[:, self.rank] & (self._owners == source)
        outgoing = (own.flatten().cumsum(0).view_as(own) - 1)[own & self._needs[:, target]]
        firsts = wanted.sum(1).max() * torch.arange(len(wanted), device="cpu")[:, None]
        incoming = (firsts + wanted.cumsum(1) - 1)[wanted]
        sent, received = [0] * self._ranks, [0] * self._ranks
        sent[target], received[source] = len(outgoing), len(incoming)
        keys = self._keys(wanted) if len(incoming) else None
        return Stage(number, sent, received, outgoing.to(device), incoming.to(device), keys)

    def _keys(self, wanted: Tensor) -> Keys:
        (batch, heads, kv_heads), device, entries = self._shape, self.tokens.device, slice(len(self.deal.owners))
        blocks = max(int(wanted.sum(1).max()), 1)
        tokens = self._tokens_of((~wanted).to(torch.uint8).argsort(stable=True)[:, :blocks]).to(device)
        mask = masks.padding((wanted.sum(1) * self.deal.block)[entries].to(device))
        if self._mask is not None:
            mask &= self._mask.select(self.tokens[entries], self._all_tokens.shape[1], tokens[entries])
        planned = plan(mask, (batch, heads, self.tokens.shape[1]), (batch, kv_heads, tokens.shape[1]), device=device)
        return Keys(blocks, (wanted.cumsum(1) - 1).where(wanted, -1).to(device), tokens, mask, planned)

    def _tokens_of(self, blocks: Tensor) -> Tensor:
        return (blocks[..., None] * self.deal.block + torch.arange(self.deal.block, device="cpu")).flatten(1)

    @staticmethod
    def _along(indices: Tensor, x: Tensor, dim: int, length: int) -> Tensor:
        if not 0 < dim % max(x.dim(), 1) < x.dim() or len(x) != len(indices) or x.shape[dim] != length:
            raise ValueError(
                f"x has shape {list(x.shape)}, but must have batch size {len(indices)} and {length} along dim {dim}"
            )
        return indices.view(*indices.shape, *[1] * (x.dim() - 2)).movedim(1, dim)


def shard(
    mask: Mask | None, length: int, *, batch: int = 1, heads: int = 1, kv_heads: int | None = None,
    device: torch.device | str | int | None = None, group: dist.ProcessGroup | None = None,
) -> Shard:  # fmt: skip
    """This rank's share of `batch` sequences of `length`. Every rank of `group` must give the same mask.

    `device` defaults to that of the mask's tensors. `heads` and `kv_heads` matter only if the mask has a head axis.
    """
    where = device_or(device, None if mask is None else mask._device())
    dealt = deal(mask, length, dist.get_world_size(group), batch=batch, heads=heads, kv_heads=kv_heads, device=where)
    return Shard(dealt, mask, (batch, heads, kv_heads or heads), where, group)
