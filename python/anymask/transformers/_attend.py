"""The attention function."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import distributed
from .._compat.sdpa import TensorMask
from .._mask import Mask
from .._ops.attention import attention
from .._plan import Plan
from ._batching import attend_to_batch, is_batched_step
from ._layer_mask import LayerMask
from ._relative import as_options
from ._stand_ins import ModelMask, PlannedMask
from ._weights import attend_with_weights

# A model also passes on much, such as `use_cache`, that is for no implementation of attention.
_ONLY_ON_WHOLE_SEQUENCES = ("indices", "block_indices", "sinks", "output_attentions")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    deterministic: bool | None = None,
    **rest: Any,
) -> tuple[Tensor, Tensor | None]:
    _refuse(rest, ("head_mask",), "; use attn_implementation='eager'")
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    options |= as_options(module, query, position_bias)
    training: dict[str, Any] = {"dropout_p": float(dropout), "deterministic": bool(deterministic)}
    if is_batched_step(rest):
        lists = {"indices": attention_mask} if isinstance(attention_mask, Mask) else {}  # see _patches._keep_lists
        _refuse(rest | lists, _ONLY_ON_WHOLE_SEQUENCES, " in continuous batching; use generate")
        return _as_tokens(attend_to_batch(module, query, key, value, sliding_window, rest, **options)), None
    _refuse(rest, ("cache", "block_table"), " outside continuous batching")
    given = attention_mask.behind if isinstance(attention_mask, PlannedMask) else attention_mask
    if isinstance(shard := given.planned if isinstance(given, ModelMask) else given, distributed.Shard):
        refused = (*_ONLY_ON_WHOLE_SEQUENCES, "cu_seq_lens_q", "position_bias")
        _refuse(rest | {"position_bias": options.pop("bias")}, refused, " on a shard")
        return _as_tokens(distributed.attention(query, key, value, shard, **options, **training)), None

    visible = LayerMask.of(module, query, key, given, rest | {"is_causal": is_causal, "sliding_window": sliding_window})
    if rest.get("output_attentions"):
        if isinstance(visible.mask, Plan):
            raise ValueError("output_attentions is set, but attention_mask is a plan; give the mask itself")
        options["sinks"] = rest.get("sinks") if s_aux is None else s_aux.view(-1, 1, 1)
        options["dropout_p"] = training["dropout_p"]
        out, weights = attend_with_weights(query, key, value, visible.mask, visible.dense, **options)
        return _as_tokens(out), weights
    run: Any = attention if rest.get("sinks") is None else partial(_with_sink_per_query, rest["sinks"])
    planned = visible.planned(module, query, key)
    if isinstance(planned, TensorMask) and visible.dense is not None:
        return _as_tokens(planned.attend(visible.dense, query, key, value, run=run, **options, **training)), None
    return _as_tokens(run(query, key, value, planned, **options, **training)), None


def _with_sink_per_query(sinks: Tensor, /, *args: Any, **options: Any) -> Tensor:
    """A sink only takes a share of its row's weight, which the LSE gives. `sinks` is `[B, H, Lq, 1]`."""
    out, lse = attention(*args, return_lse=True, **options)
    return torch.mul(out, torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)


def _as_tokens(out: Tensor) -> Tensor:
    return out.transpose(1, 2).contiguous()


def _refuse(arguments: dict[str, Any], names: tuple[str, ...], remedy: str) -> None:
    for name in names:
        if arguments.get(name) is not None and arguments[name] is not False:
            raise ValueError(f"{name} is given, which anymask cannot honour{remedy}")
