"""A mask in Python is the call that would make it in C++: a constructor's name and its arguments."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from . import _C, _functions, _native

_JOINS = ("all_of", "any_of")
_CONSTANTS = frozenset((int, tuple, type(None)))


class Expression:
    """The tree of calls, which is all that planning needs. `Mask` adds the methods for users, some of which plan."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind = kind
        self._arguments = arguments
        self._has_functions = kind == "from_function"
        for argument in arguments:
            if isinstance(argument, Expression) and argument._has_functions:
                self._has_functions = True
        self._constant: _C.Mask | None = None  # the core's mask, kept if there are no tensors in it

    def __repr__(self) -> str:
        return repr(self._to_core(outlines=True))

    def _checked(self) -> None:
        """Has the core check the arguments. While compiling, that waits until the mask is planned."""
        if not torch.compiler.is_compiling():
            core = self._to_core(outlines=True)
            if _CONSTANTS.issuperset(map(type, self._arguments)):
                self._constant = core

    def _device(self) -> torch.device | None:
        for argument in self._arguments:
            if isinstance(argument, Tensor):
                return argument.device
            if isinstance(argument, Expression) and (device := argument._device()):
                return device
        return _functions.device_of(self._arguments[0]) if self._kind == "from_function" else None

    def _tabulated(self, grid: _functions.Grid) -> Expression:
        """The same mask with each function replaced by its bits."""
        if self._kind == "from_function":
            if grid.most_pairs is not None and grid.q_len * grid.kv_len > grid.most_pairs:
                return Expression("blocks", *_functions.sample(self._arguments[0], grid))
            return Expression("bit_rows", _functions.tabulate(self._arguments[0], grid))
        if not self._has_functions:
            return self
        if self._kind == "select":
            inner, kept, length, kv_kept = self._arguments
            if inner._kind == "from_function":  # it is asked about the kept tokens only
                _functions.check_kept(kept, kv_kept, grid)
                function = _functions.among(inner._arguments[0], kept, kept if kv_kept is None else kv_kept, length)
                in_range = Expression("select", Expression("window", None, None), kept, length, kv_kept)
                return Expression("all_of", in_range, Expression("from_function", function)._tabulated(grid))
            grid = _functions.Grid(grid.batch, grid.heads, length, length, grid.device, grid.most_pairs)
        return Expression(
            self._kind, *[x._tabulated(grid) if isinstance(x, Expression) else x for x in self._arguments]
        )

    def _to_core(self, outlines: bool = False) -> _C.Mask:
        """The core's mask, which is good only while this one lives. With `outlines` it has no data."""
        if self._constant is not None:
            return self._constant
        arguments = [] if self._kind == "from_function" else list(self._arguments)
        for n, argument in enumerate(arguments):
            if isinstance(argument, Expression):
                arguments[n] = argument._to_core(outlines)
            elif type(argument) is not int and isinstance(argument, Tensor):
                arguments[n] = _native.outline(argument.shape, argument.dtype) if outlines else _native.view(argument)
        return construct(self._kind, arguments)


def construct(kind: str, arguments: list[Any]) -> _C.Mask:
    constructor = getattr(_C, kind)
    mask: _C.Mask = functools.reduce(constructor, arguments) if kind in _JOINS else constructor(*arguments)
    return mask


def as_expression(mask: Any) -> Expression | None:
    """What was given as `mask`, of which a bare tensor is accepted only where it can mean just one thing."""
    if mask is None or isinstance(mask, Expression):
        return mask
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}, but must be made by anymask.masks")
    if mask.is_floating_point():
        raise TypeError(f"mask has type {mask.dtype}; numbers to add to the scores go in bias=")
    if mask.dim() != 4:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, which is ambiguous; write masks.keys(mask) for [batch, keys], "
            "masks.dense(mask) for [queries, keys], or give it the axes [batch, heads, queries, keys]"
        )
    dense = Expression("dense", unexpanded(_native.tensor("mask", mask)))
    dense._checked()
    return dense


def unexpanded(visible: Tensor) -> Tensor:
    """Without the batch entries or heads that `expand` added, so that they are planned once and not for each copy."""
    for axis in range(2 if visible.dim() == 4 else 0):
        if visible.shape[axis] > 1 and visible.stride(axis) == 0:
            visible = visible.narrow(axis, 0, 1)
    return visible
