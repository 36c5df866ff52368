"""The calls for inference. They have no gradients, and are operators only while PyTorch traces them."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from .. import _C
from .._encoding import decode, encode
from .._expression import as_expression
from .._mask import Mask
from .._native import context, is_traced, optional_tensor, optional_view, tensor, view
from .._operator import define_operator
from .._plan import Plan
from .attention import autocast
from .operators import copy_into, empty_lse, empty_out
from .options import OPTIONS_SCHEMA, Options, make_options, with_scale_folded


class _Cache(NamedTuple):
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    kv_lengths: Tensor
    q_offsets: Tensor | None

    def to_core(self) -> "_C.Cache":
        k, v, table, lengths, offsets = self
        return view(k), view(v), view(table), view(lengths), optional_view(offsets)


def _cache(k_cache: Any, v_cache: Any, page_table: Any, kv_lengths: Any, q_offsets: Any) -> _Cache:
    caches = tensor("k_cache", k_cache), tensor("v_cache", v_cache)
    requests = tensor("page_table", page_table), tensor("kv_lengths", kv_lengths)
    return _Cache(*caches, *requests, optional_tensor("q_offsets", q_offsets))


@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, kv_lengths: Tensor, mask: Mask | None = None,
    *, return_lse: Literal[True], **options: Any,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, kv_lengths: Tensor, mask: Mask | None = None,
    *, return_lse: Literal[False] = False, **options: Any,
) -> Tensor: ...  # fmt: skip
def paged_attention(  # type: ignore[misc]
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    mask: Mask | None = None,
    *,
    q_offsets: Tensor | None = None,
    batch_invariant: bool = False,
    scale: float | Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention from each request's new tokens to its keys in a paged cache, which already holds the new ones.

    Args:
        q: `[B, H, Lq, dim]`; or, with `q_offsets`, `[1, H, all tokens, dim]`.
        k_cache, v_cache: `[pages, Hkv, page size, dim]` with any strides. For latent attention, `v_cache` is
            `k_cache[..., :512]`.
        page_table: `[B, most pages]`.
        kv_lengths: `[B]`: each request's keys, its new tokens included.
        mask: `causal`, the windows, `chunked`, `prefix`, `tree`, `indices`, or a combination. It holds for each
            request with its own `Lq` and `Lk`. The rows of `chosen` are those of `q`.
        q_offsets: `[B + 1]`: where each request's tokens are in `q`. Rows outside them give 0.
        batch_invariant: Makes the bits of a request's result independent of the rest of its batch.

    The other options are as in `attention`.
    """
    q, cache = tensor("q", q), _cache(k_cache, v_cache, page_table, kv_lengths, q_offsets)
    if isinstance(mask, Plan):
        raise ValueError("mask is a plan, which is for one pair of lengths; give paged_attention the mask itself")
    tree = as_expression(mask)
    if q.dtype != k_cache.dtype:
        q = autocast(q)
    if scale is not None and isinstance(scale, Tensor):
        q, scale = with_scale_folded(q, scale)
    scales = q_scale, k_scale, v_scale
    options = make_options(
        q, bias, alibi_slopes, sinks, scale, softcap, backend, scales=scales, batch_invariant=batch_invariant
    )
    _refuse_gradients("paged_attention", q, k_cache, v_cache, bias, sinks, optional_tensor("out", out))
    if is_traced(q) and not (tree is not None and tree._has_functions):  # which the core refuses
        result, lse = torch.ops.anymask.paged_attention(q, *cache, *encode((tree,)), *options)
        result = result if out is None else copy_into(out, result)
        return (result, lse) if return_lse else result

    result = empty_out(q, v_cache) if out is None else out
    lse = empty_lse(q) if return_lse else None
    core = options.to_core(None if tree is None else tree._to_core())
    _C.paged_attention(view(q), cache.to_core(), (view(result), optional_view(lse)), core, context(q))
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result if lse is None else (result, lse)


def check_paged_attention(
    q: Tensor, cache: tuple[Any, ...], mask: Mask, *, scale: Any, softcap: Any, alibi_slopes: Any = None, **more: Any
) -> None:
    """Raises for whatever `paged_attention` would, so that a caller can know before it appends to the cache."""
    if is_traced(q):
        return
    q = q if q.dtype == cache[0].dtype else autocast(q)
    if isinstance(scale, Tensor):
        q, scale = with_scale_folded(q, scale)
    scales = more.get("q_scale"), more.get("k_scale"), more.get("v_scale")
    options = make_options(q, None, alibi_slopes, None, scale, softcap, None, scales=scales)
    _C.check_paged_attention(view(q), _cache(*cache).to_core(), options.to_core(mask._to_core()))


def append_to_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    page_table: Tensor,
    kv_lengths: Tensor,
    *,
    q_offsets: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Writes new keys and values, `[B, Hkv, Lq, dim]`, to the last places of each request.

    The other arguments are those of the `paged_attention` that follows, so `kv_lengths` counts the new tokens. A
    request of length 0 is left out. For latent attention, `v` and `v_cache` are `None`. An e4m3 cache stores each
    element divided by its scale.
    """
    k, v = tensor("k", k), optional_tensor("v", v)
    if v_cache is None and v is not None:
        raise ValueError("v is given, but v_cache is None")
    cache = _cache(k_cache, k_cache if v_cache is None else v_cache, page_table, kv_lengths, q_offsets)
    scales = optional_tensor("k_scale", k_scale), optional_tensor("v_scale", v_scale)
    _refuse_gradients("append_to_cache", k, v, k_cache, v_cache)
    append = torch.ops.anymask.append_to_cache if is_traced(k) else _append
    append(k, v, *scales, k_cache, v_cache, *cache[2:])


def _refuse_gradients(call: str, *given: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in given):
        raise ValueError(f"an input requires a gradient, which {call} does not give; use torch.no_grad()")


def _empty_results(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_out(q, v_cache), empty_lse(q)


def _paged_attention(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    cache, (mask,), options = _Cache(*rest[:5]), decode(*rest[5:8]), Options(*rest[8:])
    out, lse = _empty_results(q, *cache)
    _C.paged_attention(view(q), cache.to_core(), (view(out), view(lse)), options.to_core(mask), context(q))
    return out, lse


def _append(
    k: Tensor,
    v: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    *requests: Any,
) -> None:
    cache = _Cache(k_cache, k_cache if v_cache is None else v_cache, *requests)
    _C.append_to_cache(
        view(k), optional_view(v), optional_view(k_scale), optional_view(v_scale), cache.to_core(), context(k)
    )
    torch.autograd.graph.increment_version(cache[:2])


_REQUESTS = "Tensor page_table, Tensor kv_lengths, Tensor? q_offsets"
define_operator(
    f"paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, {_REQUESTS}, str expression, SymInt[] integers, "
    f"Tensor[] tensors, {OPTIONS_SCHEMA}) -> (Tensor, Tensor)",
    _paged_attention,
    _empty_results,
)
define_operator(
    "append_to_cache(Tensor k, Tensor? v, Tensor? k_scale, Tensor? v_scale, Tensor(a!) k_cache, Tensor(b!)? v_cache, "
    f"{_REQUESTS}) -> ()",
    _append,
    lambda *arguments: None,
)
