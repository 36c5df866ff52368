"""Attention as PyTorch operators, for autograd and `torch.compile`. They always take a plan, so that the backward
pass sees the mask as the forward pass did."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._native import context, is_traced, optional_view, view
from .._operator import Rule, define_operator, refuse_second_derivatives
from .._plan import PLAN_SCHEMA, Plan, serves_any_batch
from .._sharded import axes_of
from .options import OPTION_TENSORS, OPTIONS_SCHEMA, Options

_CALL = f"Tensor q, Tensor k, Tensor v, {PLAN_SCHEMA}, {OPTIONS_SCHEMA}"


def empty_out(q: Tensor, v: Tensor) -> Tensor:
    """It follows the memory layout of `q`."""
    dtype = torch.bfloat16 if q.dtype is torch.float8_e4m3fn else None
    if q.dim() != 4 or v.dim() != 4 or q.size(3) in (v.size(3), 0):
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
    """`wanted` is for `bias` and `sinks`, whose gradients are empty otherwise. If it has a third flag, `dk` takes in
    `dv`, which is then empty."""
    options, (q, k, v) = Options(*call[6:]), call[:3]
    extras = [
        lse.new_empty(x.shape if want and x is not None else 0, dtype=torch.float32)
        for want, x in zip(wanted, (options.bias, options.sinks), strict=False)
    ]
    return torch.empty_like(q), torch.empty_like(k), v.new_empty(0) if any(wanted[2:]) else torch.empty_like(v), *extras


def _backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, wanted: Sequence[bool], *call: Any
) -> tuple[Tensor, ...]:
    q, k, v, storage, expression, integers, *rest = call
    dq, dk, dv, d_bias, d_sinks = gradients = _empty_gradients(d_out, d_lse, out, lse, wanted, *call)
    if any(wanted[2:]):
        dv = dk[..., : v.shape[3]]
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


def _is_latent(k: Tensor, v: Tensor) -> bool:
    """Whether `v` is the first columns of a wide `k`, to autograd too. Their gradients then end in the same place, so
    the backward pass need only find their sum, which halves its atomic adds."""
    if k.dim() != 4 or v.dim() != 4 or k.shape[3] <= _C.max_tiled_dim or not k.requires_grad:
        return False
    if v is k:
        return True
    if v.grad_fn is None or v._base is None or v.retains_grad or v._backward_hooks:
        return False
    is_slice = v.grad_fn.next_functions[0][0] is torch.autograd.graph.get_gradient_edge(k).node
    is_sibling = v._base is k._base and v._base.requires_grad and k.grad_fn is not None
    return (is_slice or is_sibling) and _aliases(v, k)


def _aliases(v: Tensor, k: Tensor) -> bool:
    return (v.data_ptr(), v.stride()) == (k.data_ptr(), k.stride()) and v.shape[3] <= k.shape[3]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, storage, ctx.expression, ctx.integers, *options = inputs
    ctx.save_for_backward(*output, q, k, v, storage, *options[:OPTION_TENSORS])
    ctx.constants = options[OPTION_TENSORS:]
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, is_latent: bool = False
) -> tuple[Tensor | None, ...]:
    out, lse, q, k, v, storage, *tensors = ctx.saved_tensors
    options, needs = Options(*tensors, *ctx.constants), Options(*ctx.needs_input_grad[6:])
    wanted = [bool(needs.bias), bool(needs.sinks)]
    # Saved tensors that were offloaded or recomputed may come back apart.
    if is_latent and _aliases(v, k):
        wanted.append(True)
    d_out = torch.zeros_like(out) if d_out is None else d_out
    dq, dk, dv, d_bias, d_sinks = attend_backward(
        d_out, d_lse, out, lse, wanted, q, k, v, storage, ctx.expression, ctx.integers, *options
    )
    if is_latent and len(wanted) == 2:
        dk[..., : v.shape[3]] += dv
    d_bias = d_bias.to(options.bias) if wanted[0] else None
    d_sinks = d_sinks.to(options.sinks) if wanted[1] else None
    return dq, dk, None if is_latent else dv, None, None, None, d_bias, None, d_sinks, *[None] * (len(options) - 3)


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> tuple[Tensor, Tensor]:
        results = _forward(*call)
        _save(ctx, call, results)
        return results

    backward = staticmethod(_differentiate)


class _LatentAttention(_EagerAttention):
    """It is given `v` detached, and sends all of the gradient through `k`."""

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> Any:
        return _differentiate(ctx, d_results[0], d_results[1], is_latent=True)


def attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The operator, with gradients. Its autograd wrapper takes the host longer than a short kernel takes the GPU, so a
    call that nothing traces goes around it."""
    call: Any = _operator if is_traced(q) or is_traced(k) or is_traced(v) else _EagerAttention.apply
    if call is not _operator and _is_latent(k, v):
        call, v = _LatentAttention.apply, v.detach()
    out, lse = call(q, k, v, *rest)
    return out, lse


def _as_one_batch(operator: Rule, count: int, axes: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    """The `vmap` rule that joins the mapped axis to the batch, if no mask or option tells entries apart."""
    *tensors, storage, expression, integers = arguments[: -len(Options._fields)]
    options = Options(*arguments[-len(Options._fields) :])
    wants_more = any(any(x) for x in tensors if isinstance(x, list))
    for name, x in zip(Options._fields, options, strict=True):
        batch = axes_of(name).batch
        if isinstance(x, Tensor) and batch is not None and x.dim() >= -batch and x.shape[batch] != 1:
            return None
    is_mapped = any(isinstance(axis, int) for axis in axes[len(tensors) :])
    if is_mapped or wants_more or options.dropout_p or count == 0 or not serves_any_batch(expression, integers):
        return None

    def joined(x: Any, axis: int | None) -> Any:
        if not isinstance(x, Tensor):
            return x
        return (x.expand(count, *x.shape) if axis is None else x.movedim(axis, 0)).flatten(0, 1)

    results = operator(*map(joined, tensors, axes), storage, expression, integers, *options)
    return tuple(x.unflatten(0, (count, len(x) // count)) for x in results)


_operator = define_operator(
    f"attention({_CALL}) -> (Tensor, Tensor)",
    _forward,
    _empty_results,
    differentiate=_differentiate,
    save=_save,
    vmap=_as_one_batch,
)
attend_backward = define_operator(
    f"attention_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, bool[] wanted, {_CALL}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _empty_gradients,
    differentiate=refuse_second_derivatives,
    vmap=_as_one_batch,
)
