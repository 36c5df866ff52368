"""A paged cache, the requests of one step, and writing their new tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._native import context, integer, is_traced, optional_tensor, optional_view, tensor, view
from .._operator import define_operator


class CsrPages(NamedTuple):
    """A page table in CSR form. It takes the place of both `page_table` and `kv_lengths`.

    Request `b` has the pages `pages[offsets[b] : offsets[b + 1]]`, and `last_page_lengths[b]` keys in the last of them.
    `max_pages` is the most that a request has, and by default all. A mask's tensors for keys cover so many pages.
    """

    offsets: Tensor
    pages: Tensor
    last_page_lengths: Tensor
    max_pages: int | None = None


class Cache(NamedTuple):
    """As the core's `PagedCache`."""

    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    kv_lengths: Tensor
    q_offsets: Tensor | None
    page_offsets: Tensor | None = None
    max_pages: int | None = None
    shared_prefix: int = 0

    def to_core(self) -> "_C.Cache":
        k, v, table, lengths, offsets, page_offsets, max_pages, shared_prefix = self
        required = view(k), view(v), view(table), view(lengths)
        return *required, optional_view(offsets), optional_view(page_offsets), max_pages, shared_prefix


REQUESTS_SCHEMA = "Tensor page_table, Tensor kv_lengths, Tensor? q_offsets"
CSR_SCHEMA = "Tensor? page_offsets, SymInt? max_pages"


def checked_cache(
    k_cache: Any, v_cache: Any, table: Any, kv_lengths: Any, q_offsets: Any, shared_prefix: Any = 0
) -> Cache:
    """Checks the Python types. The core checks the rest."""
    k, v, offsets = tensor("k_cache", k_cache), tensor("v_cache", v_cache), optional_tensor("q_offsets", q_offsets)
    shared = integer("shared_prefix", shared_prefix)
    if not isinstance(table, CsrPages):
        return Cache(k, v, tensor("page_table", table), tensor("kv_lengths", kv_lengths), offsets, None, None, shared)
    if kv_lengths is not None:
        raise ValueError("kv_lengths is given with CsrPages, which has the lengths already; give None")
    pages, last = tensor("pages", table.pages), tensor("last_page_lengths", table.last_page_lengths)
    most = None if table.max_pages is None else integer("max_pages", table.max_pages)
    return Cache(k, v, pages, last, offsets, tensor("offsets", table.offsets), most, shared)


def refuse_gradients(call: str, *given: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in given):
        raise ValueError(f"an input requires a gradient, which {call} does not give; use torch.no_grad()")


def append_to_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    page_table: Tensor | CsrPages | None = None,
    kv_lengths: Tensor | None = None,
    *,
    q_offsets: Tensor | None = None,
    slots: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Writes new keys and values, `[B, Hkv, Lq, dim]`, to the last places of each request, or to their `slots`.

    The requests are those of the `paged_attention` that follows, so `kv_lengths` counts the new tokens. One of length 0
    is left out. Or else `slots`, `[B, Lq]` or flat, gives each token's page times the page size plus its row, with -1
    to leave it out. For latent attention, `v` and `v_cache` are `None`. An e4m3 cache stores each element divided by
    its scale.
    """
    k, v = tensor("k", k), optional_tensor("v", v)
    k_cache, v_cache = tensor("k_cache", k_cache), optional_tensor("v_cache", v_cache)
    if v_cache is None and v is not None:
        raise ValueError("v is given, but v_cache is None")
    tokens = k, v, optional_tensor("k_scale", k_scale), optional_tensor("v_scale", v_scale), k_cache, v_cache
    refuse_gradients("append_to_cache", k, v, k_cache, v_cache)
    if slots is not None:
        if not page_table is kv_lengths is q_offsets is None:
            raise ValueError("slots is given with page_table, kv_lengths or q_offsets; give one or the other")
        if tensor("slots", slots).dim() == 1 and k.dim() == 4 and len(slots) == k.shape[0] * k.shape[2]:
            slots = slots.unflatten(0, (k.shape[0], k.shape[2]))
        (torch.ops.anymask.append_to_slots if is_traced(k) else _append_to_slots)(*tokens, slots)
        return
    cache = checked_cache(k_cache, k_cache, page_table, kv_lengths, q_offsets)
    if not is_traced(k):
        _append(*tokens, *cache[2:])
    elif cache.page_offsets is None:
        torch.ops.anymask.append_to_cache(*tokens, *cache[2:5])
    else:
        torch.ops.anymask.append_to_cache_extended(*tokens, *cache[2:7])


def _append(k: Tensor, v: Any, k_scale: Any, v_scale: Any, k_cache: Tensor, v_cache: Any, *requests: Any) -> None:
    cache = Cache(k_cache, k_cache if v_cache is None else v_cache, *requests)
    _C.append_to_cache(
        view(k), optional_view(v), optional_view(k_scale), optional_view(v_scale), cache.to_core(), context(k)
    )
    torch.autograd.graph.increment_version(cache[:2])


def _append_to_slots(
    k: Tensor, v: Any, k_scale: Any, v_scale: Any, k_cache: Tensor, v_cache: Any, slots: Tensor
) -> None:
    caches = k_cache, k_cache if v_cache is None else v_cache
    tokens = view(k), optional_view(v), optional_view(k_scale), optional_view(v_scale)
    _C.append_to_slots(*tokens, view(caches[0]), view(caches[1]), view(slots), context(k))
    torch.autograd.graph.increment_version(caches)


_TOKENS = "Tensor k, Tensor? v, Tensor? k_scale, Tensor? v_scale, Tensor(a!) k_cache, Tensor(b!)? v_cache"
define_operator(f"append_to_cache({_TOKENS}, {REQUESTS_SCHEMA}) -> ()", _append, lambda *_: None)
define_operator(f"append_to_cache_extended({_TOKENS}, {REQUESTS_SCHEMA}, {CSR_SCHEMA}) -> ()", _append, lambda *_: None)
define_operator(f"append_to_slots({_TOKENS}, Tensor slots) -> ()", _append_to_slots, lambda *_: None)
