"""A mask in Python is the call that would make it in C++: a constructor's name and its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _C, _functions, _native

_JOINS = ("all_of", "any_of")
_CONSTANTS = frozenset((int, tuple, type(None)))
SHALLOW = 64
_MOST_TERMS: int = _C.max_mask_size
# The rank at which a kind's tensors have a batch axis, if it is not 2.
_BATCHED_RANKS = {"prefix": 1, "padding": 1, "packed": 1, "dense": 4, "blocks": 4, "intervals": 4, "bit_rows": 4}

T = TypeVar("T")


class Expression:
    """The tree of calls, which is all that planning needs. `Mask` adds the methods for users, some of which plan.

    It may be as deep as it is large, so only a shallow one is walked by recursion, which is faster.
    """

    _constant: _C.Mask | None = None  # the core's mask, kept if there are no tensors in it
    _kept_options: _C.Options | None = None

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind = kind
        self._arguments = arguments
        self._has_functions = kind == "from_function"
        self._size = 0 if kind in _JOINS else 1
        for argument in arguments:
            if isinstance(argument, Expression):
                self._size += argument._size
                if argument._has_functions:
                    self._has_functions = True
        if self._size > _MOST_TERMS:
            raise ValueError(
                f"the mask would have {self._size} terms and negations, but the most is {_MOST_TERMS}; "
                "write a part of it with intervals, blocks or dense"
            )

    def __repr__(self) -> str:
        return repr(self._to_core(outlines=True))

    @property
    def _operands(self) -> list[Expression]:
        return [x for x in self._arguments if isinstance(x, Expression)]

    def _calls(self) -> list[Expression]:
        """Every call in the tree, each after its operands."""
        found, pending = [], [self]
        while pending:
            found.append(pending.pop())
            pending += found[-1]._operands
        return found[::-1]

    def _fold(self, combine: Callable[[Expression, list[Any]], T]) -> T:
        """Calls `combine(call, arguments)` from the leaves up, with each operand replaced by what it gave."""
        results: list[T] = []
        for call in self._calls():
            arguments = list(call._arguments)
            for n in range(len(arguments) - 1, -1, -1):
                if isinstance(arguments[n], Expression):
                    arguments[n] = results.pop()
            results.append(combine(call, arguments))
        return results[0]

    def _checked(self) -> None:
        """Has the core check the arguments. While compiling, that waits until the mask is planned."""
        if not torch.compiler.is_compiling():
            core = self._to_core(outlines=True)
            if _CONSTANTS.issuperset(map(type, self._arguments)):
                self._constant = core

    def _device(self) -> torch.device | None:
        calls = self._calls()
        of_tensors = (x.device for call in calls for x in call._arguments if isinstance(x, Tensor))
        of_functions = (_functions.device_of(call._arguments[0]) for call in calls if call._kind == "from_function")
        return next(of_tensors, None) or next(filter(None, of_functions), None)

    def _has_batch_axis(self, index: int) -> bool:
        """Of the tensor among the arguments."""
        if self._kind == "indices":
            return True
        rank = 1 if (self._kind, index) == ("tree", 1) else _BATCHED_RANKS.get(self._kind, 2)
        return self._arguments[index].dim() == rank and (self._kind, index) != ("packed", 0)

    def _tabulated(self, grid: _functions.Grid) -> Expression:
        """The same mask with each function replaced by its bits."""
        if not self._has_functions:
            return self
        tables: list[Expression] = []  # from the last function to the first
        # Each has the selections that lead to it from the caller's own tokens; or None, if more than those do.
        pending: list[tuple[Expression, _functions.Grid, tuple[_functions.Selection, ...] | None]] = [(self, grid, ())]
        while pending:
            call, own, selections = pending.pop()
            if call._kind == "from_function":
                tables.append(_table(call._arguments[0], own, selections or ()))
            elif call._kind == "select" and selections is not None:
                selections = (*selections, _functions.Selection(*call._arguments[1:]))
            elif call._kind == "select":
                own = own.of_lengths(call._arguments[2], call._arguments[2])
            elif call._kind in (
                "ragged",
                "with_global_tokens",
            ):  # whose operands are not asked about tokens as they are
                q_len, kv_len = (selections[-1].length,) * 2 if selections else own[2:4]
                outside = 0 if call._kind == "ragged" else sum(call._arguments[1:])
                own, selections = own.of_lengths(q_len - outside, kv_len - outside), None
            pending += [(operand, own, selections) for operand in call._operands if operand._has_functions]

        def replaced(call: Expression, arguments: list[Any]) -> Expression:
            if call._kind == "from_function":
                return tables.pop()
            return Expression(call._kind, *arguments) if call._has_functions else call

        return self._fold(replaced)

    def _to_core(self, outlines: bool = False) -> _C.Mask:
        """The core's mask, which is good only while this one lives. With `outlines` it has no data."""
        if self._constant is not None:
            return self._constant
        if self._size > SHALLOW:
            return self._fold(lambda call, arguments: call._constant or call._constructed(arguments, outlines))
        return self._constructed(list(self._arguments), outlines)

    def _constructed(self, arguments: list[Any], outlines: bool) -> _C.Mask:
        for n, argument in enumerate(arguments):
            if isinstance(argument, Expression):
                arguments[n] = argument._to_core(outlines)
            elif type(argument) is not int and isinstance(argument, Tensor):
                arguments[n] = _native.outline(argument.shape, argument.dtype) if outlines else _native.view(argument)
        return construct(self._kind, [] if self._kind == "from_function" else arguments)

    def _plain_options(self) -> _C.Options:
        """The core's options for this mask and no others. They are kept if it has no tensors."""
        options = self._kept_options or _C.Options(self._to_core())
        if self._constant is not None:
            self._kept_options = options
        return options


def _table(function: _functions.Predicate, grid: _functions.Grid, selections: tuple[Any, ...]) -> Expression:
    """Under `select`, a function is asked only about the kept tokens."""
    if selections:
        function = _functions.among(function, selections, grid)
    if grid.most_pairs is not None and grid.q_len * grid.kv_len > grid.most_pairs:
        table = Expression("blocks", *_functions.sample(function, grid))
    else:
        table = Expression("bit_rows", _functions.tabulate(function, grid))
    return Expression("read_outermost", table) if selections else table


def construct(kind: str, arguments: list[Any]) -> _C.Mask:
    constructor = getattr(_C, kind)
    mask: _C.Mask = functools.reduce(constructor, arguments) if kind in _JOINS else constructor(*arguments)
    return mask


def as_expression(mask: Any) -> Expression | None:
    """What was given as `mask`, of which a bare tensor is accepted only where it can mean just one thing."""
    if mask is None or isinstance(mask, Expression):
        return mask
    if is_block_mask(mask):
        return of_block_mask(mask, Expression)
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}, but must be made by anymask.masks")
    if (causal := alignment_of(mask)) is not None:
        return Expression("causal", int(causal == "top_left"))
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


def is_block_mask(mask: Any) -> bool:
    return hasattr(mask, "kv_num_blocks") and hasattr(mask, "mask_mod")


def of_block_mask(block_mask: Any, make: Callable[..., T]) -> T:
    """`blocks(full) | blocks(partial) & from_function(mask_mod)`, from lists that may have room for fewer blocks."""
    size = tuple(block_mask.BLOCK_SIZE)
    columns = -(-block_mask.seq_lengths[1] // size[1])

    def table(counts: Tensor, lists: Tensor) -> Tensor:
        is_listed = (
            (torch.arange(lists.shape[-1], device=lists.device) < counts[..., None]) & (lists >= 0) & (lists < columns)
        )
        flags = lists.new_zeros(*lists.shape[:-1], columns + 1, dtype=torch.bool)
        flags = flags.scatter(-1, lists.where(is_listed, columns).long(), True)[..., :columns]
        return flags.view((1,) * (4 - flags.dim()) + flags.shape)

    partial = table(block_mask.kv_num_blocks, block_mask.kv_indices)
    function = make("from_function", _functions.InBlocks(block_mask.mask_mod, partial, size))
    mask = make("all_of", make("blocks", partial, *size), function)
    if block_mask.full_kv_num_blocks is None:
        return mask
    return make("any_of", make("blocks", table(block_mask.full_kv_num_blocks, block_mask.full_kv_indices), *size), mask)


def alignment_of(mask: Any) -> str | None:
    """That of `causal_upper_left` or `causal_lower_right`, which are tensors whose elements mean nothing."""
    if type(mask) is Tensor or not hasattr(mask, "seq_len_kv"):
        return None
    return "top_left" if mask.variant.name == "UPPER_LEFT" else "bottom_right"


def unexpanded(visible: Tensor) -> Tensor:
    """Without the batch entries or heads that `expand` added, so that they are planned once and not for each copy."""
    for axis in range(2 if visible.dim() == 4 else 0):
        if visible.shape[axis] > 1 and visible.stride(axis) == 0:
            visible = visible.narrow(axis, 0, 1)
    return visible
