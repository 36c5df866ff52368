"""The mask function. A model calls it once in each forward pass for each kind of layer, so that is when it plans."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from transformers import masking_utils

from .._functions import Predicate
from .._mask import Mask
from .._plan import Plan, plan
from ._translate import places_of, translate


class PlannedMask(Tensor):
    """A plan that passes for the additive `[B, 1, Lq, Lk]` mask of eager attention, which transformers expects.

    It has no elements of its own. A model that computes with it is given the real thing, so its result stays right.
    """

    mask: Mask
    planned: Plan
    _dense: Tensor | None

    @staticmethod
    def of(mask: Mask, shape: tuple[int, int, int, int], dtype: torch.dtype, device: Any) -> "PlannedMask":
        stand_in = torch.empty((), dtype=dtype, device=device).expand(shape)
        self = stand_in.as_subclass(PlannedMask)
        self.mask, self.planned, self._dense = mask, plan(mask, stand_in, stand_in.mT), None
        return self

    def dense(self) -> Tensor:
        if self._dense is None:
            visible = self.mask.to_dense(*self.shape, device=self.device)
            self._dense = torch.zeros_like(visible, dtype=self.dtype).masked_fill_(
                ~visible, torch.finfo(self.dtype).min
            )
        return self._dense

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in _ABOUT_THE_TENSOR or getattr(function, "__self__", None) in _PROPERTIES:
                return function(*args, **(kwargs or {}))
            if function in (Tensor.contiguous, Tensor.detach):
                return args[0]
            if function in _CONVERSIONS and isinstance(args[0], PlannedMask) and args[0]._dense is None:
                converted = args[0]._converted(function, args[1:], kwargs or {})
                if converted is not None:
                    return converted
            args, kwargs = _pytree.tree_map_only(PlannedMask, PlannedMask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _converted(self, function: Callable[..., Tensor], args: Any, kwargs: Any) -> "PlannedMask | None":
        """The mask in another floating type or on another device, as FSDP asks for before each layer."""
        probe = function(torch.empty(0, dtype=self.dtype, device=self.device), *args, **kwargs)
        if not probe.is_floating_point():
            return None
        if (probe.dtype, probe.device) == (self.dtype, self.device):
            return self
        result = probe.new_empty(()).expand(self.shape).as_subclass(PlannedMask)
        result.mask = self.mask if probe.device == self.device else self.mask.to(probe.device)
        result.planned, result._dense = self.planned.to(probe.device), None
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


@torch.compiler.disable  # type: ignore[misc]
def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Predicate = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **hints: Any,
) -> Tensor:
    if attention_mask is not None:
        valid = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        mask_function = masking_utils.and_masks(mask_function, masking_utils.padding_mask_function(valid))
    mask = translate(mask_function, places_of(q_length, kv_length, q_offset, kv_offset, device))
    result = PlannedMask.of(mask, (batch_size, 1, q_length, kv_length), dtype, device)
    # `generate` compiles the steps over a static cache. One row is small, and a plain tensor is what a graph can take.
    return result.dense() if q_length == 1 and isinstance(q_offset, Tensor) else result
