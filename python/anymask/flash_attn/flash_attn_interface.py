"""FlashAttention 2's attention calls."""

from typing import Any

import torch
from torch import Tensor

from .._compat import flash, flash_cache
from .._compat.flash import Window
from .._compat.flash_layouts import Segments, per_sequence
from .._mask import Mask
from .._native import tensor
from .._operator import random_seed


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, length, heads, dim]`."""
    options = _options(q, dropout_p, softmax_scale, softcap, alibi_slopes, deterministic)
    return _results(flash.batched(q, k, v, flash.mask_of(causal, window_size), options), return_attn_probs)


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
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention within sequences packed into `[tokens, heads, dim]`. With `block_table`, `k` and `v` are paged."""
    options = _options(q, dropout_p, softmax_scale, softcap, alibi_slopes, deterministic)
    mask = flash.mask_of(causal, window_size)
    needs_grad = torch.is_grad_enabled() and any(
        tensor(*given).requires_grad for given in (("q", q), ("k", k), ("v", v))
    )
    if block_table is None or dropout_p or needs_grad:
        call = _packed(q, k, v, cu_seqlens_q, cu_seqlens_k, mask, options, block_table)
        return _results(call, return_attn_probs)
    options = flash.score_options(softmax_scale, softcap, alibi_slopes=alibi_slopes)
    out, lse = flash_cache.paged(q, k, v, block_table, cu_seqlens_k.diff(), cu_seqlens_q, mask, options)
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[batch, length, 3, heads, dim]`."""
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = flash.unbound("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[batch, length, 2, heads, dim]`."""
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = flash.unbound("kv", kv, 2)
    return flash_attn_func(q, k, v, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[tokens, 3, heads, dim]`."""
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = flash.unbound("qkv", qkv, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[tokens, 2, heads, dim]`."""
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = flash.unbound("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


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
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Turns `q` and `k` by their positions, appends `k` and `v` to the cache, and attends to it. It has no gradient."""
    options = flash.score_options(softmax_scale, softcap, alibi_slopes=alibi_slopes, batch_invariant=num_splits == 1)
    cache = flash_cache.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    rotary = flash_cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved)
    out, lse = flash_cache.cached(q, cache, k, v, rotary, causal, window_size, options)
    return (out, lse) if return_softmax_lse else out


# The two passes apart, for ring attention and the like. They have no autograd.


@torch.no_grad()
def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float | None, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Gives `out`, `lse`, the weights if asked for, and the `rng_state` that the backward pass takes."""
    options = _options(q, dropout_p, softmax_scale, softcap, alibi_slopes)
    call = flash.batched(q, k, v, flash.mask_of(causal, (window_size_left, window_size_right)), options)
    return _with_state(call, return_softmax)


@torch.no_grad()
def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float | None, causal: bool, window_size_left: int = -1,
    window_size_right: int = -1, softcap: float = 0.0, alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None, seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    options = _options(q, dropout_p, softmax_scale, softcap, alibi_slopes)
    mask = flash.mask_of(causal, (window_size_left, window_size_right))
    if leftpad_k is not None:  # each sequence then starts later
        padding = per_sequence("leftpad_k", leftpad_k, len(cu_seqlens_k) - 1)
        if block_table is not None:
            raise ValueError("leftpad_k cannot be given with block_table; use flash_attn_with_kvcache")
        seqused_k = (cu_seqlens_k.diff() if seqused_k is None else seqused_k) - padding
        cu_seqlens_k = torch.cat([cu_seqlens_k[:-1] + padding, cu_seqlens_k[-1:]])
    call = _packed(q, k, v, cu_seqlens_q, cu_seqlens_k, mask, options, block_table, seqused_k)
    return _with_state(call, return_softmax)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float | None, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fills `dq`, `dk` and `dv`. `out` and `softmax_lse` may be those of more keys than `k`."""
    options = _options(
        q, dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, _seed_of(rng_state, dropout_p)
    )
    call = flash.batched(q, k, v, flash.mask_of(causal, (window_size_left, window_size_right)), options)
    return call.backward(dout, out, softmax_lse, (dq, dk, dv))


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float | None, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    options = _options(
        q, dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, _seed_of(rng_state, dropout_p)
    )
    mask = flash.mask_of(causal, (window_size_left, window_size_right))
    return _packed(q, k, v, cu_seqlens_q, cu_seqlens_k, mask, options).backward(dout, out, softmax_lse, (dq, dk, dv))


# Callers that ask for PyTorch's operators use these names.
_wrapped_flash_attn_forward, _wrapped_flash_attn_backward = _flash_attn_forward, _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _options(
    q: Tensor, dropout_p: float, scale: float | None, softcap: float, slopes: Tensor | None,
    deterministic: bool = False, seed: Tensor | None = None,
) -> flash.Options:  # fmt: skip
    if dropout_p and seed is None:
        seed = random_seed(tensor("q", q).device)
    more = {"dropout_p": dropout_p, "dropout_seed": seed, "alibi_slopes": slopes, "deterministic": deterministic}
    return flash.score_options(scale, softcap, **more)


def _packed(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor, mask: Mask, options: flash.Options,
    table: Tensor | None = None, used: Tensor | None = None,
) -> flash.Call:  # fmt: skip
    if table is None:
        columns = Segments.of("k", k_offsets, used, k)
    else:
        k, v, columns = flash_cache.unpaged(k, v, table, k_offsets.diff() if used is None else used)
    return flash.packed(q, k, v, Segments.of("q", q_offsets, None, q), columns, mask, options)


def _results(call: flash.Call, returns_more: bool) -> Any:
    out, lse = call.forward()
    if not returns_more:
        return out
    return out, lse, call.signed_weights() if call.options["dropout_p"] else out.new_empty(0)


def _with_state(call: flash.Call, returns_weights: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, lse = call.forward()
    seed = call.options["dropout_seed"]
    weights = call.signed_weights() if returns_weights else out.new_empty(0)
    return out, lse, weights, out.new_zeros(2, dtype=torch.int64) if seed is None else seed.repeat(2)


def _seed_of(rng_state: Tensor | None, dropout_p: float) -> Tensor | None:
    if dropout_p and rng_state is None:
        raise ValueError(f"dropout_p is {dropout_p}, which needs the rng_state that the forward pass gave")
    return rng_state[0] if dropout_p and rng_state is not None else None
