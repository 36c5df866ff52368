"""The public calls. Without gradients or tracing they go straight to the core; otherwise through the operators."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _C
from .._expression import as_expression
from .._native import context, is_traced, optional_tensor, optional_view, tensor, view
from .._plan import AnyMask, Plan, plan_arguments, tabulated
from .operators import attend, copy_into, empty_lse, empty_out
from .options import Options, make_options


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AnyMask = None, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AnyMask = None, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AnyMask = None,
    *,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention under any mask, on tensors `[batch, heads, length, dim]` of any strides.

    Args:
        q, k, v: Query head `h` reads key head `h // (H / Hkv)`. `v` may have another `dim`.
        mask: A mask from `anymask.masks`, its plan, or a boolean tensor of rank 4.
        kv_lengths: `[B]`: how much of `k` and `v` is filled. Each entry is masked as if it were alone.
        scale, softcap, bias, alibi_slopes: A score is `scale * q·k` (by default `dim ** -0.5`), then
            `softcap * tanh(score / softcap)`, plus `bias`, minus `alibi_slopes[..., h] * |p - j|`.
        sinks: `[H]`: one more score in each row, which has no value.
        dropout_p: The share of weights to drop, drawn from PyTorch's generator.
        deterministic: Makes gradients repeat bit for bit, as `torch.use_deterministic_algorithms` does.
        q_scale, k_scale, v_scale: For e4m3 inputs, which give a bfloat16 result: float32 tensors that broadcast to
            `[B, Hkv]` and turn stored values into real ones.
        return_lse: Also return each row's log-sum-exp, float32 `[B, H, Lq]`.
        out: Where to write the result, when no gradient is needed.
        backend: `"hopper"`, `"portable"` or `"cpu"`; `None` picks the fastest that fits.
        batch_invariant: Makes the bits of a batch entry's result independent of the other entries.
    """
    q, k, v = tensor("q", q), tensor("k", k), tensor("v", v)
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    if forward_ad._current_level >= 0:
        _refuse_tangents(q, k, v, bias, sinks)
    options = make_options(
        q, bias, alibi_slopes, sinks, scale, softcap, backend,
        scales=(q_scale, k_scale, v_scale), dropout_p=dropout_p, deterministic=deterministic,
        batch_invariant=batch_invariant,
    )  # fmt: skip
    needs_grad = torch.is_grad_enabled() and _any_requires_grad(q, k, v, options)
    if needs_grad and q.dtype is torch.float8_e4m3fn:
        raise TypeError(f"q has type {q.dtype}, which has no gradients; train in 16 bits, or use torch.no_grad()")
    if out is not None and (needs_grad or (tensor("out", out).requires_grad and torch.is_grad_enabled())):
        raise ValueError("out cannot be given where a gradient is needed; leave it out, or use torch.no_grad()")

    if needs_grad or is_traced(q):
        result, always_lse = attend(q, k, v, *plan_arguments(mask, q, k, kv_lengths), *options)
        if out is not None:
            result = copy_into(out, result)
        return (result, always_lse) if return_lse else result

    if not isinstance(mask, Plan):
        mask = tabulated(as_expression(mask), q, k)
    core = options.to_core(None if mask is None else mask._to_core(), optional_tensor("kv_lengths", kv_lengths))
    result = empty_out(q, v) if out is None else out
    lse = empty_lse(q) if return_lse else None
    _C.attention(view(q), view(k), view(v), (view(result), optional_view(lse)), core, context(q))
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result if lse is None else (result, lse)


def attention_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: AnyMask = None,
    *,
    d_lse: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`dq, dk, dv`, for schedules that call the backward pass themselves.

    `out` and `lse` may be those of more keys than `k`, as `merge` gives them. `dk` and `dv` are then those of these
    keys, and `dq` is their share. The options are as in `attention`.
    """
    q, k, v = tensor("q", q), tensor("k", k), tensor("v", v)
    given = tensor("d_out", d_out), optional_tensor("d_lse", d_lse), tensor("out", out), tensor("lse", lse)
    options = make_options(q, bias, alibi_slopes, sinks, scale, softcap, backend, deterministic=deterministic)
    dq, dk, dv, _, _ = torch.ops.anymask.attention_backward(
        *given, [False, False], q, k, v, *plan_arguments(mask, q, k, kv_lengths), *options
    )
    return dq, dk, dv


def autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    eligible = x.is_floating_point() and x.element_size() in (2, 4) and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if eligible else x


def _refuse_tangents(*given: Any) -> None:
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in given):
        raise RuntimeError("anymask has no forward-mode derivatives")


def _any_requires_grad(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    if options.alibi_slopes is not None and options.alibi_slopes.requires_grad:
        raise ValueError("alibi_slopes requires a gradient, which is not computed; detach it, or learn a bias instead")
    return (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (options.bias is not None and options.bias.requires_grad)
        or (options.sinks is not None and options.sinks.requires_grad)
    )
