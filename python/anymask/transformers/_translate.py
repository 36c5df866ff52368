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
    if function is masking_utils.causal_mask_function:
        return _window(places, None, 0)
    if function is masking_utils.bidirectional_mask_function:
        return masks.window(None, None)
    origin = _origin(function)
    if origin is None:
        return masks.from_function(functools.partial(_at_places, function, places))
    return RULES[origin[0]](places, **origin[1])


def _at_places(function: Predicate, places: Places, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return function(b, h, entry(places.queries, b, i), entry(places.keys, b, j))


def _origin(function: Predicate) -> tuple[str, dict[str, Any]] | None:
    """The name of the factory that made a function, and the variables that it closes over."""
    if torch.compiler.is_dynamo_compiling():  # which cannot read a closure, so the factories are patched to say
        return getattr(function, "anymask_origin", None)
    name = FACTORIES.get(getattr(function, "__code__", None))
    if name is None:
        return None
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return name, dict(zip(function.__code__.co_freevars, values, strict=True))


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    batch = table.shape[0] if indices.shape[0] == 1 else indices.shape[0]  # take_along_dim would fix a dynamic length
    return table.to(indices.device).expand(batch, -1).gather(1, indices.expand(batch, -1))


def _window(places: Places, left: int | None, right: int | None) -> Mask:
    window = ~masks.window(None, 0) if left == -1 else masks.window(left, right)  # of a sliding window of 0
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


# For each factory in `masking_utils`, a rule that takes the variables which its function closes over.
RULES: dict[str, Callable[..., Mask]] = {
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


def _factories() -> dict[Any, str]:
    """Their names, by the code of the functions that they make. One that its rule no longer fits is left out."""
    found: dict[Any, str] = {}
    for name, rule in RULES.items():
        factory = getattr(getattr(masking_utils, name, None), "__code__", None)
        variables = set(rule.__code__.co_varnames[1 : rule.__code__.co_argcount])
        inner = [code for code in getattr(factory, "co_consts", ()) if getattr(code, "co_argcount", 0) == 4]
        found |= {code: name for code in inner if set(code.co_freevars) == variables}
    return found


def places_of(q_length: int, kv_length: int, q_offset: int | Tensor, kv_offset: int | Tensor, device: Any) -> Places:
    """A static cache keeps its offset in a tensor, which is not waited for."""
    known = not isinstance(q_offset, Tensor) and not isinstance(kv_offset, Tensor)
    queries, keys = torch.arange(q_length, device=device) + q_offset, torch.arange(kv_length, device=device) + kv_offset
    return Places(queries[None], keys[None], known and bool(q_offset + q_length == kv_offset + kv_length))


FACTORIES = _factories()
