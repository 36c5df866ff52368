"""FlashAttention's calls on a KV cache, for both of its versions."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import masks
from .._mask import Mask
from .._native import tensor
from .._ops.paged_cache import append_to_cache
from .._ops.serving import check_paged_attention, paged_attention
from .flash import Options, Result, Window, mask_of, sides_of, with_values
from .flash_layouts import Segments, heads_first, per_sequence, picked
from .rotary import positions_of, turned_at


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    starts: Tensor | None = None  # of each request, if not its length in the cache

    def apply(self, x: Tensor, lengths: Tensor, offsets: Tensor | None, advances: bool) -> Tensor:
        if self.cos is None or self.sin is None:
            return x
        positions = positions_of(
            x, "rotary_seqlens", lengths if self.starts is None else self.starts, offsets, advances
        )
        return turned_at(x, self.cos, self.sin, positions, self.interleaved)


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    lengths: int | Tensor | None
    entries: Tensor | None
    left_padding: Tensor | None
    table: Tensor | None

    def pages_and_lengths(self, batch: int) -> tuple[Tensor, Tensor]:
        """Without a table, each batch entry is one page."""
        page_size = heads_first("k_cache", self.k).shape[2]
        entries = None if self.entries is None else per_sequence("cache_batch_idx", self.entries, batch)[:, None]
        if self.table is None:
            table = torch.arange(batch, device=self.k.device)[:, None] if entries is None else entries
        elif tensor("page_table", self.table).dim() != 2:
            raise ValueError(f"the page table has shape {list(self.table.shape)}, but must be [batch, most pages]")
        elif entries is None:
            table = self.table
        else:
            table = picked(self.table, entries[:, 0]).where((entries >= 0) & (entries < len(self.table)), -1)
        lengths = table.shape[1] * page_size if self.lengths is None else self.lengths
        if isinstance(lengths, Tensor):
            return table, per_sequence("cache_seqlens", lengths, batch)
        return table, table.new_full((batch,), lengths)


def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    lengths: Tensor,
    offsets: Tensor | None,
    mask: Mask,
    options: Options,
) -> Result:
    tensors = heads_first("q", q, offsets is not None), heads_first("k_cache", k), heads_first("v_cache", v)
    out, lse = paged_attention(*tensors, table, lengths, mask, q_offsets=offsets, return_lse=True, **options)
    out = out.transpose(1, 2).contiguous()
    return (out, lse) if offsets is None else (out[0], lse[0])


def unpaged(k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Segments]:
    """Copies each request's pages into a packed sequence, for the calls that `paged_attention` cannot serve."""
    table, lengths = Cache(k, v, lengths, None, None, table).pages_and_lengths(len(table))
    room = table.shape[1] * k.shape[1]
    k, v = (picked(x, table).flatten(0, 2) for x in (k, v))
    return k, v, Segments.of("k", torch.arange(len(table) + 1, device=k.device) * room, lengths, k)


@torch.no_grad()
def cached(
    q: Tensor,
    cache: Cache,
    k: Tensor | None,
    v: Tensor | None,
    rotary: Rotary,
    causal: bool,
    window_size: Window,
    options: Options,
    chunk: int = 0,
    qv: Tensor | None = None,
    q_offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
) -> Result:
    """Turns `q` and `k`, appends `k` and `v`, and attends. If it raises, it has written nothing."""
    if (k is None) != (v is None) or (rotary.cos is None) != (rotary.sin is None):
        raise ValueError("k and v must be given together, and so must rotary_cos and rotary_sin")
    batch = batch_of(q, q_offsets)
    table, lengths = cache.pages_and_lengths(batch)
    mask = mask_of(causal, window_size, chunk)
    if cache.left_padding is not None:
        if chunk:
            raise ValueError("attention_chunk cannot be given with cache_leftpad; store each request from its start")
        mask &= ~masks.prefix(per_sequence("cache_leftpad", cache.left_padding, batch))
    if k is None or v is None:
        if rotary.cos is not None:
            raise ValueError("rotary_cos is given without k and v, the tokens that it would turn; turn q yourself")
        return paged(*with_values(q, cache.k, cache.v, qv), table, lengths, q_offsets, mask, options)

    if cache.lengths is None:
        raise ValueError("k is given, so cache_seqlens must say where it goes")
    if batch_of(k, k_offsets, "k") != batch:
        raise ValueError(f"k has {batch_of(k, k_offsets, 'k')} sequences, but q has {batch}")
    q = rotary.apply(q, lengths, q_offsets, advances=causal or chunk > 0 or max(sides_of(window_size)) >= 0)
    k = rotary.apply(k, lengths, k_offsets, advances=True)
    lengths = lengths + (k.shape[1] if k_offsets is None else k_offsets.diff())

    whole = with_values(q, cache.k, cache.v, qv)
    caches = heads_first("k_cache", whole[1]), heads_first("v_cache", whole[2])
    check_paged_attention(
        heads_first("q", whole[0], q_offsets is not None), (*caches, table, lengths, q_offsets), mask, **options
    )
    new_k, new_v = (heads_first(name, x, k_offsets is not None) for name, x in (("k", k), ("v", v)))
    append_to_cache(
        new_k, new_v, heads_first("k_cache", cache.k), heads_first("v_cache", cache.v), table, lengths,
        q_offsets=k_offsets,
        k_scale=None if k.dtype == cache.k.dtype else options.get("k_scale"),
        v_scale=None if v.dtype == cache.v.dtype else options.get("v_scale"),
    )  # fmt: skip
    return paged(*with_values(q, cache.k, cache.v, qv), table, lengths, q_offsets, mask, options)


def batch_of(x: Tensor, offsets: Tensor | None, side: str = "q") -> int:
    return len(heads_first(side, x)) if offsets is None else len(Segments.of(side, offsets, None, x).offsets) - 1
