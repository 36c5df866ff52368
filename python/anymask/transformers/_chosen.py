"""The masks of models that choose their keys."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import masks
from .._mask import Mask

TOKEN_COUNTS = "anymask_token_counts"


def chosen_keys(module: nn.Module, query: Tensor, key: Tensor, mask: Any, arguments: dict[str, Any]) -> Mask | None:
    """What a layer's `indices` or `block_indices` list, if it gives any and its mask is not already those."""
    chosen, size = arguments.get("indices"), 1
    if chosen is None and (chosen := arguments.get("block_indices")) is not None:
        size = getattr(getattr(module, "indexer", module), "block_size", 0)
        if not size:
            raise ValueError("block_indices is given, but the layer's indexer has no block_size")
    if chosen is None or (isinstance(mask, Mask) and mask._arguments[:1] and mask._arguments[0] is chosen):
        return None
    if chosen.dim() == 4 and chosen.shape[1] not in (1, key.shape[1], query.shape[1]):
        chosen = chosen.repeat_interleave(query.shape[1] // chosen.shape[1], 1)
    return masks.indices(chosen, (1, size))


def within_blocks(query: Tensor, key: Tensor, arguments: dict[str, Any]) -> Mask:
    """For a layer that lists whole blocks and gives no mask: their future and their padding must still be hidden."""
    counts = arguments.get(TOKEN_COUNTS)
    if counts is None:
        return masks.causal()
    # Entry n counts the real tokens before place n + counts[:, 0]. The queries are the last places.
    places = torch.arange(counts.shape[1], device=counts.device) + counts[:, :1]
    ends = places[:, None, -query.shape[2] :, None]
    of_keys = (torch.arange(key.shape[2], device=counts.device) - counts[:, :1]).clamp(max=counts.shape[1] - 2)
    return masks.intervals(torch.zeros_like(ends), ends) & masks.keys(counts.diff().gather(1, of_keys) > 0)
