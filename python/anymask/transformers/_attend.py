"""The attention function."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .. import masks
from .._compat.sdpa import TensorMask
from .._mask import Mask
from .._ops.attention import attention
from .._plan import plan
from ._model_mask import PlannedMask

T = TypeVar("T")

# What other implementations act on. A model passes on much else, such as `use_cache`, that is for none of them.
_REFUSED = ("output_attentions", "head_mask", "indices", "block_indices", "sinks", "cache", "block_table")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    for name in _REFUSED:
        if rest.get(name) is not None and rest[name] is not False:
            raise ValueError(f"{name} is given, which anymask cannot honour; use attn_implementation='eager'")
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "bias": position_bias}
    options |= {"dropout_p": float(dropout), "deterministic": bool(deterministic)}
    segments = None if cu_seq_lens_q is None else masks.ragged(cu_seq_lens_q, cu_seq_lens_k)
    if segments is not None and len(query) != 1:
        raise ValueError(f"cu_seq_lens_q is given, but the batch has {len(query)} entries; pack them into one")

    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        out = attention(query, key, value, _implied_mask(query, key, causal, sliding_window, segments), **options)
    elif isinstance(attention_mask, PlannedMask) and attention_mask._dense is None:
        given, planned = attention_mask, attention_mask.planned
        if segments is not None:
            planned = _once_per_pass(given, module, lambda: plan(given.mask & segments, query, key))
        out = attention(query, key, value, planned, **options)
    else:
        if not isinstance(attention_mask, Tensor) or attention_mask.dim() != 4:
            raise ValueError(
                "attention_mask must be a tensor [batch, heads, queries, keys] by the time a layer gets it"
            )
        dense = attention_mask.dense() if isinstance(attention_mask, PlannedMask) else attention_mask
        plans = _once_per_pass(dense, module, lambda: TensorMask.of(dense, query, key, segments))
        out = plans.attend(dense, query, key, value, **options)
    return out.transpose(1, 2).contiguous(), None


def _implied_mask(query: Tensor, key: Tensor, causal: bool, window: int | None, segments: Mask | None) -> Mask | None:
    """For a layer that is given none. It is as with `sdpa`."""
    if window is not None and window < key.shape[2]:
        raise ValueError(f"sliding_window is {window}, but the model made no mask to say how it is aligned")
    if not causal or query.shape[2] == 1:
        return segments
    return masks.causal("top_left") if segments is None else masks.causal("top_left") & segments


class _Kept(NamedTuple):
    value: Any
    version: int
    users: set[int]


_KEPT = WeakTensorKeyDictionary()


def _once_per_pass(mask: Tensor, module: nn.Module, make: Callable[[], T]) -> T:
    """What `make` gave an earlier layer for this mask. A layer that comes again has begun another pass."""
    if torch.compiler.is_compiling():
        return make()
    version = 0 if isinstance(mask, PlannedMask) or mask.is_inference() else mask._version
    kept = _KEPT.get(mask)
    if kept is None or kept.version != version or id(module) in kept.users:
        kept = _KEPT[mask] = _Kept(make(), version, set())
    kept.users.add(id(module))
    value: T = kept.value
    return value
