"""transformers states a mask as nested functions of (batch, head, query, key). Those that it ships are known by their
code, and become structured masks. Any other is evaluated pair by pair."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from .. import masks
from .._functions import Predicate, entry
from .._mask import Mask

_LONGEST = 10**9


class Places(NamedTuple):
    """The indices that a function is asked about, `[B or 1, length]`."""

    queries: Tensor
    keys: Tensor
    aligned: bool  # both count up by one, and end at the same index


def translate(function: Predicate, places: Places) -> Mask:
    rule = _RULES.get(getattr(function, "__code__", None))
    if rule is None:
        return masks.from_function(
            lambda b, h, i, j: function(b, h, entry(places.queries, b, i), entry(places.keys, b, j))
        )
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return rule(places, **dict(zip(function.__code__.co_freevars, values, strict=True)))


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.to(indices.device).take_along_dim(indices, 1)


def _window(places: Places, left: int | None, right: int | None) -> Mask:
    window = masks.window(left, right)
    return window if places.aligned else window.select(places.queries, _LONGEST, places.keys)


def _same_id(places: Places, ids: Tensor) -> Mask:
    return masks.documents(_look_up(ids, places.queries).int(), _look_up(ids, places.keys).int())


def _same_chunk(places: Places, chunk_size: int, left_padding: Tensor) -> Mask:
    shift = (-left_padding % chunk_size)[:, None]
    return masks.documents(*(((x + shift) // chunk_size).int() for x in places[:2]))


def _joined(join: Callable[[Mask, Mask], Mask]) -> Callable[..., Mask]:
    return lambda places, mask_functions: functools.reduce(join, [translate(f, places) for f in mask_functions])


def _remapped(places: Places, mask_function: Predicate, position_ids: Tensor) -> Mask:
    queries, keys = _look_up(position_ids, places.queries), _look_up(position_ids, places.keys)
    return translate(mask_function, Places(queries, keys, aligned=False))


def _known() -> dict[Any, Callable[..., Mask]]:
    """A rule takes the variables that its function closes over. One that no longer fits this version is left out."""
    rules: dict[Any, Callable[..., Mask]] = {
        masking_utils.causal_mask_function.__code__: lambda places: _window(places, None, 0),
        masking_utils.bidirectional_mask_function.__code__: lambda places: masks.window(None, None),
    }
    by_factory: dict[str, Callable[..., Mask]] = {
        "and_masks": _joined(operator.and_),
        "or_masks": _joined(operator.or_),
        "sliding_window_overlay": lambda places, sliding_window: _window(places, sliding_window - 1, None),
        "sliding_window_bidirectional_overlay": lambda places, sliding_window: _window(places, *[sliding_window] * 2),
        "chunked_overlay": _same_chunk,
        "blockwise_overlay": lambda places, block_sequence_ids: _same_id(places, block_sequence_ids),
        "packed_sequence_mask_function": lambda places, packed_sequence_mask: _same_id(places, packed_sequence_mask),
        "padding_mask_function": lambda places, padding_mask: masks.keys(_look_up(padding_mask, places.keys)),
        "remap_positions_for_packed_sequence": _remapped,
    }
    for name, rule in by_factory.items():
        factory = getattr(getattr(masking_utils, name, None), "__code__", None)
        variables = set(rule.__code__.co_varnames[1 : rule.__code__.co_argcount])
        inner = [code for code in getattr(factory, "co_consts", ()) if getattr(code, "co_argcount", 0) == 4]
        rules |= {code: rule for code in inner if set(code.co_freevars) == variables}
    return rules


def places_of(q_length: int, kv_length: int, q_offset: int | Tensor, kv_offset: int | Tensor, device: Any) -> Places:
    """A static cache keeps its offset in a tensor, which is not waited for."""
    known = not isinstance(q_offset, Tensor) and not isinstance(kv_offset, Tensor)
    queries, keys = torch.arange(q_length, device=device) + q_offset, torch.arange(kv_length, device=device) + kv_offset
    return Places(queries[None], keys[None], known and bool(q_offset + q_length == kv_offset + kv_length))


_RULES = _known()
