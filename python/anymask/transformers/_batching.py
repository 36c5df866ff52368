"""Continuous batching (`generate_batch`), whose steps pack the new tokens of several requests into one sequence."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import masks
from .._ops.attention import attention
from .._ops.paged_cache import CsrPages, append_to_cache
from .._ops.serving import paged_attention
from .._plan import plan
from ._once_per_pass import once_per_pass


def is_batched_step(arguments: dict[str, Any]) -> bool:
    return "write_index" in arguments


def attend_to_batch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, window: int | None, step: dict[str, Any],
    **options: Any,
) -> Any:  # fmt: skip
    """A step of decoding alone has a page table. Any other lists the slot of each key, which makes a page of one token.

    transformers gathers the keys of a sliding window, since the new ones overwrite some that are still needed.
    """
    if step.get("cache") is not None:
        key, value, window, step = _update_cache(module, key, value, step)
    mask = masks.sliding_window(window) if window else masks.causal()
    q_offsets, kv_offsets, table = step["cu_seq_lens_q"], step["cu_seq_lens_k"], step.get("block_table")
    if table is not None:
        pages = step["k_cache"].transpose(1, 2), step["v_cache"].transpose(1, 2), table, kv_offsets.diff()
        append_to_cache(key, value, *pages, q_offsets=q_offsets)
        return paged_attention(query, *pages, mask, q_offsets=q_offsets, **options)
    k, v, slots = step.get("in_place", (key[0].transpose(0, 1), value[0].transpose(0, 1), None))
    if slots is None and len(k) == query.shape[2]:
        requests = masks.ragged(q_offsets, kv_offsets, each=mask)
        planned = once_per_pass(q_offsets, module, window, lambda: plan(requests, query, key))
        return attention(query, key, value, planned, **options)
    slots = torch.arange(len(k), device=k.device) if slots is None else slots
    listed = CsrPages(
        kv_offsets, slots, torch.ones_like(kv_offsets[1:]), step.get("max_length_k") or step["max_seqlen_k"]
    )
    return paged_attention(query, k[:, :, None], v[:, :, None], listed, None, mask, q_offsets=q_offsets, **options)


def read_in_place(step: dict[str, Any], group: int, k_cache: Tensor, v_cache: Tensor) -> dict[str, Any]:
    """The arguments with which transformers' cache only writes, and `attend_to_batch` reads it."""
    slots = step["read_index"][group]
    return (
        {"read_index": [x[:0] for x in step["read_index"]], "in_place": (k_cache, v_cache, slots)} if len(slots) else {}
    )


def _update_cache(module: Any, key: Tensor, value: Tensor, step: dict[str, Any]) -> tuple[Any, ...]:
    """What the layer does itself in later versions of transformers, which then pass no `cache`."""
    cache, layer = step["cache"], module.layer_idx
    window = None if cache.sliding_windows[layer] == 1 else cache.sliding_windows[layer]
    kind = "full_attention" if window is None else "sliding_attention"
    step = step | {name: step[name][kind] for name in ("cu_seq_lens_k", "max_seqlen_k") if isinstance(step[name], dict)}
    group, place = cache.layer_index_to_group_indices[layer]
    caches = cache.key_cache[place], cache.value_cache[place]
    if step.get("block_table") is not None:
        k_cache, v_cache = (x.unflatten(0, (-1, cache.block_size)) for x in caches)
        step |= {"k_cache": k_cache, "v_cache": v_cache, "block_table": step["block_table"][group]}
        return key, value, window, step
    if window is None:
        step |= read_in_place(step, group, *caches)
    gathered = cache.update(key, value, layer, step["read_index"], step["write_index"])
    return *(x.transpose(0, 1)[None] for x in gathered), window, step
