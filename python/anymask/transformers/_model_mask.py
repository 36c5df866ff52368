"""The mask function. A model calls it once in each forward pass for each kind of layer, so that is when it plans."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .._functions import Predicate
from .._mask import Mask
from .._plan import Plan, plan
from ..distributed import Shard
from ._stand_ins import UNKNOWN_SHAPE, ModelMask, stand_in
from ._translate import places_of, translate


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Predicate = masking_utils.causal_mask_function,
    attention_mask: Tensor | ModelMask | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **hints: Any,
) -> Any:
    if isinstance(attention_mask, ModelMask):  # transformers did not take it for the 4-D tensor that it stands for
        return attention_mask
    if attention_mask is not None:
        valid = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        mask_function = masking_utils.and_masks(mask_function, masking_utils.padding_mask_function(valid))
    mask = translate(mask_function, places_of(q_length, kv_length, q_offset, kv_offset, device))
    planned = plan(mask, (batch_size, 1, q_length), (batch_size, 1, kv_length), device=device)
    result = ModelMask(mask, planned, torch.Size((batch_size, 1, q_length, kv_length)), dtype, planned.device)
    # `generate` compiles the steps over a static cache. One row is small, and a plain tensor is what a graph can take.
    return result.dense() if isinstance(q_offset, Tensor) and q_length == 1 else stand_in(result)


def adopt_mask(given: Mask | Plan | Shard, model: Any, inputs: dict[str, Any]) -> Any:
    """A user's mask, as the 4-D tensor that a model would take in place of its own."""
    tokens = next((inputs[name] for name in ("input_ids", "inputs_embeds") if inputs.get(name) is not None), None)
    cache = next((inputs[name] for name in ("cache", "past_key_values") if inputs.get(name) is not None), None)
    shape, weight = UNKNOWN_SHAPE, next(x for x in model.parameters() if x.is_floating_point())
    if tokens is not None:
        shape = torch.Size((tokens.shape[0], 1, tokens.shape[1], _keys_in(cache, tokens.shape[1])))
    mask, planned = (given, None) if isinstance(given, Mask) else (None, given)
    return stand_in(ModelMask(mask, planned, shape, weight.dtype, (weight if tokens is None else tokens).device))


def _keys_in(cache: Any, new_tokens: int) -> Any:
    if cache is None:
        return new_tokens
    return cache.get_mask_sizes(new_tokens, 0)[0] if cache.is_compileable else cache.get_seq_length() + new_tokens
