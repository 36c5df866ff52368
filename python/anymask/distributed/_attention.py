"""Attention over a shard. It takes its own keys first, and each stage's while the next stage's are on their way."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import masks
from .._native import integer, tensor
from .._ops.attention import autocast, refuse_learned_slopes
from .._ops.merge import merge
from .._ops.operators import attend_backward, attend_forward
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
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    relative_origin: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Attention from this rank's queries to all ranks' keys. Every rank calls it, and later its backward pass.

    The tensors are `[B, heads, length / ranks, dim]` and hold `shard.tokens`. `chosen` has a list for each of
    this rank's queries, of blocks of `chosen_size` keys in the whole sequence; it narrows the shard's mask as
    `masks.indices` would. The other options are as in `anymask.attention` on the whole sequence, but `bias` and
    `relative_bias` have one row for all queries. Their gradients and that of `sinks` are this rank's share, as that of
    any weight is.
    """
    batch, length = shard.tokens.shape
    for name, x in zip("qkv", (q, k, v), strict=True):
        if tensor(name, x).dim() != 4 or (x.shape[0], x.shape[2]) != (batch, length):
            raise ValueError(f"{name} has shape {list(x.shape)}, but the shard's is [{batch}, heads, {length}, dim]")
    q, k, v = autocast(q), autocast(k), autocast(v)
    if v.dtype != k.dtype or v.shape[1] != k.shape[1]:
        raise ValueError(f"v is {v.dtype} with {v.shape[1]} heads, but must be as k is, {k.dtype} with {k.shape[1]}")
    options = make_options(
        q, bias, alibi_slopes, sinks, scale, softcap, backend,
        dropout_p=dropout_p, deterministic=deterministic, relative=(relative_bias, relative_origin),
    )  # fmt: skip
    refuse_learned_slopes(options)
    for name, table in ("bias", bias), ("relative_bias", relative_bias):
        if table is not None and table.dim() >= 2 and table.shape[-2] != 1:
            raise ValueError(f"{name} has shape {list(table.shape)}, but on a shard must have one row for all queries")
    if bias is not None:
        whole = shard.deal.block * shard.deal.owners.shape[1]
        if not 1 <= bias.dim() <= 4 or bias.shape[-1] != whole:
            raise ValueError(f"bias has shape {list(bias.shape)}, but must be [batch, heads, 1, {whole}], for all keys")
        bias = bias[(None,) * (4 - bias.dim())]
    if chosen is not None:
        masks.indices(chosen)  # which checks its type
        if len(chosen) not in (1, batch) or chosen.shape[-2] != length:
            raise ValueError(f"chosen has shape {list(chosen.shape)}, but must be [{batch}, heads, {length}, entries]")
        if integer("chosen_size", chosen_size) < 1 or shard.deal.block % chosen_size:
            raise ValueError(f"chosen_size is {chosen_size}, but must divide the deal's blocks of {shard.deal.block}")
    call = _Call(shard, options._replace(bias=bias), chosen, chosen_size)
    out: Tensor = _Attention.apply(q, k, v, bias, sinks, relative_bias, call)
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
        if options.bias is not None:
            options = options._replace(bias=options.bias.take_along_dim(keys.tokens[:, None, None], 3))
        if options.alibi_slopes is not None or options.relative_bias is not None:
            options = options._replace(q_positions=self.shard.tokens, kv_positions=keys.tokens)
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
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *learned_and_call: Any) -> Any:
        call = learned_and_call[-1]
        parts = (attend_forward(*arguments)[:2] for _, arguments in call.stages(q, k, v) if arguments)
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
        stages, learned = ctx.call.stages(q, k, v), _OptionGradients(ctx.call, ctx.needs_input_grad[3:6])

        def gradients(stage: Stage | None, arguments: tuple[Any, ...]) -> Any:
            dq, dk, dv, *of_options = attend_backward(d_out, None, out, lse, learned.wanted(stage), *arguments)
            learned.add(stage, *of_options)
            return dq, dk, dv

        dq, dk, dv = gradients(*next(stages))
        sums = _KeyGradients(dk, dv, ctx.call.shard)
        for stage, arguments in stages:
            if arguments is not None:
                part, dk, dv = gradients(stage, arguments)
                dq = dq.float().add_(part)
            sums.send_back(stage, dk, dv)
        return dq.to(q.dtype), *sums.result(), *learned.result(), None


class _OptionGradients:
    """Adds up this rank's share of those of `bias`, `sinks` and `relative_bias`, in float32."""

    def __init__(self, call: _Call, needs: tuple[bool, ...]) -> None:
        self._shard, self._given = call.shard, (call.options.bias, call.options.sinks, call.options.relative_bias)
        self._sums: list[Any] = [
            torch.zeros_like(x, dtype=torch.float32) if x is not None and need else None
            for x, need in zip(self._given, needs, strict=True)
        ]

    def wanted(self, stage: Stage | None) -> list[bool]:
        """The flags of the operator. Only the rank's own keys have the sinks."""
        bias, sinks, relative_bias = (x is not None for x in self._sums)
        return [bias, sinks and stage is None, False, relative_bias]

    def add(self, stage: Any, d_bias: Tensor, d_sinks: Tensor, d_relative_bias: Tensor | None = None) -> None:
        bias, sinks, relative_bias = self._sums
        if bias is not None:
            tokens = (self._shard._own_keys if stage is None else stage.keys).tokens
            whole = bias.new_zeros(*d_bias.shape[:3], bias.shape[3])
            bias += whole.scatter_(3, tokens[:, None, None].expand_as(d_bias), d_bias).sum_to_size(bias.shape)
        if sinks is not None and stage is None:
            sinks += d_sinks
        if relative_bias is not None:
            relative_bias += d_relative_bias

    def result(self) -> list[Tensor | None]:
        return [None if total is None else total.to(x) for total, x in zip(self._sums, self._given, strict=True)]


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
