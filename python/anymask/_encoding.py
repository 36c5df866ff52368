"""Writes what is to be planned as a string, integers and tensors, which is all that a PyTorch operator can take.

The string is the expression in prefix order. It holds no sizes, so that `torch.compile` may treat them as dynamic.
`causal() & documents(ids)` is "all_of/2 causal/1 int documents/2 int64/2 none", with the integers 0, B and L.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _C, _native
from ._expression import Expression, construct

_TYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _C.element_types}
_INTEGERS = (int, torch.SymInt)
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class Encoded(NamedTuple):
    expression: str
    integers: tuple[int, ...]
    tensors: list[Tensor]


def encode(values: tuple[Any, ...]) -> Encoded:
    words = [f"list/{len(values)}"]
    integers: list[int] = []
    tensors: list[Tensor] = []
    pending = list(values[::-1])
    while pending:
        value = pending.pop()
        if isinstance(value, Expression):
            words.append(f"{value._kind}/{len(value._arguments)}")
            pending += value._arguments[::-1]
        elif value is None:
            words.append("none")
        elif isinstance(value, _INTEGERS):
            words.append("int")
            integers.append(value)  # type: ignore[arg-type]
        elif isinstance(value, tuple):
            words.append(f"ints/{len(value)}")
            integers += value
        else:
            words.append(f"{_TYPE_NAMES[value.dtype]}/{value.dim()}")
            integers += value.shape
            tensors.append(value)
    return Encoded(" ".join(words), tuple(integers), tensors)


def shapes_of(kind: str, expression: str, integers: Sequence[int]) -> list[Sequence[int]]:
    """For each call of a kind whose first argument is a tensor, that tensor's shape."""
    shapes, taken, before = [], 0, ""
    for word in expression.split():
        name, _, count = word.partition("/")
        size = int(count) if name == "ints" or name in _TYPES else int(name == "int")
        if before == kind:
            shapes.append(integers[taken : taken + size])
        taken, before = taken + size, name
    return shapes


def decode(expression: str, integers: Sequence[int], tensors: Sequence[Tensor] | None) -> Any:
    """The values as the core takes them. Without `tensors`, they are outlines."""
    numbers, given = iter(integers), iter(tensors or ())
    calls: list[tuple[str, int, list[Any]]] = []  # those that still lack arguments, the innermost last
    for word in expression.split():
        kind, _, count = word.partition("/")
        value: Any
        if not count:
            value = next(numbers) if kind == "int" else None
        elif kind == "ints" or kind in _TYPES:
            value = [next(numbers) for _ in range(int(count))]
            if kind != "ints":
                value = _native.outline(value, _TYPES[kind]) if tensors is None else _native.view(next(given))
        else:
            calls.append((kind, int(count), []))
            continue
        calls[-1][2].append(value)
        while len(calls) > 1 and len(calls[-1][2]) == calls[-1][1]:
            kind, _, arguments = calls.pop()
            calls[-1][2].append(construct(kind, arguments))
    return calls[0][2]
