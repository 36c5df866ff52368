"""FlashAttention's calls in anymask's terms, for both of its versions. Its tensors have the length before the heads."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import masks
from .._mask import Mask
from .._native import tensor
from .._ops.attention import attention
from .._ops.serving import append_to_cache, paged_attention

Result = tuple[Tensor, Tensor]


def refuse(**unusual: bool) -> None:
    for name, is_given in unusual.items():
        if is_given:
            raise ValueError(f"{name} is given, which anymask cannot honour; leave it at its default")


def mask_of(causal: bool, window_size: tuple[int, int], chunk: int = 0) -> Mask:
    """A window includes both its ends, and a negative side is unbounded."""
    left, right = (None if side < 0 else side for side in window_size)
    window = masks.window(left, 0 if causal else right)
    return window & masks.chunked(chunk) if chunk else window


def score_options(softmax_scale: float | None, softcap: float, **more: Any) -> dict[str, Any]:
    return {"scale": softmax_scale, "softcap": softcap if softcap > 0 else None, **more}


def _heads_first(name: str, x: Tensor, packed: bool = False) -> Tensor:
    if tensor(name, x).dim() != (3 if packed else 4):
        raise ValueError(
            f"{name} has shape {list(x.shape)}, but must be [{'tokens' if packed else 'batch, length'}, heads, dim]"
        )
    return (x[None] if packed else x).transpose(1, 2)


def _restored(result: Result, packed: bool) -> Result:
    out, lse = result[0].transpose(1, 2).contiguous(), result[1]
    return (out[0], lse[0]) if packed else (out, lse)


def _with_values(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """`qv` is scored against the values, which makes them the keys' first columns. Often they already lie there."""
    if qv is None:
        return q, k, v
    dim = v.shape[-1]
    adjacent = k.stride() == v.stride() and k.stride(-1) == 1 and k.data_ptr() == v.data_ptr() + dim * v.element_size()
    if adjacent and not torch.is_grad_enabled() and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr():
        both = v.as_strided((*v.shape[:-1], dim + k.shape[-1]), v.stride())
    else:
        both = torch.cat([v, k], -1)
    return torch.cat([qv, q], -1), both, both[..., :dim]


def batched(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any], qv: Tensor | None = None, packed: bool = False
) -> Result:
    q, k, v = (_heads_first(name, x, packed) for name, x in zip("qkv", _with_values(q, k, v, qv), strict=True))
    return _restored(attention(q, k, v, mask, return_lse=True, **options), packed)


class Segments(NamedTuple):
    """Sequences packed end to end, of which only the first `used` tokens may count."""

    offsets: Tensor
    used: Tensor | None = None

    def of_tokens(self, count: int) -> tuple[Tensor, Tensor]:
        """Each token's sequence, and its place in it."""
        tokens = torch.arange(count, device=self.offsets.device)
        owners = torch.searchsorted(self.offsets[1:-1].contiguous(), tokens, right=True)
        return owners, tokens - self.offsets[owners]

    def is_used(self, x: Tensor) -> Tensor:
        owners, places = self.of_tokens(len(x))
        return places < (self.offsets.diff() if self.used is None else self.used)[owners]

    def with_gaps(self) -> Tensor:
        """Offsets in which each sequence is followed by one for its unused tokens."""
        starts = self.offsets[:-1]
        return torch.stack([starts, self.offsets[1:] if self.used is None else starts + self.used], 1).flatten()


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Segments,
    columns: Segments,
    each: Mask,
    options: dict[str, Any],
    qv: Tensor | None = None,
) -> Result:
    if options.get("alibi_slopes") is not None:
        alike = len(q) == len(k) and (rows.offsets is columns.offsets or torch.equal(rows.offsets, columns.offsets))
        if not alike or options["alibi_slopes"].dim() != 1:
            raise ValueError("alibi_slopes must be [heads] here, and cu_seqlens_q must equal cu_seqlens_k")
    scales = [options.pop(f"{name}_scale", None) for name in "qkv"]
    if any(scale is not None for scale in scales):
        q, k, v = (_widened(*given) for given in zip((q, k, v), scales, (rows, columns, columns), strict=True))
    if rows.used is None and columns.used is None:
        return batched(q, k, v, masks.ragged(rows.offsets, columns.offsets, each), options, qv, packed=True)
    # Unused tokens lie between used ones, where a NaN would get into the products.
    queries, keys = rows.is_used(q), columns.is_used(k)
    q, k, v = (x.where(used[:, None, None], x.new_zeros(())) for x, used in ((q, queries), (k, keys), (v, keys)))
    mask = masks.ragged(rows.with_gaps(), columns.with_gaps(), each) & masks.keys(keys)
    return batched(q, k, v, mask, options, qv, packed=True)


def _widened(x: Tensor, scale: Tensor | None, segments: Segments) -> Tensor:
    """Scales for each packed sequence are applied here, since the kernel has one for each batch entry."""
    if x.dtype != torch.float8_e4m3fn:
        raise ValueError(f"q_descale, k_descale and v_descale are for 8-bit inputs, but they have type {x.dtype}")
    if scale is None:
        return x.bfloat16()
    by_token = scale[segments.of_tokens(len(x))[0]].repeat_interleave(x.shape[1] // scale.shape[1], 1)
    return (x.float() * by_token[..., None]).bfloat16()


def paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    offsets: Tensor | None,
    mask: Mask,
    options: dict[str, Any],
) -> Result:
    is_packed = offsets is not None
    tensors = _heads_first("q", q, is_packed), _heads_first("k_cache", k_cache), _heads_first("v_cache", v_cache)
    return _restored(
        paged_attention(*tensors, table, lengths, mask, q_offsets=offsets, return_lse=True, **options), is_packed
    )


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    starts: Tensor | None = None  # of each request, if not its length in the cache

    def apply(self, x: Tensor, starts: Tensor, offsets: Tensor | None, advances: bool) -> Tensor:
        """Turns the first columns of `x` by each token's position, or by that of its request's first."""
        if self.cos is None or self.sin is None:
            return x
        starts = starts if self.starts is None else self.starts
        if offsets is None:
            positions = starts[:, None] + torch.arange(x.shape[1], device=x.device) * advances
        else:
            owners, places = Segments(offsets).of_tokens(len(x))
            positions = starts[owners] + places * advances
        cos, sin, half = self.cos[positions].unsqueeze(-2), self.sin[positions].unsqueeze(-2), self.cos.shape[-1]
        axis, pairs = (-1, (half, 2)) if self.interleaved else (-2, (2, half))
        a, b = x[..., : 2 * half].float().unflatten(-1, pairs).unbind(axis)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
        return torch.cat([turned.to(x.dtype), x[..., 2 * half :]], -1)


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    lengths: int | Tensor | None
    entries: Tensor | None
    left_padding: Tensor | None
    table: Tensor | None

    def pages_and_lengths(self, batch: int) -> tuple[Tensor, Tensor]:
        """Without a table, each batch entry is one page."""
        if self.table is not None:
            refuse(cache_batch_idx=self.entries is not None)
        entries = torch.arange(batch, device=self.k.device) if self.entries is None else self.entries
        table = entries[:, None] if self.table is None else self.table
        lengths = table.shape[1] * self.k.shape[1] if self.lengths is None else self.lengths
        return table, lengths if isinstance(lengths, Tensor) else table.new_full((batch,), lengths)


@torch.no_grad()
def cached(
    q: Tensor,
    cache: Cache,
    k: Tensor | None,
    v: Tensor | None,
    rotary: Rotary,
    causal: bool,
    window_size: tuple[int, int],
    options: dict[str, Any],
    chunk: int = 0,
    qv: Tensor | None = None,
    q_offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
) -> Result:
    if (k is None) != (v is None) or (rotary.cos is None) != (rotary.sin is None):
        raise ValueError("k and v must be given together, and so must rotary_cos and rotary_sin")
    table, lengths = cache.pages_and_lengths(len(q) if q_offsets is None else len(q_offsets) - 1)
    if k is not None and v is not None:
        if cache.lengths is None:
            raise ValueError("k is given, so cache_seqlens must say where it goes")
        q = rotary.apply(q, lengths, q_offsets, advances=causal or chunk > 0 or max(window_size) >= 0)
        k = rotary.apply(k, lengths, k_offsets, advances=True)
        lengths = lengths + (k.shape[1] if k_offsets is None else k_offsets.diff())
        new = [_heads_first(name, x, k_offsets is not None) for name, x in (("k", k), ("v", v))]
        caches = _heads_first("k_cache", cache.k), _heads_first("v_cache", cache.v)
        append_to_cache(new[0], new[1], *caches, table, lengths, q_offsets=k_offsets)
    elif rotary.cos is not None:
        raise ValueError("rotary_cos is given without k and v, the tokens that it would turn")
    mask = mask_of(causal, window_size, chunk)
    if cache.left_padding is not None:
        refuse(attention_chunk=chunk > 0)
        mask &= ~masks.prefix(cache.left_padding)
    return paged(*_with_values(q, cache.k, cache.v, qv), table, lengths, q_offsets, mask, options)
