"""Evaluates a `mask_mod` 64 keys at a time, where it is a formula of comparisons.

Nearly every one is. It works out some integers for the query and some for the key, compares them, and joins the answers
with `&`, `|` and `~`. The function is called once with symbols for `i` and `j`, which run the work of one side as usual
and record the rest. Sorting each 64 keys then turns a comparison into one binary search for each word of bits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree

_WORD = 64


class Formula:
    """A list of steps, each of which gives a bit for every pair. The last is the function's result."""

    def __init__(self, device: torch.device) -> None:
        self._zero = torch.zeros((), dtype=torch.int64, device=device)
        # An operator and the steps that it joins; or None, for the next of the comparisons.
        self.steps: list[tuple[Callable[..., Tensor] | None, tuple[int, ...]]] = []
        # Pairs of (key's number, query's number). A comparison holds where the first is at most the second.
        self.comparisons: list[tuple[Tensor, Tensor]] = []

    def record(self, function: Callable[..., Any], b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> list[Any]:
        """Gives the comparisons, for vmap to collect. It raises if the function is not such a formula."""
        result = function(b, h, _Symbol(self, _OneSide(i, False)), _Symbol(self, _OneSide(j, True)))
        self._add(operator.pos, self._bits(result.value if isinstance(result, _Symbol) else result))
        return self.comparisons

    def words(self, comparisons: list[tuple[SortedKeys, Tensor]]) -> Tensor:
        """int64 `[batch, heads, queries, words]`, given each comparison's numbers."""
        results: list[Tensor] = []
        left = iter(comparisons)
        for join, operands in self.steps:
            results.append(SortedKeys.at_most(*next(left)) if join is None else join(*(results[n] for n in operands)))
        return results[-1].mT

    def apply(self, name: str, operands: list[Any]) -> Any:
        """An operation that involves both the query and the key."""
        match name, operands:
            case "and" | "or" | "xor", [a, b]:
                return self._add(getattr(operator, f"__{name}__"), self._bits(a), self._bits(b))
            case "invert", [a]:
                return self._add(operator.invert, self._bits(a))
            case "where", [condition, a, b]:
                otherwise = self.apply("and", [self.apply("invert", [condition]), b])
                return self.apply("or", [self.apply("and", [condition, a]), otherwise])
            case "add" | "sub", [a, b] if _is_wide(a) or _is_wide(b):
                return _Sum.of(a).plus(_Sum.of(b), 1 if name == "add" else -1)
            case "neg", [_Sum() as a]:
                return _Sum(-a.query, -a.key)
            case "abs", [_Sum() as a]:
                return _Distance(a)
            case "mod", [_Sum() as a, int(period)] if period > 0:
                return _Remainder(a, period)
            case "ge" | "lt" | "gt" | "ne", [a, b]:
                mirrored = [b, a] if name in ("ge", "lt") else [a, b]
                result = self.apply("eq" if name == "ne" else "le", mirrored)
                return result if name == "ge" else self.apply("invert", [result])
            case "le", [_Distance(total), limit]:
                return self.apply("and", [self.apply("le", [x, limit]) for x in (total, self.apply("neg", [total]))])
            case "le", [limit, _Distance(total)]:
                return self.apply("or", [self.apply("le", [limit, x]) for x in (total, self.apply("neg", [total]))])
            case "le", [a, b]:
                difference = _Sum.of(a).plus(_Sum.of(b), -1)
                return self._compare(difference.key, -difference.query)
            case "eq", [_Remainder(total, period), int(rest)] if 0 <= rest < period:
                sides = _OneSide((total.query - rest) % period, False), _OneSide(-total.key % period, True)
                return self.apply("eq", list(sides))
            case "eq", [a, b]:
                return self.apply("and", [self.apply("le", [a, b]), self.apply("le", [b, a])])
        raise NotImplementedError(name)

    def _bits(self, value: Any) -> _Step:
        if isinstance(value, _Step):
            return value
        flag = value.tensor if isinstance(value, _OneSide) else value
        if not isinstance(flag, bool) and flag.dtype is not torch.bool:
            raise NotImplementedError("arithmetic on bits")
        total = _Sum.of(value)
        return self._compare(-total.key, total.query - 1)

    def _compare(self, key: Tensor | int, query: Tensor | int) -> _Step:
        self.comparisons.append((self._zero + key, self._zero + query))
        return self._add(None)

    def _add(self, join: Callable[..., Tensor] | None, *operands: _Step) -> _Step:
        self.steps.append((join, tuple(step.number for step in operands)))
        return _Step(len(self.steps) - 1)


class SortedKeys(NamedTuple):
    """The keys' numbers in words of 64, each word sorted."""

    numbers: Tensor  # [batch, heads, words, 64]
    lowest: Tensor  # [batch, heads, words, 65]: entry n has the bits of the word's n lowest keys

    @staticmethod
    def of(numbers: Tensor) -> SortedKeys:
        ordered, places = F.pad(numbers, (0, -numbers.shape[-1] % _WORD)).unflatten(-1, (-1, _WORD)).sort()
        return SortedKeys(ordered, F.pad((1 << places).cumsum(-1), (1, 0)))

    def at_most(self, limits: Tensor) -> Tensor:
        """The bits of the keys that do not exceed each limit, as `[batch, heads, words, queries]`."""
        outer = torch.broadcast_shapes(self.numbers.shape[:3], (*limits.shape[:2], 1))
        numbers, limits = (x.expand(*outer, -1).contiguous() for x in (self.numbers, limits[:, :, None]))
        return self.lowest.expand(*outer, -1).gather(-1, torch.searchsorted(numbers, limits, right=True))


# What a symbol may stand for.


class _OneSide(NamedTuple):
    tensor: Tensor
    of_key: bool


class _Sum(NamedTuple):
    query: Any
    key: Any

    @staticmethod
    def of(value: Any) -> _Sum:
        if isinstance(value, _Sum):
            return value
        number, of_key = value if isinstance(value, _OneSide) else (value, False)
        if isinstance(number, Tensor) and number.dim() == 0 and not (number.is_floating_point() or number.is_complex()):
            number = number.long()
        elif not isinstance(number, int):
            raise NotImplementedError("not an integer")
        return _Sum(0, number) if of_key else _Sum(number, 0)

    def plus(self, other: _Sum, sign: int) -> _Sum:
        return _Sum(self.query + sign * other.query, self.key + sign * other.key)


class _Distance(NamedTuple):
    total: _Sum


class _Remainder(NamedTuple):
    total: _Sum
    period: int


class _Step(NamedTuple):
    number: int


def _is_wide(value: Any) -> bool:
    """Sums of narrower types wrap around, and are then no longer the sum of their two sides."""
    return isinstance(value, _Sum) or (isinstance(value, _OneSide) and value.tensor.dtype in (torch.int32, torch.int64))


_SYNONYMS = {
    **{f"{family}_{name}": name for family in ("bitwise", "logical") for name in ("and", "or", "xor")},
    "bitwise_not": "invert",
    "logical_not": "invert",
    "remainder": "mod",
}
_BINARY = ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_IN_PLACE = {
    "__setitem__",
    *(f"__i{name}__" for name in _BINARY),
    *(name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")),
}


class _Symbol:
    """It is not a tensor, so that whatever it does not know of fails, and cannot compute with a wrong value."""

    def __init__(self, formula: Formula, value: Any) -> None:
        self.formula, self.value = formula, value

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if name in _IN_PLACE or "out" in (kwargs or ()):
            raise NotImplementedError("in place")
        symbols = [x for x in _pytree.tree_leaves((args, kwargs)) if isinstance(x, _Symbol)]
        formula, sides = symbols[0].formula, {getattr(x.value, "of_key", None) for x in symbols}
        if len(sides) == 1 and None not in sides:
            args, kwargs = _pytree.tree_map_only(_Symbol, lambda x: x.value.tensor, (args, kwargs or {}))
            return symbols[0].like(function(*args, **kwargs))
        if kwargs:
            raise NotImplementedError("options")
        operands, name = [x.value if isinstance(x, _Symbol) else x for x in args], name.strip("_")
        if name == "where" and function is not torch.where:  # the method's own tensor comes before the condition
            operands[:2] = operands[1::-1]
        return _Symbol(formula, formula.apply(_SYNONYMS.get(name, name), operands))

    def like(self, result: Any) -> Any:
        """Makes the tensors in a result symbols of the same side."""
        return _pytree.tree_map_only(Tensor, lambda x: _Symbol(self.formula, _OneSide(x, self.value.of_key)), result)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(function, (), (self, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(Tensor, name)):
            return functools.partial(self.call, getattr(Tensor, name))
        return self.like(getattr(self.value.tensor, name))

    def refuse(self, *_: Any) -> NoReturn:
        raise NotImplementedError

    __bool__ = __iter__ = refuse


def _define_operators() -> None:
    def forward(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: _Symbol.__torch_function__(function, (), args)

    def reflected(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: _Symbol.__torch_function__(function, (), args[::-1])

    for name in (*_BINARY, "eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "getitem"):
        setattr(_Symbol, f"__{name}__", forward(getattr(operator, f"__{name}__")))
    for name in _BINARY:
        setattr(_Symbol, f"__r{name}__", reflected(getattr(operator, f"__{name}__")))
        setattr(_Symbol, f"__i{name}__", _Symbol.refuse)


_define_operators()
