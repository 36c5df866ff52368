"""A plan is one tensor of bytes, and the encoded mask from which the core works out how they are laid out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Union

import torch
from torch import Tensor
from torch.utils import _pytree

from . import _C, _native
from ._encoding import decode, encode
from ._expression import Expression, as_expression
from ._functions import Grid
from ._operator import define_operator
from ._sharded import is_sharded, on_local_shards

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class PlanStats(NamedTuple):
    """Counts of 64 x 64 tiles, over the mask's own batch entries and heads."""

    empty: int
    mixed: int
    full: int
    unstored: int  # mixed tiles whose bits are not stored, so that kernels work them out
    visible_pairs: int
    visible_share: float  # of the pairs in the tiles that are computed
    bytes: int


class Plan:
    """A snapshot of a mask for one pair of lengths. It stands in for the mask in any layer and on any back end."""

    _kept_options: tuple[int, _C.Options] | None = None

    def __init__(self, storage: Tensor, expression: str, integers: tuple[int, ...]) -> None:
        self._storage = storage
        self._expression = expression
        self._integers = integers

    @property
    def device(self) -> torch.device:
        return self._storage.device

    @property
    def nbytes(self) -> int:
        return self._storage.numel()

    def stats(self) -> PlanStats:
        """What the plan will skip and compute. It waits for the GPU."""
        return PlanStats(*_C.stats(self._to_core(), _native.context(self._storage)))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Plan:
        return Plan(self._storage.to(torch.device(device), non_blocking=non_blocking), self._expression, self._integers)

    def __repr__(self) -> str:
        mask, _, q, k, *_ = decode(self._expression, self._integers, None)
        return f"<plan of {mask} for {q[2]} queries and {k[2]} keys: {self.nbytes} bytes on {self.device}>"

    def __copy__(self, _memo: Any = None) -> Plan:
        return self  # it is immutable

    __deepcopy__ = __copy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a plan lives in memory only; pickle its mask, and plan that again")

    def _to_core(self) -> _C.Plan:
        return _C.Plan(_layout(self._expression, self._integers), _native.view(self._storage))

    def _plain_options(self) -> _C.Options:
        """The core's options for this plan and no others. They are kept until its storage is moved or resized."""
        address = self._storage.data_ptr()
        if self._kept_options is None or self._kept_options[0] != address:
            self._kept_options = address, _C.Options(self._to_core())
        return self._kept_options[1]


def plan(
    mask: Expression | Tensor | BlockMask | None,
    q: Tensor | Sequence[int],
    k: Tensor | Sequence[int],
    *,
    kv_lengths: Tensor | None = None,
    device: torch.device | str | int | None = None,
) -> Plan:
    """Plans `mask` for the shapes and device of `q` and `k`, without waiting for the GPU.

    Either may be just a shape, `(batch, heads, length)` with or without the head dim. If both are, the plan is made on
    `device`, which defaults to that of the mask's tensors. Later edits of those, or of `kv_lengths`, do not change it.
    """
    if isinstance(mask, Plan):
        raise TypeError("mask is already a plan")
    mask = as_expression(mask)
    if device is not None or not (isinstance(q, Tensor) and isinstance(k, Tensor)):
        q, k = _stand_ins(q, k, device, next((x.device for x in (q, k, kv_lengths) if isinstance(x, Tensor)), mask))
    q, k = _native.tensor("q", q), _native.tensor("k", k)
    if is_sharded(q):
        local: Plan = on_local_shards(plan, q=q, k=k, mask=mask, kv_lengths=kv_lengths)
        return local
    if k.device != q.device:
        raise ValueError(f"k is on device {k.device}; move it to q's, {q.device}")
    return make_plan(mask, q, k, _native.optional_tensor("kv_lengths", kv_lengths))


def make_plan(
    mask: Expression | None, q: Tensor, k: Tensor, lengths: Tensor | None, q_offsets: Tensor | None = None
) -> Plan:
    """With `q_offsets`, the batch entries are requests that share the rows of `q`."""
    mask = tabulated(mask, q, k)
    offsets = () if q_offsets is None else (q_offsets,)
    expression, integers, tensors = encode((mask, lengths, tuple(q.shape), tuple(k.shape), *offsets))
    if _native.is_traced(q):
        return Plan(torch.ops.anymask.plan(q.new_empty(0), expression, integers, tensors), expression, integers)
    storage = _empty_storage(q, expression, integers)
    if storage.numel():
        core = None if mask is None else mask._to_core()
        views = _native.optional_view(lengths), _native.view(q), _native.view(k), _native.optional_view(q_offsets)
        _C.fill_plan(core, *views, _native.view(storage), _native.context(q))
    return Plan(storage, expression, integers)


def _stand_ins(q: Any, k: Any, device: Any, otherwise: torch.device | Expression | None) -> list[Tensor]:
    """Each shape as a tensor that takes no memory."""
    where = _native.device_or(device, otherwise._device() if isinstance(otherwise, Expression) else otherwise)
    results = []
    for name, given in (("q", q), ("k", k)):
        if isinstance(given, (tuple, list)):
            sizes = [_native.integer(f"a size in {name}", size) for size in given]
            if len(sizes) not in (3, 4) or min(sizes) < 0:
                raise ValueError(f"{name} is {given}, but must be a tensor or its (batch, heads, length)")
            given = torch.empty((), device=where).expand(*sizes[:3], 1)
        elif _native.tensor(name, given).device != where:
            raise ValueError(f"{name} is on device {given.device}, but the plan is for {where}")
        results.append(given)
    return results


AnyMask = Union[Expression, Plan, Tensor, "BlockMask", None]
PLAN_SCHEMA = "Tensor plan, str expression, SymInt[] integers"


def plan_arguments(
    mask: AnyMask, q: Tensor, k: Tensor, kv_lengths: Tensor | None
) -> tuple[Tensor, str, tuple[int, ...]]:
    """A mask's plan, as an operator takes it."""
    if not isinstance(mask, Plan):
        mask = plan(mask, q, k, kv_lengths=kv_lengths)
    elif kv_lengths is not None:
        raise ValueError("kv_lengths cannot be given with a plan, which is a snapshot; give it to plan()")
    return mask._storage, mask._expression, mask._integers


def tabulated(mask: Expression | None, q: Tensor, k: Tensor) -> Expression | None:
    if mask is None or not mask._has_functions or q.dim() != 4 or k.dim() != 4:  # the core names bad shapes
        return mask
    return mask._tabulated(Grid(q.shape[0], q.shape[1], q.shape[2], k.shape[2], q.device))


def _arguments(
    expression: str, integers: Sequence[int], tensors: Sequence[Tensor] | None
) -> tuple[Any, Any, Any, Any, Any]:
    mask, kv_lengths, q_shape, k_shape, *offsets = decode(expression, integers, tensors)
    return mask, kv_lengths, _native.outline(q_shape), _native.outline(k_shape), offsets[0] if offsets else None


@functools.lru_cache(maxsize=1024)
def _layout(expression: str, integers: tuple[int, ...]) -> _C.Layout:
    return _C.lay_out(*_arguments(expression, integers, None))


def serves_any_batch(expression: str, integers: Sequence[Any]) -> bool:
    return all(type(n) is int for n in integers) and _layout(expression, tuple(integers)).batch == 1


def _empty_storage(like: Tensor, expression: str, integers: tuple[int, ...]) -> Tensor:
    return like.new_empty(_layout(expression, integers).bytes, dtype=torch.uint8)


def _fill(like: Tensor, expression: str, integers: Sequence[int], tensors: Sequence[Tensor]) -> Tensor:
    storage = _empty_storage(like, expression, tuple(integers))
    _C.fill_plan(*_arguments(expression, integers, tensors), _native.view(storage), _native.context(storage))
    return storage


def _fake_storage(like: Tensor, expression: str, integers: Sequence[Any], tensors: Sequence[Tensor]) -> Tensor:
    examples = tuple(n.node.hint if isinstance(n, torch.SymInt) else n for n in integers)
    size = None if None in examples else _layout(expression, examples).bytes
    is_known = size == 0 or not any(isinstance(n, torch.SymInt) for n in integers)  # a band needs none at any length
    return like.new_empty(size if is_known else torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)  # type: ignore[arg-type]


define_operator(
    "plan(Tensor like, str expression, SymInt[] integers, Tensor[] tensors) -> Tensor", _fill, _fake_storage
)

_pytree.register_pytree_node(
    Plan,
    lambda plan: ([plan._storage], (plan._expression, plan._integers)),
    lambda leaves, rest: Plan(next(iter(leaves)), *rest),
    flatten_with_keys_fn=lambda plan: (
        [(_pytree.GetAttrKey("_storage"), plan._storage)],
        (plan._expression, plan._integers),
    ),
)
