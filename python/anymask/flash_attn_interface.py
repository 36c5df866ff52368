"""FlashAttention 3's calls: `from anymask.flash_attn_interface import ...` in place of its module of that name."""

from typing import Any

from torch import Tensor

from ._compat import flash as _flash

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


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
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, length, heads, dim]`."""
    options = _options(softmax_scale, softcap, (q_descale, k_descale, v_descale), qv, num_splits, pack_gqa, sm_margin)
    mask = _flash.mask_of(causal, window_size, attention_chunk)
    out, lse = _flash.batched(q, k, v, mask, options | {"deterministic": deterministic}, qv)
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
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention within sequences packed into `[tokens, heads, dim]`."""
    options = _options(softmax_scale, softcap, (q_descale, k_descale, v_descale), qv, num_splits, pack_gqa, sm_margin)
    rows, columns = _flash.Segments(cu_seqlens_q, seqused_q), _flash.Segments(cu_seqlens_k, seqused_k)
    mask = _flash.mask_of(causal, window_size, attention_chunk)
    out, lse = _flash.packed(q, k, v, rows, columns, mask, options | {"deterministic": deterministic}, qv)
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
    window_size: tuple[int, int] = (-1, -1),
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
    _flash.refuse(scheduler_metadata=scheduler_metadata is not None)
    options = _options(softmax_scale, softcap, (q_descale, k_descale, v_descale), qv, num_splits, pack_gqa, sm_margin)
    cache = _flash.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
    rotary = _flash.Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    more = attention_chunk, qv, cu_seqlens_q, cu_seqlens_k_new
    out, lse = _flash.cached(q, cache, k, v, rotary, causal, window_size, options, *more)
    return (out, lse) if return_softmax_lse else out


def _options(
    scale: float | None,
    softcap: float,
    descales: tuple[Tensor | None, ...],
    qv: Tensor | None,
    num_splits: int,
    pack_gqa: bool | None,
    sm_margin: int,
) -> dict[str, Any]:
    _flash.refuse(num_splits=num_splits > 1, pack_gqa=pack_gqa is not None, sm_margin=sm_margin != 0)
    _flash.refuse(qv=qv is not None and any(descale is not None for descale in descales))
    scales = dict(zip(("q_scale", "k_scale", "v_scale"), descales, strict=True))
    return _flash.score_options(scale, softcap, batch_invariant=num_splits == 1, **scales)
