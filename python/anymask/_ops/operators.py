"""Attention as PyTorch operators, for autograd and `torch.compile`. They always take a plan, so that the backward
pass sees the mask as the forward pass did."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._native import context, define_operator, is_traced, optional_view, view
from .._plan import PLAN_SCHEMA, Plan
from .options import OPTIONS_SCHEMA, Options

_OPTION_TENSORS = 7
_CALL = f"Tensor q, Tensor k, Tensor v, {PLAN_SCHEMA}, {OPTIONS_SCHEMA}"


def empty_out(q: Tensor, v: Tensor) -> Tensor:
    """It follows the memory layout of `q`."""
    dtype = torch.bfloat16 if q.dtype is torch.float8_e4m3fn else None
    if q.dim() != 4 or v.dim() != 4 or q.shape[3] in (v.shape[3], 0):
        return torch.empty_like(q, dtype=dtype)
    return torch.empty_like(q[..., :1].expand(-1, -1, -1, v.shape[3]), dtype=dtype)


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.float32)


def copy_into(out: Tensor, result: Tensor) -> Tensor:
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError(f"out must be {result.dtype} of shape {list(result.shape)} on {result.device}")
    return out.copy_(result)


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_out(q, v), empty_lse(q)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, storage: Tensor, expression: str, integers: Sequence[int], *rest: Any
) -> tuple[Tensor, Tensor]:
    out, lse = _empty_results(q, k, v)
    options = Options(*rest).to_core(Plan(storage, expression, tuple(integers))._to_core())
    _C.attention(view(q), view(k), view(v), (view(out), view(lse)), options, context(q))
    return out, lse


def _empty_gradients(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, wanted: Sequence[bool], *call: Any
) -> tuple[Tensor, ...]:
    """`wanted` is for `bias` and `sinks`, whose gradients are empty otherwise."""
    options = Options(*call[6:])
    extras = [
        lse.new_empty(x.shape if want and x is not None else 0, dtype=torch.float32)
        for want, x in zip(wanted, (options.bias, options.sinks), strict=True)
    ]
    return *(torch.empty_like(x) for x in call[:3]), *extras


def _backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, wanted: Sequence[bool], *call: Any
) -> tuple[Tensor, ...]:
    q, k, v, storage, expression, integers, *rest = call
    dq, dk, dv, d_bias, d_sinks = gradients = _empty_gradients(d_out, d_lse, out, lse, wanted, *call)
    options = Options(*rest)
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    _C.attention_backward(
        view(q),
        view(k),
        view(v),
        (view(out), view(lse)),
        (view(d_out), optional_view(d_lse)),
        (view(dq), view(dk), view(dv), view(d_bias) if wanted[0] else None, view(d_sinks) if wanted[1] else None),
        options.to_core(Plan(storage, expression, tuple(integers))._to_core()),
        context(q),
    )
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, storage, ctx.expression, ctx.integers, *options = inputs
    ctx.save_for_backward(*output, q, k, v, storage, *options[:_OPTION_TENSORS])
    ctx.constants = options[_OPTION_TENSORS:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, q, k, v, storage, *tensors = ctx.saved_tensors
    options, needs = Options(*tensors, *ctx.constants), Options(*ctx.needs_input_grad[6:])
    wanted = [bool(needs.bias), bool(needs.sinks)]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    dq, dk, dv, d_bias, d_sinks = torch.ops.anymask.attention_backward(
        d_out, d_lse, out, lse, wanted, q, k, v, storage, ctx.expression, ctx.integers, *options
    )
    d_bias = d_bias.to(options.bias) if wanted[0] else None
    d_sinks = d_sinks.to(options.sinks) if wanted[1] else None
    return dq, dk, dv, None, None, None, d_bias, None, d_sinks, *[None] * (len(options) - 3)


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> tuple[Tensor, Tensor]:
        results = _forward(*call)
        _save(ctx, call, results)
        return results

    backward = staticmethod(_differentiate)


def attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The operator, with gradients. Its autograd wrapper takes the host longer than a short kernel takes the GPU, so a
    call that nothing traces goes around it."""
    must_be_seen = q.is_meta or is_traced(q) or is_traced(k) or is_traced(v)
    call: Any = torch.ops.anymask.attention if must_be_seen else _EagerAttention.apply
    out, lse = call(q, k, v, *rest)
    return out, lse


def refuse_second_derivatives(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError("anymask has no second derivatives")


define_operator(f"attention({_CALL}) -> (Tensor, Tensor)", _forward, _empty_results)
torch.library.register_autograd("anymask::attention", _differentiate, setup_context=_save)

define_operator(
    f"attention_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, bool[] wanted, {_CALL}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _empty_gradients,
)
torch.library.register_autograd("anymask::attention_backward", refuse_second_derivatives)
