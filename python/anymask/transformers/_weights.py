"""Attention by its plain formula, for `output_attentions`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._mask import Mask


def attend_with_weights(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, dense: Tensor | None, *, scale: float | None,
    softcap: float | None, sinks: Tensor | None, bias: Tensor | None, dropout_p: float,
    relative_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and the weights, which take memory for every pair. `dense` is a boolean or additive mask, and
    `sinks` broadcasts to `[B, H, Lq, 1]`."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query @ key.mT).float() * (query.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if relative_bias is not None:
        (queries, keys), count = scores.shape[2:], relative_bias.shape[3]
        key_index = torch.arange(keys, device=scores.device)
        distances = key_index - torch.arange(keys - queries, keys, device=scores.device)[:, None]
        bias = relative_bias[:, :, 0, (distances + count // 2).clamp(0, count - 1)]
    for added in (bias, dense):
        if added is not None and added.is_floating_point():
            scores = (scores + added).where(added > torch.finfo(added.dtype).min, -torch.inf)
        elif added is not None:
            scores = scores.where(added.bool(), -torch.inf)
    if mask is not None:
        scores = scores.where(mask.to_dense(*scores.shape, device=scores.device), -torch.inf)
    # A row that sees nothing gives all its weight to one more column, as it would to a sink.
    last = scores.new_full((), torch.finfo(scores.dtype).min) if sinks is None else sinks.float()
    weights = torch.cat([scores, last.expand(*scores.shape[:3], 1)], 3).softmax(3)[..., :-1].to(value.dtype)
    weights = F.dropout(weights, dropout_p)
    return weights @ value, weights
