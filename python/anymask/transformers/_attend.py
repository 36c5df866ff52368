"""The attention function."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import distributed, masks
from .._compat.sdpa import TensorMask, joined
from .._expression import is_block_mask
from .._mask import Mask
from .._ops.attention import attention
from .._plan import Plan, plan
from ._batching import attend_to_batch, is_batched_step
from ._chosen import chosen_keys, within_blocks
from ._once_per_pass import once_per_pass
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
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "bias": position_bias}
    training: dict[str, Any] = {"dropout_p": float(dropout), "deterministic": bool(deterministic)}
    if is_batched_step(rest):
        _refuse(rest, _ONLY_ON_WHOLE_SEQUENCES, " in continuous batching; use generate")
        return _as_tokens(attend_to_batch(module, query, key, value, sliding_window, rest, **options)), None
    _refuse(rest, ("cache", "block_table"), " outside continuous batching")
    given = attention_mask.behind if isinstance(attention_mask, PlannedMask) else attention_mask
    if isinstance(shard := given.planned if isinstance(given, ModelMask) else given, distributed.Shard):
        refused = (*_ONLY_ON_WHOLE_SEQUENCES, "cu_seq_lens_q", "position_bias")
        _refuse(rest | {"position_bias": options.pop("bias")}, refused, " on a shard")
        return _as_tokens(distributed.attention(query, key, value, shard, **options, **training)), None

    chosen, segments = chosen_keys(module, query, key, given, rest), _segments(query, key, rest)
    if given is None and chosen is not None:
        given = None if rest.get("indices") is not None else within_blocks(query, key, rest)
    elif given is None:
        given = _implied_mask(query, key, getattr(module, "is_causal", True) if is_causal is None else is_causal)
        _check_window(sliding_window, key)
    more = segments if chosen is None else joined(segments, chosen, "indices")
    needs_mask = more is not None or bool(rest.get("output_attentions"))
    mask, dense = _taken_apart(given, needs_mask)
    if more is not None:
        mask = joined(mask, more, "cu_seq_lens_q" if chosen is None else "indices")

    if rest.get("output_attentions"):
        if isinstance(mask, Plan):
            raise ValueError("output_attentions is set, but attention_mask is a plan; give the mask itself")
        options["sinks"] = rest.get("sinks") if s_aux is None else s_aux.view(-1, 1, 1)
        out, weights = attend_with_weights(query, key, value, mask, dense, **options, dropout_p=float(dropout))
        return _as_tokens(out), weights

    def shared(make: Any) -> Any:
        is_own = chosen is not None or attention_mask is None  # lists differ from layer to layer
        source = dense if dense is not None else given if isinstance(given, ModelMask) else attention_mask
        return make() if is_own else once_per_pass(source, module, (query.shape, key.shape), make)

    run: Any = attention if rest.get("sinks") is None else partial(_with_sink_per_query, rest["sinks"])
    if dense is not None:
        plans = shared(lambda: TensorMask.of(dense, query, key, mask))
        return _as_tokens(plans.attend(dense, query, key, value, run=run, **options, **training)), None
    if attention_mask is not None and not isinstance(mask, Plan):
        mask = shared(lambda: plan(mask, query, key))
    return _as_tokens(run(query, key, value, mask, **options, **training)), None


def _with_sink_per_query(sinks: Tensor, /, *args: Any, **options: Any) -> Tensor:
    """A sink only takes a share of its row's weight, which the LSE gives. `sinks` is `[B, H, Lq, 1]`."""
    out, lse = attention(*args, return_lse=True, **options)
    return (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)


def _as_tokens(out: Tensor) -> Tensor:
    return out.transpose(1, 2).contiguous()


def _refuse(arguments: dict[str, Any], names: tuple[str, ...], remedy: str) -> None:
    for name in names:
        if arguments.get(name) is not None and arguments[name] is not False:
            raise ValueError(f"{name} is given, which anymask cannot honour{remedy}")


def _taken_apart(given: Any, needs_mask: bool) -> tuple[Mask | Plan | None, Tensor | None]:
    """What a layer was given, as either a structured mask or a tensor."""
    if isinstance(given, ModelMask):
        if not given.is_unedited():
            return None, given.dense()
        has_plan = isinstance(given.planned, Plan) and (given.mask is None or not needs_mask)
        return given.planned if has_plan else given.mask, None  # type: ignore[return-value]
    if given is None or isinstance(given, (Mask, Plan)):
        return given, None
    if is_block_mask(given):
        return masks.from_block_mask(given), None
    if not isinstance(given, Tensor) or given.dim() != 4:
        raise ValueError("attention_mask must be a tensor [batch, heads, queries, keys] by the time a layer gets it")
    return None, given


def _segments(query: Tensor, key: Tensor, arguments: dict[str, Any]) -> Mask | None:
    """The sequences of padding-free packing, whose offsets run on from one batch entry to the next."""
    if arguments.get("cu_seq_lens_q") is None:
        return None

    def by_entry(offsets: Tensor | None, x: Tensor) -> Any:
        if offsets is None or len(x) == 1:
            return offsets
        starts = torch.arange(len(x), device=offsets.device)[:, None] * x.shape[2]
        return (offsets - starts).clamp(0, x.shape[2])

    return masks.ragged(by_entry(arguments["cu_seq_lens_q"], query), by_entry(arguments.get("cu_seq_lens_k"), key))


def _implied_mask(query: Tensor, key: Tensor, causal: bool) -> Mask | None:
    """For a layer that is given none. It is as with `sdpa`."""
    return masks.causal("top_left") if causal and query.shape[2] != 1 else None


def _check_window(window: int | None, key: Tensor) -> None:
    if window and window < key.shape[2]:
        raise ValueError(f"sliding_window is {window}, but the model made no mask to say how it is aligned")
