"""Attention over a shard. It takes its own keys first, and each stage's while the next stage's are on their way."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import masks
from .._native import integer, tensor
from .._ops.attention import autocast
from .._ops.merge import merge
from .._ops.options import Options, make_options
from .._plan import plan_arguments
from ._exchange import Transfer, as_heads, pick_blocks
from ._shard import Keys, Shard, Stage


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shard: Shard,
    *,
    chosen: Tensor | None = None,
    chosen_size: int = 1,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Attention from this rank's queries to all ranks' keys. Every rank calls it, and later its backward pass.

    The tensors are `[B, heads, length / ranks, dim]` and hold `shard.tokens`. `chosen` has a list for each of
    this rank's queries, of blocks of `chosen_size` keys in the whole sequence; it narrows the shard's mask as
    `masks.indices` would. The other options are as in `anymask.attention`. The gradient of `sinks` is this rank's
    share, as that of any weight is.
    """
    batch, length = shard.tokens.shape
    for name, x in zip("qkv", (q, k, v), strict=True):
        if tensor(name, x).dim() != 4 or (x.shape[0], x.shape[2]) != (batch, length):
            raise ValueError(f"{name} has shape {list(x.shape)}, but the shard's is [{batch}, heads, {length}, dim]")
    q, k, v = autocast(q), autocast(k), autocast(v)
    if v.dtype != k.dtype or v.shape[1] != k.shape[1]:
        raise ValueError(f"v is {v.dtype} with {v.shape[1]} heads, but must be as k is, {k.dtype} with {k.shape[1]}")
    options = make_options(
        q, None, None, sinks, scale, softcap, backend, dropout_p=dropout_p, deterministic=deterministic
    )
    if chosen is not None:
        masks.indices(chosen)  # which checks its type
        if len(chosen) not in (1, batch) or chosen.shape[-2] != length:
            raise ValueError(f"chosen has shape {list(chosen.shape)}, but must be [{batch}, heads, {length}, entries]")
        if integer("chosen_size", chosen_size) < 1 or shard.deal.block % chosen_size:
            raise ValueError(f"chosen_size is {chosen_size}, but must divide the deal's blocks of {shard.deal.block}")
    out: Tensor = _Attention.apply(q, k, v, sinks, _Call(shard, options, chosen, chosen_size))
    return out


class _Call(NamedTuple):
    shard: Shard
    options: Options
    chosen: Tensor | None
    chosen_size: int

    def stages(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Stage | None, tuple[Any, ...] | None]]:
        """Each stage, with the operator's arguments if any keys came. The first is None, for this rank's own."""
        shard = self.shard
        transfers = (
            Transfer(pick_blocks(k, v, stage.outgoing, shard.deal.block), stage.sent, stage.received, shard.group)
            for stage in shard._stages
        )
        coming: Any = next(transfers, None)
        yield None, self._arguments(0, shard._own_keys, q, k, v)
        for stage in shard._stages:
            arrived, coming = coming.result(), next(transfers, None)
            if stage.keys is None:
                yield stage, None
                continue
            if len(arrived) != len(k) * stage.keys.blocks:
                padded = arrived.new_empty(len(k) * stage.keys.blocks, *arrived.shape[1:])
                arrived = padded.index_copy_(0, stage.incoming, arrived)
            yield stage, self._arguments(stage.number, stage.keys, q, *as_heads(arrived, len(k), k.shape[3]))

    def _arguments(self, number: int, keys: Keys, q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...]:
        options = self.options if number == 0 else self.options._replace(sinks=None)
        if options.seed is not None:  # ranks often share a generator's seed, and a stage counts its keys from 0
            options = options._replace(seed=options.seed + (number * self.shard._ranks + self.shard.rank))
        mask = keys.plan if self.chosen is None else keys.mask & self._lists(self.chosen, keys)
        return q, k, v, *plan_arguments(mask, q, k, None), *options.operands()

    def _lists(self, chosen: Tensor, keys: Keys) -> Any:
        """The entries that lie among these keys, by their places there."""
        each = self.shard.deal.block // self.chosen_size
        entries = chosen.expand(len(keys.places), *chosen.shape[1:]).flatten(1).long()
        blocks = (entries // each).clamp(0, keys.places.shape[1] - 1)
        places = keys.places.gather(1, blocks)
        own = (places * each + entries % each).where((places >= 0) & (blocks == entries // each), -1)
        return masks.indices(own.view(len(own), *chosen.shape[1:]), (1, self.chosen_size))


class _Attention(torch.autograd.Function):
    """The backward pass fetches the keys again, so that no layer keeps more than its own."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: _Call) -> Any:
        parts = (torch.ops.anymask.attention(*arguments) for _, arguments in call.stages(q, k, v) if arguments)
        out, lse = next(parts)
        for part, part_lse in parts:
            out, lse = merge([out.float(), part], [lse, part_lse])
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.call = call
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Any:
        q, k, v, out, lse = ctx.saved_tensors
        shard, stages, wants_sinks = ctx.call.shard, ctx.call.stages(q, k, v), ctx.needs_input_grad[3]

        def gradients(arguments: tuple[Any, ...], of_sinks: bool = False) -> Any:
            return torch.ops.anymask.attention_backward(d_out, None, out, lse, [False, of_sinks], *arguments)

        dq, dk, dv, _, d_sinks = gradients(next(stages)[1], wants_sinks)
        sums = _KeyGradients(dk, dv, shard)
        for stage, arguments in stages:
            if arguments is not None:
                part, dk, dv, _, _ = gradients(arguments)
                dq = dq.float().add_(part)
            sums.send_back(stage, dk, dv)
        return dq.to(q.dtype), *sums.result(), d_sinks.to(ctx.call.options.sinks) if wants_sinks else None, None


class _KeyGradients:
    """Adds up those of a rank's own keys in float32, in the order of the stages. A stage's travel during the next."""

    def __init__(self, dk: Tensor, dv: Tensor, shard: Shard) -> None:
        self._shard, self._dtype, self._dim = shard, dk.dtype, dk.shape[3]
        both = torch.cat([dk.transpose(1, 2), dv.transpose(1, 2)], 3).float()
        self._sums = both.reshape(-1, shard.deal.block, *both.shape[2:])
        self._coming: tuple[Stage, Transfer] | None = None

    def send_back(self, stage: Stage, dk: Tensor, dv: Tensor) -> None:
        blocks = pick_blocks(dk, dv, stage.incoming, self._shard.deal.block)
        coming = stage, Transfer(blocks, stage.received, stage.sent, self._shard.group)
        self._add_arrived()
        self._coming = coming

    def result(self) -> tuple[Tensor, Tensor]:
        self._add_arrived()
        return as_heads(self._sums.to(self._dtype), len(self._shard.tokens), self._dim)

    def _add_arrived(self) -> None:
        if self._coming is not None:
            stage, transfer = self._coming
            self._sums.index_add_(0, stage.outgoing, transfer.result().float())
