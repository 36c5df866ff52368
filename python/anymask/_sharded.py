"""Runs a call on this rank's shards of DTensors. Batch entries and heads are independent, so no data need move."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from ._expression import Expression, as_expression, is_block_mask
from ._operator import random_seed


class Axes(NamedTuple):
    """Counted from the end, as in broadcasting."""

    batch: int | None
    heads: int | None


_OF_TOKENS = Axes(-4, -3)
# Of every tensor that a call takes, by its name. Any other has the axes of `q`.
AXES = {
    **dict.fromkeys(("lse", "d_lse"), Axes(-3, -2)),
    **dict.fromkeys(("alibi_slopes", "q_scale", "k_scale", "v_scale"), Axes(-2, -1)),
    **dict.fromkeys(("seed", "dropout_seed", "scale"), Axes(None, None)),
    "sinks": Axes(None, -1),
    "kv_lengths": Axes(-1, None),
}


def axes_of(name: str) -> Axes:
    return AXES.get(name, _OF_TOKENS)


def is_sharded(x: Tensor) -> bool:
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def on_local_shards(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Calls a function whose first two arguments are queries and keys. A plain tensor counts as replicated."""
    layout = _Layout(*list(arguments.values())[:2])
    if arguments.get("out") is not None and "d_out" not in arguments:
        raise ValueError("out cannot be given with DTensors; leave it out")
    if arguments.get("dropout_p"):  # ranks that have the same generator must not drop the same weights
        seed = arguments.get("dropout_seed")
        arguments["dropout_seed"] = (random_seed(layout.q.device) if seed is None else seed) + layout.shard_number()
    local = {name: layout.local(name, x) for name, x in arguments.items()}
    return _pytree.tree_map_only(Tensor, layout.sharded, function(**local), lambda x: hasattr(x, "_storage"))


class _Layout:
    """What each dim of the mesh divides: the batch (0), the heads (1), or nothing. It follows `q` where it can."""

    def __init__(self, q: Any, k: Tensor) -> None:
        from torch.distributed import tensor as dtensor  # it is slow to import, and some builds lack it

        self.dtensor, self.q, self.mesh = dtensor, q, q.device_mesh
        self.sizes, self.kv_heads = (1, 1, *q.shape)[-4:-2], (1, *k.shape)[-3]
        self.divides: list[int | None] = []
        for placement in q.placements:
            axis = placement.dim % q.dim() - q.dim() if type(placement) is dtensor.Shard else None
            self.divides.append(_OF_TOKENS.index(axis) if axis in _OF_TOKENS else None)
        # Each query head must stay with its key head. An axis of size 1 could not be told from one that broadcasts.
        splits_groups = self.kv_heads not in (1, self.sizes[1]) and self.kv_heads % self._ranks(1) != 0
        for which, size in enumerate(self.sizes):
            if size == 1 or (which == 1 and splits_groups):
                self.divides = [None if own == which else own for own in self.divides]

    def shard_number(self) -> int:
        """The same for ranks that compute the same."""
        number = 0
        for dim, which in enumerate(self.divides):
            if which is not None:
                number = number * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
        return number

    def local(self, name: str, x: Any) -> Any:
        x = as_expression(x) if is_block_mask(x) else x
        if isinstance(x, Expression):
            return x._fold(self._local_call)
        return self._local_tensor(x, Axes(0, 1) if name == "mask" else axes_of(name)) if isinstance(x, Tensor) else x

    def sharded(self, local: Tensor) -> Tensor:
        """Of a result, which has the leading axes of `q`, or as many heads as `k`."""
        shape, first = list(local.shape), self.q.dim() - 4
        for which in set(self.divides) - {None}:
            assert which is not None
            shape[first + which] = self.sizes[which]
        placements = [self.dtensor.Replicate() if n is None else self.dtensor.Shard(first + n) for n in self.divides]
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return self.dtensor.DTensor.from_local(
            local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
        )

    def _ranks(self, which: int) -> int:
        return math.prod(self.mesh.size(dim) for dim, own in enumerate(self.divides) if own == which)

    def _local_tensor(self, x: Any, axes: Axes) -> Any:
        placements, of_gradient = [], []
        for which in self.divides:
            axis = None if which is None else axes[which]
            has_axis = axis is not None and -x.dim() <= axis < x.dim() and x.shape[axis] != 1
            placements.append(self.dtensor.Shard(axis % x.dim()) if has_axis else self.dtensor.Replicate())
            of_gradient.append(placements[-1] if has_axis or which is None else self.dtensor.Partial())
        if not is_sharded(x):
            x = self.dtensor.DTensor.from_local(x, self.mesh, [self.dtensor.Replicate()] * self.mesh.ndim)
        return x.redistribute(self.mesh, placements).to_local(grad_placements=of_gradient)

    def _local_call(self, call: Expression, arguments: list[Any]) -> Expression:
        if call._kind == "from_function":
            function = arguments[0]
            entries, heads = (
                self._local_tensor(torch.arange(size, device=self.q.device), Axes(*axes))
                for size, axes in zip(self.sizes, ((0, None), (None, 0)), strict=True)
            )
            return Expression(call._kind, lambda b, h, i, j: function(entries[b[None]][0], heads[h[None]][0], i, j))
        for n, x in enumerate(arguments):
            if isinstance(x, Tensor):
                axes = Axes(0 if call._has_batch_axis(n) else None, 1 if x.dim() == 4 else None)
                arguments[n] = self._local_tensor(x, axes)
        return Expression(call._kind, *arguments)
