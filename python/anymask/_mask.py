"""The class that users hold: an expression, with the operators and the ways to see it and to move it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree

from . import _C, _drawing, _functions, _native
from ._expression import Expression
from ._picture import Picture


class Mask(Expression):
    """Which keys each query sees. Make one with `anymask.masks`, and combine them with `&`, `|` and `~`.

    A mask refers to its tensors and does no work until it is planned or used.
    """

    def __and__(self, other: Mask) -> Mask:
        return self._join("all_of", other)

    def __or__(self, other: Mask) -> Mask:
        return self._join("any_of", other)

    def __invert__(self) -> Mask:
        return Mask("negation", self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a mask has no truth value; use &, | and ~ in place of `and`, `or` and `not`")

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
        _drawing.show(self, q_len, kv_len, batch, head, size)

    def plot(self, q_len: int, kv_len: int, *, batch: int = 0, head: int = 0, size: int = 512) -> Picture:
        """A picture of one batch entry and head, at most `size` pixels along each side, to show or to `save`."""
        return _drawing.plot(self, q_len, kv_len, batch, head, size)

    def _repr_png_(self) -> bytes | None:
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


def checked(kind: str, *arguments: Any) -> Mask:
    """A mask whose arguments the core has accepted."""
    mask = Mask(kind, *arguments)
    mask._checked()
    return mask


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
