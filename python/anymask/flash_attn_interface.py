"""FlashAttention 3's calls: `from anymask.flash_attn_interface import ...` in place of its module of that name."""

from typing import Any

import torch
from torch import Tensor

from ._compat import flash, flash_cache
from ._compat.flash import Window
from ._compat.flash_layouts import Segments
from ._mask import Mask
from ._native import tensor
from ._ops.merge import merge
from ._ops.results import copy_into

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

# `pack_gqa`, `sm_margin`, `scheduler_metadata` and `num_splits` tune FlashAttention's kernels and change no result, so
# they are ignored. But callers rely on `num_splits=1` for bits that do not depend on the batch, and that holds here.


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, length, heads, dim]`."""
    options = flash.score_options(softmax_scale, softcap, deterministic=deterministic, batch_invariant=num_splits == 1)
    mask = flash.mask_of(causal, window_size, attention_chunk)
    out, lse = _call(*flash.with_values(q, k, v, qv), mask, options, (q_descale, k_descale, v_descale)).forward()
    return (out, lse) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention within sequences packed into `[tokens, heads, dim]`."""
    options = flash.score_options(softmax_scale, softcap, deterministic=deterministic, batch_invariant=num_splits == 1)
    mask, descales = flash.mask_of(causal, window_size, attention_chunk), (q_descale, k_descale, v_descale)
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k
    out, lse = _call(*flash.with_values(q, k, v, qv), mask, options, descales, lengths).forward()
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Turns `q` and `k` by their positions, appends `k` and `v` to the cache, and attends to it. It has no gradient."""
    options = flash.score_options(softmax_scale, softcap, batch_invariant=num_splits == 1)
    batch = flash_cache.batch_of(q, cu_seqlens_q)
    options |= flash.descale_options((q, k_cache, v_cache), (q_descale, k_descale, v_descale), batch)
    cache = flash_cache.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
    rotary = flash_cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    more = attention_chunk, qv, cu_seqlens_q, cu_seqlens_k_new
    out, lse = flash_cache.cached(q, cache, k, v, rotary, causal, window_size, options, *more)
    return _with_no_splits(out, lse) if return_softmax_lse else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[batch, length, 3, heads, dim]`; or, with `num_heads_q`, has the three side by side in its heads."""
    if tensor("qkv", qkv).dim() == 4 and num_heads_q is not None:
        q, k, v = qkv.tensor_split([num_heads_q, (qkv.shape[2] + num_heads_q) // 2], 2)
    else:
        q, k, v = flash.unbound("qkv", qkv, 3)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> flash.Result:
    """Merges results `[splits, batch, length, heads, dim]` by their LSEs `[splits, batch, length, heads]`."""
    if (
        tensor("out_partial", out_partial).dim() != 5
        or tensor("lse_partial", lse_partial).shape != out_partial.shape[:4]
    ):
        raise ValueError(
            f"out_partial and lse_partial have shapes {list(out_partial.shape)} and {list(lse_partial.shape)}, but "
            "must be [splits, batch, length, heads, dim] and the same without dim"
        )
    merged, lse = merge(out_partial.unbind(), lse_partial.unbind())
    merged = merged.to(out_dtype or (merged if out is None else out).dtype)
    return merged if out is None else copy_into(out, merged), lse


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int, headdim: int,
    cache_seqlens: Tensor, *hints: Any, **named_hints: Any,
) -> Tensor:  # fmt: skip
    """A stand-in, since anymask's kernels schedule themselves."""
    return tensor("cache_seqlens", cache_seqlens).new_zeros(1, dtype=torch.int32)


# The two passes apart, for ring attention and the like. They have no autograd.


@torch.no_grad()
def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, k_new: Tensor | None = None, v_new: Tensor | None = None, qv: Tensor | None = None,
    out_: Tensor | None = None, cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None, leftpad_k: Tensor | None = None, rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None, seqlens_rotary: Tensor | None = None, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, softmax_scale: float | None = None,
    causal: bool = False, window_size_left: int = -1, window_size_right: int = -1, attention_chunk: int = 0,
    softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Any = None, num_splits: int = 1,
    pack_gqa: bool | None = None, sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    descales, window = (q_descale, k_descale, v_descale), (window_size_left, window_size_right)
    if all(x is None for x in (k_new, v_new, page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin)):
        options = flash.score_options(softmax_scale, softcap, batch_invariant=num_splits == 1)
        mask, lengths = (
            flash.mask_of(causal, window, attention_chunk),
            (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k),
        )
        out, lse = _call(*flash.with_values(q, k, v, qv), mask, options, descales, lengths).forward()
    elif seqused_q is not None or cu_seqlens_k is not None:
        raise ValueError("seqused_q and cu_seqlens_k cannot be given with a cache; use cu_seqlens_q and seqused_k")
    else:
        out, lse, _, _ = flash_attn_with_kvcache(
            q, k, v, k_new, v_new, qv, rotary_cos, rotary_sin, seqused_k, kv_batch_idx, leftpad_k, page_table,
            cu_seqlens_q, cu_seqlens_k_new, max_seqlen_q, seqlens_rotary, *descales, softmax_scale, causal, window,
            attention_chunk, softcap, rotary_interleaved, num_splits=num_splits, return_softmax_lse=True,
        )  # fmt: skip
    return _with_no_splits(out if out_ is None else copy_into(out_, out), lse)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, sequed_q: Tensor | None = None, sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, dq: Tensor | None = None,
    dk: Tensor | None = None, dv: Tensor | None = None, softmax_scale: float | None = None, is_causal: bool = False,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0, deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """Fills `dq`, `dk` and `dv`. `sequed` is FlashAttention's spelling."""
    options = flash.score_options(softmax_scale, softcap, deterministic=deterministic)
    mask = flash.mask_of(is_causal, (window_size_left, window_size_right))
    call = _call(q, k, v, mask, options, (None,) * 3, (cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k))
    return call.backward(dout, out, softmax_lse, (dq, dk, dv))


def _call(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: flash.Options, descales: tuple[Tensor | None, ...],
    lengths: tuple[Tensor | None, ...] = (None,) * 4,
) -> flash.Call:  # fmt: skip
    """`lengths` is `cu_seqlens` and then `seqused`, each for the queries and for the keys."""
    q_offsets, k_offsets, q_used, k_used = lengths
    options |= flash.descale_options((q, k, v), descales, flash_cache.batch_of(q, q_offsets))
    if all(x is None for x in lengths):
        return flash.batched(q, k, v, mask, options)
    return flash.packed(
        q, k, v, Segments.of("q", q_offsets, q_used, q), Segments.of("k", k_offsets, k_used, k), mask, options
    )


def _with_no_splits(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """FlashAttention also returns its partial results, which are empty if it did not split the keys."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)
