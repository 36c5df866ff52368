"""FlashAttention's `bert_padding`: between a padded batch and packed sequences."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import token_drop


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`."""
    return token_drop.gather(input[None], indices[None])[0]


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """So many rows of zeros, with `values` at `indices`."""
    zeros = values.new_zeros(()).expand(1, first_axis_dim, *values.shape[1:])
    return token_drop.scatter(zeros, values[None], indices[None])[0]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `[batch, length, ...]` that either mask has.

    Returns them, their places in the flattened batch, the offsets, the longest length, and each sequence's number of
    tokens in `attention_mask` alone. It waits for the GPU.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_packed(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The same for batch entries that hold several sequences each, whose lengths are the mask's nonzero elements."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def _packed(states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != states.shape[:2]:
        raise ValueError(f"attention_mask has shape {list(kept.shape)}, but must have {list(states.shape[:2])}")
    indices = kept.flatten().nonzero()[:, 0]
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(states.flatten(0, 1), indices), indices, offsets, int(F.pad(lengths, (1, 0)).max())
