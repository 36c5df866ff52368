"""Writes what is to be planned as a string, integers and tensors, which is all that a PyTorch operator can take.

The string is the expression in prefix order. It holds no sizes, so that `torch.compile` may treat them as dynamic.
`causal() & documents(ids)` is "all_of/2 causal/1 int documents/2 int64/2 none", with the integers 0, B and L.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _C, _native
from ._mask import Mask, construct

_TYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _C.element_types}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class Encoded(NamedTuple):
    expression: str
    integers: tuple[int, ...]
    tensors: list[Tensor]


def encode(values: tuple[Any, ...]) -> Encoded:
    words: list[str] = []
    integers: list[int] = []
    tensors: list[Tensor] = []

    def write(value: Any) -> None:
        if value is None:
            words.append("none")
        elif isinstance(value, Tensor):
            words.append(f"{_TYPE_NAMES[value.dtype]}/{value.dim()}")
            integers.extend(value.shape)
            tensors.append(value)
        elif isinstance(value, Mask | tuple):
            kind, parts = (value._kind, value._arguments) if isinstance(value, Mask) else ("tuple", value)
            words.append(f"{kind}/{len(parts)}")
            for part in parts:
                write(part)
        else:
            words.append("int")
            integers.append(value)

    write(values)
    return Encoded(" ".join(words), tuple(integers), tensors)


def decode(expression: str, integers: Sequence[int], tensors: Sequence[Tensor] | None) -> Any:
    """The values as the core takes them. Without `tensors`, they are outlines."""
    return _read(iter(expression.split()), iter(integers), None if tensors is None else iter(tensors))


def _read(words: Iterator[str], integers: Iterator[int], tensors: Iterator[Tensor] | None) -> Any:
    kind, _, count = next(words).partition("/")
    if not count:
        return next(integers) if kind == "int" else None
    if kind in _TYPES:
        shape = [next(integers) for _ in range(int(count))]
        return _native.outline(shape, _TYPES[kind]) if tensors is None else _native.view(next(tensors))
    parts = [_read(words, integers, tensors) for _ in range(int(count))]
    return parts if kind == "tuple" else construct(kind, parts)
