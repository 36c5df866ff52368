"""All that a layer says about which pairs are visible: its mask, its offsets and its lists."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import masks
from .._compat.sdpa import TensorMask, joined
from .._expression import is_block_mask
from .._mask import Mask
from .._plan import Plan, plan
from ._chosen import chosen_keys, within_blocks
from ._once_per_pass import once_per_pass
from ._stand_ins import ModelMask


class LayerMask(NamedTuple):
    """A pair is visible if both `mask` and `dense` allow it."""

    mask: Mask | Plan | None
    dense: Tensor | None  # boolean or additive
    source: Any  # what other layers of this pass may share it by, if anything

    @staticmethod
    def of(module: nn.Module, query: Tensor, key: Tensor, given: Any, arguments: dict[str, Any]) -> "LayerMask":
        chosen, segments = chosen_keys(module, query, key, given, arguments), _segments(query, key, arguments)
        source = given if chosen is None else None  # lists differ from layer to layer
        if given is None and chosen is None:
            given = _implied_mask(module, query, key, arguments)
        elif given is None and arguments.get("indices") is None:
            given = within_blocks(query, key, arguments)
        more = segments if chosen is None else joined(segments, chosen, "indices")
        mask, dense = _taken_apart(given, more is not None or bool(arguments.get("output_attentions")))
        if more is not None:
            mask = joined(mask, more, "cu_seq_lens_q" if chosen is None else "indices")
        return LayerMask(mask, dense, source if source is None or dense is None else dense)

    def planned(self, module: nn.Module, query: Tensor, key: Tensor) -> Mask | Plan | TensorMask | None:
        def make() -> Plan | TensorMask:
            if self.dense is not None:
                return TensorMask.of(self.dense, query, key, self.mask)
            return plan(self.mask, query, key)  # type: ignore[arg-type]

        if self.dense is None and (self.source is None or isinstance(self.mask, Plan)):
            return self.mask
        return make() if self.source is None else once_per_pass(self.source, module, (query.shape, key.shape), make)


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


def _implied_mask(module: nn.Module, query: Tensor, key: Tensor, arguments: dict[str, Any]) -> Mask | None:
    """For a layer that is given none. It is as with `sdpa`."""
    window, causal = arguments.get("sliding_window"), arguments.get("is_causal")
    if window and window < key.shape[2]:
        raise ValueError(f"sliding_window is {window}, but the model made no mask to say how it is aligned")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    return masks.causal("top_left") if causal and query.shape[2] != 1 else None
