from typing import Any

import torch
from torch import Tensor

from .._native import tensor
from .._ops.attention import autocast
from .._ops.options import Options, make_options
from .._plan import plan_arguments
from ._shard import Shard


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shard: Shard,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Attention from this rank's queries to all ranks' keys. Every rank calls it, and later its backward pass.

    The tensors are `[B, heads, length / ranks, dim]` and hold `shard.tokens`. The options are as in
    `anymask.attention`; the gradient of `sinks` is this rank's share, as that of any weight is.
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
    if options.seed is not None:  # ranks often share a generator's seed
        options = options._replace(seed=options.seed + shard.rank)
    out: Tensor = _Attention.apply(q, k, v, sinks, shard, options)
    return out


class _Attention(torch.autograd.Function):
    """The backward pass fetches the keys again, so that no layer keeps more than its own."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, shard: Shard, options: Options) -> Any:
        out, lse = torch.ops.anymask.attention(
            q, *shard._fetch(k, v), *plan_arguments(shard.plan, q, k, None), *options
        )
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.shard, ctx.options = shard, options
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Any:
        q, k, v, out, lse = ctx.saved_tensors
        shard, wants_sinks = ctx.shard, ctx.needs_input_grad[3]
        call = q, *shard._fetch(k, v), *plan_arguments(shard.plan, q, k, None), *ctx.options
        dq, dk, dv, _, d_sinks = torch.ops.anymask.attention_backward(
            d_out, None, out, lse, [False, wants_sinks], *call
        )
        return dq, *shard._send_back(dk, dv), d_sinks.to(ctx.options.sinks) if wants_sinks else None, None, None
