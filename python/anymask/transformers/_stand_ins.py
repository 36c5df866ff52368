"""Plans that pass for the additive `[B, 1, Lq, Lk]` mask of eager attention, which transformers expects.

They have no elements of their own. A model that computes with one is given the real thing, so its result stays right.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from .._mask import Mask
from .._plan import Plan
from ..distributed import Shard

UNKNOWN_SHAPE = torch.Size((0, 1, 0, 0))


class ModelMask:
    """The stand-in while a model is compiled or exported, since neither can trace the making of a tensor subclass."""

    ndim = 4

    def __init__(
        self,
        mask: Mask | None,
        planned: Plan | Shard | None,
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """A user's mask has no plan yet, since only a layer knows its heads; and a user's plan has no mask."""
        self.mask, self.planned, self.shape, self.dtype, self.device = mask, planned, shape, dtype, device
        self.spelled_out: Tensor | None = None

    def dense(self) -> Tensor:
        if self.mask is None:
            kind = type(self.planned).__name__
            raise ValueError(f"attention_mask is a {kind}, but this model computes with its elements; give a Mask")
        if self.shape == UNKNOWN_SHAPE:
            raise ValueError("attention_mask is a Mask, but this model computes with it; give mask.to_dense(...)")
        if self.spelled_out is None:
            # A tensor that is made in inference mode does not count its edits.
            with contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):
                zero = torch.zeros((), dtype=self.dtype, device=self.device)
                visible = self.mask.to_dense(*self.shape, device=self.device)
                self.spelled_out = torch.where(visible, zero, torch.finfo(self.dtype).min)
        return self.spelled_out

    def is_unedited(self) -> bool:
        """Whether the plan still holds, or the model may have written to the elements."""
        return self.spelled_out is None or (not torch.compiler.is_compiling() and self.spelled_out._version == 0)

    def converted(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> ModelMask | None:
        """The mask in another floating type or on another device, as FSDP asks for before each layer."""
        probe = function(torch.empty(0, dtype=self.dtype, device=self.device), *args, **kwargs)
        if not probe.is_floating_point() or not self.is_unedited():
            return None
        if (probe.dtype, probe.device) == (self.dtype, self.device):
            return self
        mask, planned = self.mask, self.planned
        if probe.device != self.device:
            mask = None if mask is None else mask.to(probe.device)
            planned = planned.to(probe.device) if isinstance(planned, Plan) else planned
        return ModelMask(mask, planned, self.shape, probe.dtype, probe.device)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        converted = self.converted(Tensor.to, *args, **kwargs)
        return self.dense().to(*args, **kwargs) if converted is None else converted

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _pytree.tree_map_only(ModelMask, ModelMask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def _define_operators() -> None:
    def forward(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *args: function(self.dense(), *args)

    def reflected(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, other: function(other, self.dense())

    for name in ("add", "sub", "mul", "truediv", "neg", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem"):
        setattr(ModelMask, f"__{name}__", forward(getattr(operator, name)))
    for name in ("add", "sub", "mul"):
        setattr(ModelMask, f"__r{name}__", reflected(getattr(operator, name)))


_define_operators()


class PlannedMask(Tensor):
    """The stand-in at all other times, which is a tensor to whoever asks."""

    behind: ModelMask

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in _ABOUT_THE_TENSOR or getattr(function, "__self__", None) in _PROPERTIES:
                return function(*args, **(kwargs or {}))
            if function in (Tensor.contiguous, Tensor.detach):
                return args[0]
            if function in _CONVERSIONS and isinstance(args[0], PlannedMask):
                converted = args[0].behind.converted(function, *args[1:], **(kwargs or {}))
                if converted is not None:
                    return args[0] if converted is args[0].behind else stand_in(converted)
            args, kwargs = _pytree.tree_map_only(PlannedMask, lambda x: x.behind.dense(), (args, kwargs or {}))
        return function(*args, **kwargs)


def stand_in(mask: ModelMask) -> Any:
    if torch.compiler.is_compiling():
        return mask
    result = torch.empty((), dtype=mask.dtype, device=mask.device).expand(mask.shape).as_subclass(PlannedMask)
    result.behind = mask
    return result


_CONVERSIONS = (
    *(Tensor.to, Tensor.type_as, Tensor.cuda, Tensor.cpu),
    *(Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.double),
)
_ABOUT_THE_TENSOR = (
    Tensor.dim,
    Tensor.size,
    Tensor.stride,
    Tensor.storage_offset,
    Tensor.numel,
    Tensor.is_floating_point,
    Tensor.is_complex,
    Tensor.element_size,
    Tensor.get_device,
    torch.is_floating_point,
    torch.is_complex,
    torch.numel,
)
_PROPERTIES = [
    getattr(Tensor, name)
    for name in (
        "shape",
        "ndim",
        "dtype",
        "device",
        "layout",
        "requires_grad",
        "grad_fn",
        "is_cuda",
        "is_cpu",
        "is_meta",
        "is_leaf",
        "is_nested",
        "is_sparse",
    )
]
