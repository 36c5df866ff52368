"""FlashAttention 2's calls: `from anymask.flash_attn import ...` in place of `from flash_attn import ...`."""

from typing import Any

from torch import Tensor

from ._compat import flash as _flash

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, length, heads, dim]`."""
    options = _options(dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, return_attn_probs)
    return _results(_flash.batched(q, k, v, _flash.mask_of(causal, window_size), options), return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention within sequences packed into `[tokens, heads, dim]`. With `block_table`, `k` and `v` are paged."""
    mask = _flash.mask_of(causal, window_size)
    if block_table is None:
        options = _options(dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, return_attn_probs)
        result = _flash.packed(q, k, v, _flash.Segments(cu_seqlens_q), _flash.Segments(cu_seqlens_k), mask, options)
    else:
        _flash.refuse(dropout_p=dropout_p != 0)
        options = _flash.score_options(softmax_scale, softcap, alibi_slopes=alibi_slopes)
        result = _flash.paged(q, k, v, block_table, cu_seqlens_k.diff(), cu_seqlens_q, mask, options)
    return _results(result, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Turns `q` and `k` by their positions, appends `k` and `v` to the cache, and attends to it. It has no gradient."""
    _flash.refuse(num_splits=num_splits > 1)
    options = _flash.score_options(softmax_scale, softcap, alibi_slopes=alibi_slopes, batch_invariant=num_splits == 1)
    cache = _flash.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    rotary = _flash.Rotary(rotary_cos, rotary_sin, rotary_interleaved)
    out, lse = _flash.cached(q, cache, k, v, rotary, causal, window_size, options)
    return (out, lse) if return_softmax_lse else out


def _options(
    dropout_p: float,
    scale: float | None,
    softcap: float,
    slopes: Tensor | None,
    deterministic: bool,
    returns_more: bool,
) -> dict[str, Any]:
    _flash.refuse(return_attn_probs=returns_more and dropout_p != 0)
    return _flash.score_options(scale, softcap, dropout_p=dropout_p, alibi_slopes=slopes, deterministic=deterministic)


def _results(result: _flash.Result, returns_more: bool) -> Any:
    """The third holds the dropped weights, and so is empty."""
    return (*result, result[0].new_empty(0)) if returns_more else result[0]
