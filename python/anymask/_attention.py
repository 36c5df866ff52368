"""The public calls. Without gradients or tracing they go straight to the core; otherwise through the operators."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _C
from ._mask import Mask, as_mask
from ._native import context, is_traced, optional_tensor, optional_view, real, tensor, view
from ._operators import Options, empty_lse, empty_out
from ._plan import Plan, plan, tabulated

AnyMask = Mask | Plan | Tensor | None
_NO_OPTIONS = Options(None, None, None, None, None, None, 0.0, False, "auto")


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
        q_scale, k_scale, v_scale: Reserved for 8-bit inputs, which no back end takes.
        return_lse: Also return each row's log-sum-exp, float32 `[B, H, Lq]`.
        out: Where to write the result, when no gradient is needed.
        backend: `"hopper"`, `"portable"` or `"cpu"`; `None` picks the fastest that fits.
    """
    q, k, v = tensor("q", q), tensor("k", k), tensor("v", v)
    if q_scale is not None or k_scale is not None or v_scale is not None:
        raise ValueError(f"q_scale, k_scale and v_scale are for 8-bit inputs, but q has type {q.dtype}; use scale")
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    if forward_ad._current_level >= 0:
        _refuse_tangents(q, k, v, bias, sinks)
    numbers = scale is None and softcap is None and type(dropout_p) is float and dropout_p == 0
    if numbers and bias is alibi_slopes is sinks is None and backend is None and not deterministic:
        options = _NO_OPTIONS
    else:
        options = _options(q, bias, alibi_slopes, sinks, scale, softcap, dropout_p, deterministic, backend)
    needs_grad = torch.is_grad_enabled() and _any_requires_grad(q, k, v, options)
    if out is not None and (needs_grad or (tensor("out", out).requires_grad and torch.is_grad_enabled())):
        raise ValueError("out cannot be given where a gradient is needed; leave it out, or use torch.no_grad()")

    if needs_grad or is_traced(q):
        result, lse = torch.ops.anymask.attention(q, k, v, *_planned(mask, q, k, kv_lengths), *options)
        if out is not None:
            result = _copy_into(out, result)
        return (result, lse) if return_lse else result

    if not isinstance(mask, Plan):
        mask = tabulated(as_mask(mask), q, k)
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
    options = _options(q, bias, alibi_slopes, sinks, scale, softcap, 0.0, deterministic, backend)
    dq, dk, dv, _, _ = torch.ops.anymask.attention_backward(
        *given, [False, False], q, k, v, *_planned(mask, q, k, kv_lengths), *options
    )
    return dq, dk, dv


def _options(
    q: Tensor,
    bias: Any,
    alibi_slopes: Any,
    sinks: Any,
    scale: Any,
    softcap: Any,
    dropout_p: Any,
    deterministic: Any,
    backend: Any,
) -> Options:
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}, but must be a name or None")
    dropout_p = real("dropout_p", dropout_p)
    return Options(
        optional_tensor("bias", bias),
        optional_tensor("alibi_slopes", alibi_slopes),
        optional_tensor("sinks", sinks),
        # Drawn on the device, so that each replay of a graph draws again.
        torch.randint(1 << 62, (), device=q.device) if 0 < dropout_p <= 1 else None,
        None if scale is None else real("scale", scale),
        None if softcap is None else real("softcap", softcap),
        dropout_p,
        bool(deterministic),
        "auto" if backend is None else backend,
    )


def _autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    eligible = x.is_floating_point() and x.dtype != torch.float64 and torch.is_autocast_enabled(kind)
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


def _planned(mask: AnyMask, q: Tensor, k: Tensor, kv_lengths: Tensor | None) -> tuple[Tensor, str, tuple[int, ...]]:
    if not isinstance(mask, Plan):
        mask = plan(mask, q, k, kv_lengths=kv_lengths)
    elif kv_lengths is not None:
        raise ValueError("kv_lengths cannot be given with a plan, which is a snapshot; give it to plan()")
    return mask._storage, mask._expression, mask._integers


def _copy_into(out: Tensor, result: Tensor) -> Tensor:
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError(f"out must be {result.dtype} of shape {list(result.shape)} on {result.device}")
    return out.copy_(result)
