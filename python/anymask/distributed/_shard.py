"""One rank's share of a deal: its tokens, its mask, and the exchange that brings it the keys that it needs."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from .. import masks
from .._mask import Mask
from .._native import device_or
from .._plan import Plan, plan
from ._deal import Deal, deal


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
        batch, heads, kv_heads = shape
        self.deal, self.group, self.rank = dealt, group, dist.get_rank(group)
        owners, needs, ranks = dealt.owners.expand(batch, -1), dealt.needs.expand(batch, -1, -1), len(dealt.work)
        self._all_tokens = self._tokens_of(owners.argsort(stable=True)).to(device)
        self.tokens = self._all_tokens.chunk(ranks, 1)[self.rank]

        # Blocks are numbered through the batch: those of this rank's own, and those of the keys that it assembles.
        own, wanted = owners == self.rank, needs[:, self.rank]
        self._blocks = max(int(wanted.sum(1).max()), 1)
        own_places = own.flatten().cumsum(0).view_as(own) - 1
        wanted_places = wanted.cumsum(1) - 1 + self._blocks * torch.arange(batch, device="cpu")[:, None]
        outgoing = [own_places[own & needs[:, rank]] for rank in range(ranks)]
        incoming = [wanted_places[wanted & (owners == rank)] for rank in range(ranks)]
        self._outgoing, self._incoming = torch.cat(outgoing).to(device), torch.cat(incoming).to(device)
        self._sent, self._received = [len(x) for x in outgoing], [len(x) for x in incoming]

        blocks = (~wanted).to(torch.uint8).argsort(stable=True)[:, : self._blocks]
        keys, filled = self._tokens_of(blocks).to(device), (wanted.sum(1) * dealt.block).to(device)
        entries = slice(len(dealt.owners))
        local = masks.padding(filled[entries])
        if mask is not None:
            local &= mask.select(self.tokens[entries], owners.shape[1] * dealt.block, keys[entries])
        nothing = torch.empty((), device=device)
        self.plan: Plan = plan(
            local,
            nothing.expand(batch, heads, self.tokens.shape[1], 1),
            nothing.expand(batch, kv_heads, keys.shape[1], 1),
        )

    def split(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of a tensor whose first axis is the batch and whose axis `dim` has the whole sequence."""
        return x.take_along_dim(self._along(self.tokens, x, dim, self._all_tokens.shape[1]), dim)

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """The whole sequence again, from every rank's tokens. It has no gradient."""
        order, ranks = self._along(self._all_tokens.argsort(), x, dim, self.tokens.shape[1]), len(self._sent)
        parts = self._exchange(x.detach().expand(ranks, *x.shape), [1] * ranks, [1] * ranks)
        return torch.cat(parts.unbind(), dim).take_along_dim(order, dim)

    def _tokens_of(self, blocks: Tensor) -> Tensor:
        return (blocks[..., None] * self.deal.block + torch.arange(self.deal.block, device="cpu")).flatten(1)

    @staticmethod
    def _along(indices: Tensor, x: Tensor, dim: int, length: int) -> Tensor:
        if not 0 < dim % max(x.dim(), 1) < x.dim() or len(x) != len(indices) or x.shape[dim] != length:
            raise ValueError(
                f"x has shape {list(x.shape)}, but must have batch size {len(indices)} and {length} along dim {dim}"
            )
        return indices.view(*indices.shape, *[1] * (x.dim() - 2)).movedim(1, dim)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        source = (rows.cpu() if dist.get_backend(self.group) == "gloo" else rows).contiguous()
        target = source.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(target, source, received, sent, self.group)
        return target.to(rows.device)

    def _as_blocks(self, k: Tensor, v: Tensor) -> Tensor:
        both = torch.cat([k.transpose(1, 2), v.transpose(1, 2)], 3)
        return both.reshape(-1, self.deal.block, *both.shape[2:])

    def _as_heads(self, blocks: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        both = blocks.view(len(self.tokens), -1, *blocks.shape[2:]).transpose(1, 2)
        return both[..., :dim], both[..., dim:]

    def _fetch(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values that this rank's queries need, from every rank's own."""
        arrived = self._exchange(self._as_blocks(k, v)[self._outgoing], self._sent, self._received)
        blocks = arrived.new_empty(len(k) * self._blocks, *arrived.shape[1:])
        return self._as_heads(blocks.index_copy_(0, self._incoming, arrived), k.shape[3])

    def _send_back(self, dk: Tensor, dv: Tensor) -> tuple[Tensor, Tensor]:
        """The reverse, for gradients. Each rank adds up those of its own keys in float32, in the order of the ranks."""
        arrived = self._exchange(self._as_blocks(dk, dv)[self._incoming], self._received, self._sent)
        sums = arrived.new_zeros(self.tokens.numel() // self.deal.block, *arrived.shape[1:], dtype=torch.float32)
        for places, part in zip(self._outgoing.split(self._sent), arrived.split(self._sent), strict=True):
            sums.index_add_(0, places, part.float())
        return self._as_heads(sums.to(dk.dtype), dk.shape[3])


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
