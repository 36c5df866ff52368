"""Attention in a paged cache. It has no gradients, and is an operator only while PyTorch traces it."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from torch import Tensor

from .. import _C
from .._encoding import decode, encode
from .._expression import Expression, as_expression
from .._mask import Mask
from .._native import context, is_traced, optional_tensor, tensor, view
from .._operator import define_operator
from .._plan import AnyMask, Plan, make_plan
from .attention import autocast
from .options import FIRST_OPTIONS, NO_OPTIONS, Options, allows_tf32, define_twins, make_options, with_scale_folded
from .paged_cache import CSR_SCHEMA, REQUESTS_SCHEMA, Cache, CsrPages, checked_cache, refuse_gradients
from .results import Results, empty_results, pick_results, views_of


@overload
def paged_attention(
    *arguments: Any, return_lse: Literal[False] = False, return_max_score: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def paged_attention(
    *arguments: Any, return_lse: Literal[True], return_max_score: Literal[False] = False, **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(*arguments: Any, return_max_score: Literal[True], **options: Any) -> tuple[Tensor, ...]: ...
def paged_attention(  # type: ignore[misc]
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | CsrPages,
    kv_lengths: Tensor | None,
    mask: AnyMask = None,
    *,
    q_offsets: Tensor | None = None,
    shared_prefix: int = 0,
    batch_invariant: bool = False,
    scale: float | Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    relative_origin: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    fp8_probs: bool = False,
    return_lse: bool = False,
    return_max_score: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Attention from each request's new tokens to its keys in a paged cache, which already holds the new ones.

    Args:
        q: `[B, H, Lq, dim]`; or, with `q_offsets`, `[1, H, all tokens, dim]`.
        k_cache, v_cache: `[pages, Hkv, page size, dim]` with any strides. For latent attention, `v_cache` is
            `k_cache[..., :512]`.
        page_table: `[B, most pages]`; or `CsrPages`, with `None` for the lengths.
        kv_lengths: `[B]`: each request's keys, its new tokens included.
        mask: Any mask, or its `plan_paged`. It holds for each request with its own `Lq` and `Lk`. Its tensors for keys
            cover `most pages * page size`, and those for queries have the rows of `q`.
        q_offsets: `[B + 1]`: where each request's tokens are in `q`. Rows outside them give 0.
        shared_prefix: So many keys begin every request, and lie in the first one's pages. They are read once for all.
            The mask must then be `causal`, a `tree` or `None`.
        batch_invariant: Makes the bits of a request's result independent of the rest of its batch.

    The other options are as in `attention`.
    """
    q, cache = tensor("q", q), checked_cache(k_cache, v_cache, page_table, kv_lengths, q_offsets, shared_prefix)
    if q.dtype != k_cache.dtype:
        q = autocast(q)
    if scale is not None and isinstance(scale, Tensor):
        q, scale = with_scale_folded(q, scale)
    scales = q_scale, k_scale, v_scale
    options = make_options(
        q, bias, alibi_slopes, sinks, scale, softcap, backend, scales=scales, batch_invariant=batch_invariant,
        relative=(relative_bias, relative_origin), fp8_probs=fp8_probs, return_max_score=return_max_score,
    )  # fmt: skip
    refuse_gradients("paged_attention", q, k_cache, v_cache, bias, relative_bias, sinks, optional_tensor("out", out))
    known = mask if isinstance(mask, Plan) else as_expression(mask)
    if isinstance(known, Expression) and known._has_functions:
        known = _plan(known, q, cache)
    if is_traced(q):
        return pick_results(_call_operator(q, cache, known, options), out, return_lse, return_max_score)

    if options is NO_OPTIONS and known is not None and not allows_tf32(q):
        core = known._plain_options()
    else:
        core = options.to_core(q, None if known is None else known._to_core())
    wanted = Results(q, v_cache, out, return_lse, return_max_score)
    _C.paged_attention(view(q), cache.to_core(), wanted.views, core, context(q))
    return wanted.written()


def plan_paged(
    mask: AnyMask,
    q: Tensor,
    k_cache: Tensor,
    page_table: Tensor | CsrPages,
    kv_lengths: Tensor | None,
    *,
    q_offsets: Tensor | None = None,
) -> Plan:
    """Plans a mask once for all the layers of a step. The arguments are those of its `paged_attention` calls."""
    if isinstance(mask, Plan):
        raise TypeError("mask is already a plan")
    return _plan(
        as_expression(mask), tensor("q", q), checked_cache(k_cache, k_cache, page_table, kv_lengths, q_offsets)
    )


def _plan(mask: Expression | None, q: Tensor, cache: Cache) -> Plan:
    for name, x, rank in (("q", q, 4), ("k_cache", cache.k_cache, 4), ("kv_lengths", cache.kv_lengths, 1)):
        if x.dim() != rank:
            raise ValueError(f"{name} has shape {list(x.shape)}, but must have {rank} axes")
    _, kv_heads, page_size, _ = cache.k_cache.shape
    lengths, pages = cache.kv_lengths, cache.page_table.shape[-1] if cache.max_pages is None else cache.max_pages
    if cache.page_offsets is not None:
        lengths = ((cache.page_offsets.diff() - 1) * page_size + lengths).clamp(min=0)
    nothing = q.new_empty(())
    queries = nothing.expand(lengths.shape[0], *q.shape[1:3], 1)
    keys = nothing.expand(lengths.shape[0], kv_heads, pages * page_size, 1)
    return make_plan(mask, queries, keys, lengths, cache.q_offsets)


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
    _C.check_paged_attention(view(q), checked_cache(*cache).to_core(), options.to_core(q, mask._to_core()), context(q))


def _call_operator(q: Tensor, cache: Cache, mask: Expression | Plan | None, options: Options) -> Sequence[Tensor]:
    is_plan = isinstance(mask, Plan)
    encoded = (mask._expression, mask._integers, [mask._storage]) if isinstance(mask, Plan) else encode((mask,))
    is_extended = is_plan or cache.page_offsets is not None or cache.shared_prefix != 0
    rest = options.operands()
    if is_extended or len(rest) > FIRST_OPTIONS:
        rest = (*options, *cache[5:], is_plan)
    results: Sequence[Tensor] = _operator(q, *cache[:5], *encoded, *rest)
    return results


def _paged_attention(q: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (expression, integers, tensors), given, later = rest[5:8], rest[8:][: len(NO_OPTIONS)], rest[8 + len(NO_OPTIONS) :]
    cache, options = Cache(*rest[:5], *later[:3]), Options(*given)
    is_plan = later and later[3]
    mask = Plan(tensors[0], expression, tuple(integers))._to_core() if is_plan else decode(*rest[5:8])[0]
    results = empty_results(q, cache.v_cache, given)
    _C.paged_attention(view(q), cache.to_core(), views_of(results, options), options.to_core(q, mask), context(q))
    return results


def _empty_results(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return empty_results(q, v_cache, rest[6:][: len(NO_OPTIONS)])


_operator = define_twins(
    lambda schema, _: define_operator(schema, _paged_attention, _empty_results),
    "paged_attention",
    f"Tensor q, Tensor k_cache, Tensor v_cache, {REQUESTS_SCHEMA}, str expression, SymInt[] integers, Tensor[] tensors",
    "(Tensor, Tensor)",
    more="Tensor",
    later=f", {CSR_SCHEMA}, SymInt shared_prefix, bool is_plan",
)
