"""The class that users hold: an expression, with the operators and the ways to see it and to move it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree

from . import _C, _drawing, _functions, _native
from ._encoding import decode, encode
from ._expression import SHALLOW, Expression
from ._operator import define_operator
from ._picture import Picture

# A mask's calls, each after its operands. Among their arguments, "mask" stands for an operand and "tensor 2" for the
# third tensor.
_Steps = tuple[tuple[Any, ...], ...]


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
        if self._size <= SHALLOW:
            return Mask, (self._kind, *self._arguments)
        return Mask, ("postfix",), _flatten(self)  # pickle would recurse through the calls

    def __setstate__(self, state: tuple[list[Tensor], _Steps]) -> None:
        self.__dict__ = _unflatten(*state).__dict__

    def select(self, kept: Tensor, length: int, kv_kept: Tensor | None = None) -> Mask:
        """The mask among some tokens of a sequence of `length`.

        Entry `(i, j)` is this mask's `(kept[b, i], kv_kept[b, j])`, and `kv_kept` defaults to `kept`.
        """
        arguments = _native.tensor("kept", kept), _native.integer("length", length)
        return checked("select", self, *arguments, _native.optional_tensor("kv_kept", kv_kept))

    def to_dense(
        self, batch: int, heads: int, q_len: int, kv_len: int, *, device: torch.device | str | int | None = None
    ) -> Tensor:
        """Booleans of that shape, on `device`; by default where the mask's tensors are."""
        sizes = {"batch": batch, "heads": heads, "q_len": q_len, "kv_len": kv_len}
        for name, size in sizes.items():
            if _native.integer(name, size) < 0:
                raise ValueError(f"{name} is {size}, but must not be negative")
        like = torch.empty(0, device=_native.device_or(device, self._device()))
        mask = self._tabulated(_functions.Grid(batch, heads, q_len, kv_len, like.device))
        visible: Tensor = (_to_dense if torch.compiler.is_compiling() else _expand)(
            like, *encode((mask, tuple(sizes.values())))
        )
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
        # A short chain is one call. To copy a long one at each step would take quadratic time.
        operands = [x._arguments if x._kind == kind and x._size < SHALLOW else (x,) for x in (self, other)]
        return Mask(kind, *operands[0], *operands[1])

    def _map_tensors(self, change: Callable[[Tensor], Any]) -> Mask:
        tensors, steps = _flatten(self)
        return _unflatten(map(change, tensors), steps)


def checked(kind: str, *arguments: Any) -> Mask:
    """A mask whose arguments the core has accepted."""
    mask = Mask(kind, *arguments)
    mask._checked()
    return mask


def _flatten(mask: Mask) -> tuple[list[Any], _Steps]:
    """A tensor that is used twice is listed once, so that it stays one tensor."""
    tensors: list[Tensor] = []
    places: dict[int, int] = {}

    def written(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            if id(argument) not in places:
                places[id(argument)] = len(tensors)
                tensors.append(argument)
            return f"tensor {places[id(argument)]}"
        return "mask" if isinstance(argument, Expression) else argument

    return tensors, tuple([(call._kind, *[written(x) for x in call._arguments]) for call in mask._calls()])


def _unflatten(leaves: Iterable[Any], steps: _Steps) -> Mask:
    tensors = list(leaves)
    masks: list[Mask] = []

    def read(argument: Any) -> Any:
        if not isinstance(argument, str):
            return argument
        return masks.pop() if argument == "mask" else tensors[int(argument.removeprefix("tensor "))]

    for kind, *arguments in steps:
        masks.append(Mask(kind, *[read(x) for x in arguments[::-1]][::-1]))
    return masks[0]


def _flatten_with_keys(mask: Mask) -> tuple[list[tuple[Any, Any]], Any]:
    tensors, steps = _flatten(mask)
    return [(_pytree.SequenceKey(n), tensor) for n, tensor in enumerate(tensors)], steps


def _empty_flags(like: Tensor, _expression: str, integers: Sequence[int], _tensors: Sequence[Tensor]) -> Tensor:
    return like.new_empty(integers[-4:], dtype=torch.bool)


def _expand(like: Tensor, expression: str, integers: Sequence[int], tensors: Sequence[Tensor]) -> Tensor:
    visible = _empty_flags(like, expression, integers, tensors)
    _C.to_dense(decode(expression, integers, tensors)[0], _native.view(visible), _native.context(visible))
    return visible


_to_dense = define_operator(
    "to_dense(Tensor like, str expression, SymInt[] integers, Tensor[] tensors) -> Tensor", _expand, _empty_flags
)

Mask.__module__ = "anymask"  # the name that pickles hold
_pytree.register_pytree_node(Mask, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)
