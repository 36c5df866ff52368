"""A mask in Python is the call that would make it in C++: a constructor's name and its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree

from . import _C, _functions, _native
from ._picture import Picture

_JOINS = ("all_of", "any_of")
_CONSTANTS = frozenset((int, tuple, type(None)))


class Mask:
    """Which keys each query sees. Make one with `anymask.masks`, and combine them with `&`, `|` and `~`.

    A mask refers to its tensors and does no work until it is planned or used.
    """

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind = kind
        self._arguments = arguments
        self._has_functions = kind == "from_function"
        for argument in arguments:
            if type(argument) is Mask and argument._has_functions:
                self._has_functions = True
        self._constant: _C.Mask | None = None  # the core's mask, kept if there are no tensors in it

    def __and__(self, other: Mask) -> Mask:
        return self._join("all_of", other)

    def __or__(self, other: Mask) -> Mask:
        return self._join("any_of", other)

    def __invert__(self) -> Mask:
        return Mask("negation", self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a mask has no truth value; use &, | and ~ in place of `and`, `or` and `not`")

    def __repr__(self) -> str:
        return repr(self._to_core(outlines=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask, (self._kind, *self._arguments)

    def select(self, kept: Tensor, length: int, kv_kept: Tensor | None = None) -> Mask:
        """The mask among some tokens of a sequence of `length`.

        Entry `(i, j)` is this mask's `(kept[b, i], kv_kept[b, j])`, and `kv_kept` defaults to `kept`.
        """
        arguments = _native.tensor("kept", kept), _native.integer("length", length)
        return checked("select", self, *arguments, _native.optional_tensor("kv_kept", kv_kept))

    def to_dense(
        self, batch: int, heads: int, q_len: int, kv_len: int, *, device: torch.device | str | None = None
    ) -> Tensor:
        """Booleans of that shape, on `device`; by default where the mask's tensors are."""
        sizes = {"batch": batch, "heads": heads, "q_len": q_len, "kv_len": kv_len}
        for name, size in sizes.items():
            if _native.integer(name, size) < 0:
                raise ValueError(f"{name} is {size}, but must not be negative")
        visible = torch.empty(*sizes.values(), dtype=torch.bool, device=device or self._device())
        mask = self._tabulated(_functions.Grid(batch, heads, q_len, kv_len, visible.device))
        _C.to_dense(mask._to_core(), _native.view(visible), _native.context(visible))
        return visible

    def show(self, q_len: int, kv_len: int, *, batch: int = 0, head: int = 0, size: int | None = None) -> None:
        """Draws one batch entry and head in the terminal, in at most `size` parts along each side."""
        from . import _drawing  # it plans, and plans are made of masks

        _drawing.show(self, q_len, kv_len, batch, head, size)

    def plot(self, q_len: int, kv_len: int, *, batch: int = 0, head: int = 0, size: int = 512) -> Picture:
        """A picture of one batch entry and head, at most `size` pixels along each side, to show or to `save`."""
        from . import _drawing

        return _drawing.plot(self, q_len, kv_len, batch, head, size)

    def _repr_png_(self) -> bytes | None:
        from . import _drawing

        return _drawing.notebook_png(self)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Mask:
        """The same mask, with its tensors on `device`."""
        return self._map_tensors(lambda tensor: tensor.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> Mask:
        return self._map_tensors(Tensor.pin_memory)

    def _join(self, kind: str, other: Mask) -> Mask:
        if not isinstance(other, Mask):
            raise TypeError(f"a mask combines only with a mask, not a {type(other).__name__}; see anymask.masks.dense")
        operands = [side._arguments if side._kind == kind else (side,) for side in (self, other)]
        return Mask(kind, *operands[0], *operands[1])

    def _map_tensors(self, change: Callable[[Tensor], Any]) -> Mask:
        """A tensor that is used twice stays one tensor."""
        tensors, skeleton = _flatten(self)
        changed = {key: change(tensor) for key, tensor in {id(tensor): tensor for tensor in tensors}.items()}
        mask: Mask = _unflatten([changed[id(tensor)] for tensor in tensors], skeleton)
        return mask

    def _device(self) -> torch.device | None:
        for argument in self._arguments:
            if isinstance(argument, Tensor):
                return argument.device
            if isinstance(argument, Mask) and (device := argument._device()):
                return device
        return _functions.device_of(self._arguments[0]) if self._kind == "from_function" else None

    def _tabulated(self, grid: _functions.Grid) -> Mask:
        """The same mask with each function replaced by its bits."""
        if self._kind == "from_function":
            if grid.most_pairs is not None and grid.q_len * grid.kv_len > grid.most_pairs:
                return Mask("blocks", *_functions.sample(self._arguments[0], grid))
            return Mask("bit_rows", _functions.tabulate(self._arguments[0], grid))
        if not self._has_functions:
            return self
        if self._kind == "select":
            inner, kept, length, kv_kept = self._arguments
            if inner._kind == "from_function":  # it is asked about the kept tokens only
                _functions.check_kept(kept, kv_kept, grid)
                function = _functions.among(inner._arguments[0], kept, kept if kv_kept is None else kv_kept, length)
                in_range = Mask("select", Mask("window", None, None), kept, length, kv_kept)
                return in_range & Mask("from_function", function)._tabulated(grid)
            grid = _functions.Grid(grid.batch, grid.heads, length, length, grid.device, grid.most_pairs)
        return Mask(self._kind, *[x._tabulated(grid) if isinstance(x, Mask) else x for x in self._arguments])

    def _to_core(self, outlines: bool = False) -> _C.Mask:
        """The core's mask, which is good only while this one lives. With `outlines` it has no data."""
        if self._constant is not None:
            return self._constant
        arguments = [] if self._kind == "from_function" else list(self._arguments)
        for n, argument in enumerate(arguments):
            if type(argument) is Mask:
                arguments[n] = argument._to_core(outlines)
            elif type(argument) is not int and isinstance(argument, Tensor):
                arguments[n] = _native.outline(argument.shape, argument.dtype) if outlines else _native.view(argument)
        return construct(self._kind, arguments)


def construct(kind: str, arguments: list[Any]) -> _C.Mask:
    constructor = getattr(_C, kind)
    mask: _C.Mask = functools.reduce(constructor, arguments) if kind in _JOINS else constructor(*arguments)
    return mask


def checked(kind: str, *arguments: Any) -> Mask:
    """A mask whose arguments the core has accepted. While compiling, that waits until it is planned."""
    mask = Mask(kind, *arguments)
    if not torch.compiler.is_compiling():
        core = mask._to_core(outlines=True)
        if _CONSTANTS.issuperset(map(type, arguments)):
            mask._constant = core
    return mask


def as_mask(mask: Any) -> Mask | None:
    """What was given as `mask`, of which a bare tensor is accepted only where it can mean just one thing."""
    if mask is None or isinstance(mask, Mask):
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
    return dense(_native.tensor("mask", mask))


def dense(visible: Tensor) -> Mask:
    for axis in range(2 if visible.dim() == 4 else 0):
        if visible.shape[axis] > 1 and visible.stride(axis) == 0:  # planned once, not once for each copy
            visible = visible.narrow(axis, 0, 1)
    return checked("dense", visible)


def _flatten(mask: Mask) -> tuple[list[Any], Any]:
    """The tensors, and the rest as nested tuples in which `Tensor` marks their places."""
    tensors: list[Tensor] = []

    def skeleton(argument: Any) -> Any:
        if isinstance(argument, Mask):
            return (Mask, argument._kind, *map(skeleton, argument._arguments))
        if isinstance(argument, Tensor):
            tensors.append(argument)
            return Tensor
        return argument

    return tensors, skeleton(mask)


def _unflatten(leaves: Iterable[Any], skeleton: Any) -> Any:
    remaining = iter(leaves)

    def rebuild(part: Any) -> Any:
        if isinstance(part, tuple) and part[0] is Mask:
            return Mask(part[1], *map(rebuild, part[2:]))
        return next(remaining) if part is Tensor else part

    return rebuild(skeleton)


def _flatten_with_keys(mask: Mask) -> tuple[list[tuple[Any, Any]], Any]:
    tensors, skeleton = _flatten(mask)
    return [(_pytree.SequenceKey(n), tensor) for n, tensor in enumerate(tensors)], skeleton


Mask.__module__ = "anymask"  # the name that pickles hold
_pytree.register_pytree_node(Mask, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)
