"""Attention as PyTorch operators, for autograd and `torch.compile`. They always take a plan, so that the backward
pass sees the mask as the forward pass did."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._native import context, is_traced, optional_view, view
from .._operator import Rule, define_operator, refuse_second_derivatives
from .._plan import PLAN_SCHEMA, Plan, serves_any_batch
from .._sharded import axes_of
from .options import FIRST_OPTIONS, OPTION_TENSORS, Options, define_twins
from .results import empty_results, views_of

_CALL = f"Tensor q, Tensor k, Tensor v, {PLAN_SCHEMA}"


def _forward(
    q: Tensor, k: Tensor, v: Tensor, storage: Tensor, expression: str, integers: Sequence[int], *rest: Any
) -> tuple[Tensor, ...]:
    results, options = empty_results(q, v, rest), Options(*rest)
    core = options.to_core(q, Plan(storage, expression, tuple(integers))._to_core())
    _C.attention(view(q), view(k), view(v), views_of(results, options), core, context(q))
    return results


class _Wanted(NamedTuple):
    """Which gradients an operator gives beside those of `q`, `k` and `v`. The others are empty."""

    bias: bool = False
    sinks: bool = False
    one_sum: bool = False  # `dk` takes in `dv`, which is then empty
    relative_bias: bool = False


def _empty_gradients(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, flags: Sequence[bool], *call: Any
) -> tuple[Tensor, ...]:
    options, (q, k, v), wanted = Options(*call[6:]), call[:3], _Wanted(*flags)
    names = ("bias", "sinks") if len(call[6:]) == FIRST_OPTIONS else ("bias", "sinks", "relative_bias")
    learned = [getattr(options, name) if getattr(wanted, name) else None for name in names]
    extras = [lse.new_empty(0 if x is None else x.shape, dtype=torch.float32) for x in learned]
    return torch.empty_like(q), torch.empty_like(k), v.new_empty(0) if wanted.one_sum else torch.empty_like(v), *extras


def _backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, flags: Sequence[bool], *call: Any
) -> tuple[Tensor, ...]:
    q, k, v, storage, expression, integers, *rest = call
    dq, dk, dv, *extras = gradients = _empty_gradients(d_out, d_lse, out, lse, flags, *call)
    options, wanted = Options(*rest), _Wanted(*flags)
    if wanted.one_sum:
        dv = dk[..., : v.shape[3]]
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    d_bias, d_sinks, d_relative_bias = (
        view(extras[n]) if want else None for n, want in enumerate((wanted.bias, wanted.sinks, wanted.relative_bias))
    )
    _C.attention_backward(
        view(q),
        view(k),
        view(v),
        (view(out), view(lse), None),
        (view(d_out), optional_view(d_lse), None),
        (view(dq), view(dk), view(dv), d_bias, d_sinks, d_relative_bias),
        options.to_core(q, Plan(storage, expression, tuple(integers))._to_core()),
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


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, storage, ctx.expression, ctx.integers, *rest = inputs
    options = Options(*rest)
    ctx.save_for_backward(*output[:2], q, k, v, storage, *(getattr(options, name) for name in OPTION_TENSORS))
    ctx.constants = options._replace(**dict.fromkeys(OPTION_TENSORS), return_max_score=False)  # type: ignore[arg-type]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _d_max: Any = None, is_latent: bool = False
) -> tuple[Tensor | None, ...]:
    out, lse, q, k, v, storage, *tensors = ctx.saved_tensors
    options = ctx.constants._replace(**dict(zip(OPTION_TENSORS, tensors, strict=True)))
    needs = dict(zip(Options._fields, ctx.needs_input_grad[6:], strict=False))
    # Saved tensors that were offloaded or recomputed may come back apart.
    one_sum = is_latent and _aliases(v, k)
    wanted = [bool(needs["bias"]), bool(needs["sinks"]), one_sum, bool(needs.get("relative_bias"))]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    dq, dk, dv, *extras = attend_backward(
        d_out, d_lse, out, lse, wanted, q, k, v, storage, ctx.expression, ctx.integers, *options.operands()
    )
    if is_latent and not one_sum:
        dk[..., : v.shape[3]] += dv
    learned = dict(zip(("bias", "sinks", "relative_bias"), extras, strict=False))
    d_options = [
        learned[name].to(getattr(options, name)) if need and name in learned else None for name, need in needs.items()
    ]
    return dq, dk, None if is_latent else dv, None, None, None, *d_options


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> tuple[Tensor, ...]:
        results = _forward(*call)
        _save(ctx, call, results)
        return results

    backward = staticmethod(_differentiate)


class _LatentAttention(_EagerAttention):
    """It is given `v` detached, and sends all of the gradient through `k`."""

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> Any:
        return _differentiate(ctx, d_results[0], d_results[1], is_latent=True)


def attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The operator, with gradients. Its autograd wrapper takes the host longer than a short kernel takes the GPU, so a
    call that nothing traces goes around it."""
    call: Any = attend_forward if is_traced(q) or is_traced(k) or is_traced(v) else _EagerAttention.apply
    if call is not attend_forward and _is_latent(k, v):
        call, v = _LatentAttention.apply, v.detach()
    results: tuple[Tensor, ...] = call(q, k, v, *rest)
    return results


def _as_one_batch(
    option_count: int, operator: Rule, count: int, axes: tuple[Any, ...], arguments: tuple[Any, ...]
) -> Any:
    """The `vmap` rule that joins the mapped axis to the batch, if no mask or option tells entries apart."""
    *tensors, storage, expression, integers = arguments[:-option_count]
    options = Options(*arguments[-option_count:])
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

    results = operator(*map(joined, tensors, axes), storage, expression, integers, *options[:option_count])
    return tuple(x.unflatten(0, (count, len(x) // count)) for x in results)


def _define_forward(schema: str, option_count: int) -> Rule:
    return define_operator(
        schema,
        _forward,
        lambda q, k, v, *rest: empty_results(q, v, rest[3:]),
        differentiate=_differentiate,
        save=_save,
        vmap=functools.partial(_as_one_batch, option_count),
    )


def _define_backward(schema: str, option_count: int) -> Rule:
    rule = functools.partial(_as_one_batch, option_count)
    return define_operator(schema, _backward, _empty_gradients, differentiate=refuse_second_derivatives, vmap=rule)


attend_forward = define_twins(_define_forward, "attention", _CALL, "(Tensor, Tensor)", more="Tensor")
attend_backward = define_twins(
    _define_backward,
    "attention_backward",
    f"Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, bool[] wanted, {_CALL}",
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    more="Tensor",
)
