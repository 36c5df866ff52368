"""T5 and its kin, whose bias depends only on a pair's distance.

Their first layer spells that bias out for every pair, and hands it on to the others. Here it makes just one row, which
takes the same way, and which the attention function gives to `relative_bias`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def has_relative_bias(kind: type) -> bool:
    """Whether a class of layers has T5's way of making the bias."""
    method = getattr(kind, "compute_bias", None)
    parameters = list(inspect.signature(method).parameters)[1:] if method else []
    return hasattr(kind, "_relative_position_bucket") and parameters == _PARAMETERS


_PARAMETERS = ["query_length", "key_length", "device", "past_seen_tokens"]


def one_row(compute_bias: Callable[..., Tensor], layer: Any, queries: int, keys: int, device: Any, past: Any) -> Tensor:
    """`[1, H, 1, n]`, centred on a query's position. One query has only one row as it is."""
    if not hasattr(layer, "relative_attention_bias"):
        return torch.zeros((), device=device)
    if queries == 1 or isinstance(past, Tensor):
        return compute_bias(layer, queries, keys, device, past)
    shift = keys - queries - past  # a static cache has more keys than it holds
    reach = layer.relative_attention_max_distance + abs(shift)
    return compute_bias(layer, 1, 2 * reach + 1, device, reach - shift)


def without_zeros(forward: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """A layer that has no bias of its own would make a zero for every pair. It is made to ask `one_row` instead."""
    layer.has_relative_attention_bias = True
    try:
        return forward(layer, *args, **kwargs)
    finally:
        layer.has_relative_attention_bias = False


def as_options(layer: nn.Module, query: Tensor, bias: Tensor | None) -> dict[str, Tensor | None]:
    if bias is None or not hasattr(layer, "relative_attention_max_distance"):
        return {"bias": bias}
    if bias.dim() == 0:
        return {"bias": None}
    return {"bias": None, "relative_bias": bias} if bias.shape[2] == 1 and query.shape[2] > 1 else {"bias": bias}
