"""The public calls. Without gradients or tracing they go straight to the core; otherwise through the operators."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _C
from .._expression import as_expression
from .._native import context, is_traced, optional_tensor, tensor, view
from .._plan import AnyMask, Plan, plan_arguments, tabulated
from .._sharded import is_sharded, on_local_shards
from .jagged import is_jagged, on_packed_values
from .operators import attend, attend_backward
from .options import NO_OPTIONS, Options, allows_tf32, make_options, with_scale_folded
from .results import Results, pick_results


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AnyMask = None, *, return_lse: Literal[False] = False,
    return_max_score: Literal[False] = False, **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AnyMask = None, *, return_lse: Literal[True],
    return_max_score: Literal[False] = False, **options: Any,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: AnyMask = None, *, return_max_score: Literal[True], **options: Any
) -> tuple[Tensor, ...]: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AnyMask = None,
    *,
    kv_lengths: Tensor | None = None,
    scale: float | Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    relative_origin: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    fp8_probs: bool = False,
    return_lse: bool = False,
    return_max_score: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    dropout_seed: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Attention under any mask, on tensors `[batch, heads, length, dim]` of any strides.

    Args:
        q, k, v: Query head `h` reads key head `h // (H / Hkv)`. `v` may have another `dim`.
        mask: A mask from `anymask.masks`, its plan, or a boolean tensor of rank 4.
        kv_lengths: `[B]`: how much of `k` and `v` is filled. Each entry is masked as if it were alone.
        scale, softcap, bias, alibi_slopes: A score is `scale * q·k` (by default `dim ** -0.5`), then
            `softcap * tanh(score / softcap)`, plus `bias`, minus `alibi_slopes[..., h] * |p - j|`.
        relative_bias, relative_origin: A table that broadcasts to `[B, H, Lq, n]`. A score also gets its column
            `j - p + relative_origin`, or the nearest that there is. The origin is `n // 2` by default.
        sinks: `[H]`: one more score in each row, which has no value.
        dropout_p: The share of weights to drop, drawn from PyTorch's generator.
        deterministic: Makes gradients repeat bit for bit, as `torch.use_deterministic_algorithms` does.
        q_scale, k_scale, v_scale: For e4m3 inputs, which give a bfloat16 result: float32 tensors that broadcast to
            `[B, Hkv]` and turn stored values into real ones.
        fp8_probs: For e4m3 inputs: lets the probabilities be rounded to e4m3 too, so that both GEMMs run in 8 bits.
        return_lse: Also return each row's log-sum-exp, float32 `[B, H, Lq]`.
        return_max_score: Last, also return each row's largest visible score, in that form. It has no gradient.
        out: Where to write the result, when no gradient is needed.
        backend: `"hopper"`, `"portable"`, `"generic"` or `"cpu"`; `None` picks the fastest that fits.
        batch_invariant: Makes the bits of a batch entry's result independent of the other entries.
        dropout_seed: One int64 on the device, to draw dropout from in place of the generator.
    """
    if type(q) is not Tensor and (is_sharded(q) or is_jagged(q)):
        return _on_plain_tensors(
            q=q, k=k, v=v, mask=mask, kv_lengths=kv_lengths, scale=scale, bias=bias, alibi_slopes=alibi_slopes,
            softcap=softcap, sinks=sinks, dropout_p=dropout_p, deterministic=deterministic, q_scale=q_scale,
            k_scale=k_scale, v_scale=v_scale, return_lse=return_lse, out=out, backend=backend,
            batch_invariant=batch_invariant, dropout_seed=dropout_seed, relative_bias=relative_bias,
            relative_origin=relative_origin, fp8_probs=fp8_probs, return_max_score=return_max_score,
        )  # fmt: skip
    q, k, v = tensor("q", q), tensor("k", k), tensor("v", v)
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    if scale is not None and isinstance(scale, Tensor):
        q, scale = with_scale_folded(q, scale)
    if forward_ad._current_level >= 0:
        _refuse_tangents(q, k, v, bias, relative_bias, sinks)
    options = make_options(
        q, bias, alibi_slopes, sinks, scale, softcap, backend,
        scales=(q_scale, k_scale, v_scale), dropout_p=dropout_p, dropout_seed=dropout_seed,
        deterministic=deterministic, batch_invariant=batch_invariant, relative=(relative_bias, relative_origin),
        fp8_probs=fp8_probs, return_max_score=return_max_score,
    )  # fmt: skip
    needs_grad = torch.is_grad_enabled() and _any_requires_grad(q, k, v, options)
    if needs_grad and q.dtype is torch.float8_e4m3fn:
        raise TypeError(f"q has type {q.dtype}, which has no gradients; train in 16 bits, or use torch.no_grad()")
    if out is not None and (needs_grad or (tensor("out", out).requires_grad and torch.is_grad_enabled())):
        raise ValueError("out cannot be given where a gradient is needed; leave it out, or use torch.no_grad()")

    if needs_grad or is_traced(q):
        results = attend(q, k, v, *plan_arguments(mask, q, k, kv_lengths), *options.operands())
        return pick_results(results, out, return_lse, return_max_score)

    if not isinstance(mask, Plan):
        mask = tabulated(as_expression(mask), q, k)
    if options is NO_OPTIONS and kv_lengths is None and mask is not None and not allows_tf32(q):
        core = mask._plain_options()
    else:
        core = options.to_core(q, None if mask is None else mask._to_core(), optional_tensor("kv_lengths", kv_lengths))
    wanted = Results(q, v, out, return_lse, return_max_score)
    _C.attention(view(q), view(k), view(v), wanted.views, core, context(q))
    return wanted.written()


def _on_plain_tensors(**arguments: Any) -> Tensor | tuple[Tensor, ...]:
    unwrap: Any = on_local_shards if is_sharded(arguments["q"]) else on_packed_values
    results: Tensor | tuple[Tensor, ...] = unwrap(attention, **arguments)
    return results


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
    scale: float | Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    relative_origin: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    backend: str | None = None,
    dropout_p: float = 0.0,
    dropout_seed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`dq, dk, dv`, for schedules that call the backward pass themselves.

    `out` and `lse` may be those of more keys than `k`, as `merge` gives them. `dk` and `dv` are then those of these
    keys, and `dq` is their share. The options are as in `attention`; dropout needs that call's `dropout_seed`.
    """
    q, k, v = tensor("q", q), tensor("k", k), tensor("v", v)
    given = tensor("d_out", d_out), optional_tensor("d_lse", d_lse), tensor("out", out), tensor("lse", lse)
    if dropout_p and dropout_seed is None:
        raise ValueError(f"dropout_p is {dropout_p}, which needs the dropout_seed that the forward pass was given")
    scaled, number = with_scale_folded(q, scale) if isinstance(scale, Tensor) else (q, scale)
    options = make_options(
        q, bias, alibi_slopes, sinks, number, softcap, backend,
        dropout_p=dropout_p, dropout_seed=dropout_seed, deterministic=deterministic,
        relative=(relative_bias, relative_origin),
    )  # fmt: skip
    planned = plan_arguments(mask, q, k, kv_lengths)
    dq, dk, dv, *_ = attend_backward(*given, [False, False], scaled, k, v, *planned, *options.operands())
    return dq if scaled is q else (dq.float() * scale).to(dq.dtype), dk, dv


def autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    eligible = (
        x.is_floating_point() and x.element_size() in (2, 4) and not x.is_meta and torch.is_autocast_enabled(kind)
    )
    return x.to(torch.get_autocast_dtype(kind)) if eligible else x


def _refuse_tangents(*given: Any) -> None:
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in given):
        raise RuntimeError("anymask has no forward-mode derivatives")


def refuse_learned_slopes(options: Options) -> None:
    if options.alibi_slopes is not None and options.alibi_slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes requires a gradient, which is not computed; detach it, or learn a bias instead")


def _any_requires_grad(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    refuse_learned_slopes(options)
    return (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (options.bias is not None and options.bias.requires_grad)
        or (options.relative_bias is not None and options.relative_bias.requires_grad)
        or (options.sinks is not None and options.sinks.requires_grad)
    )
