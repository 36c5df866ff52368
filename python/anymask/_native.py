"""Hands PyTorch's tensors, streams and memory to the C++ core, which checks everything else about them."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _C

if TYPE_CHECKING:
    from ._C import View

_TYPE_CODES: dict[torch.dtype, int] = {getattr(torch, name): code for code, name in enumerate(_C.element_types)}
_MAX_RANK = 5


def tensor(name: str, value: Any) -> Tensor:
    """The argument, once it is known to be a tensor that the core can be told of."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a tensor")
    if value.dtype not in _TYPE_CODES:
        raise TypeError(f"{name} has type {value.dtype}, which anymask does not support")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested, but must be a plain tensor; masks.ragged serves packed sequences")
    if value.dim() > _MAX_RANK:
        raise ValueError(f"{name} has shape {list(value.shape)}, which is too many axes")
    return value


def device_or(given: torch.device | str | int | None, otherwise: torch.device | None) -> torch.device:
    """With its index filled in. If both are None, it is PyTorch's default device."""
    return torch.empty((), device=otherwise if given is None else given).device


def optional_tensor(name: str, value: Any) -> Tensor | None:
    return None if value is None else tensor(name, value)


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, (bool, Tensor)) or not (isinstance(value, (int, torch.SymInt)) or hasattr(value, "__index__")):
        raise TypeError(f"{name} is {value!r}, but must be an integer")
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # type: ignore[return-value]


def real(name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
        return float(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, but must be a number")
    return float(value)


def view(value: Tensor) -> View:
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"a tensor is on device {value.device}; move it to the CPU or a CUDA device")
    if value.is_neg():
        raise ValueError("a tensor is a negated view; call resolve_neg() on it")
    return (
        value.data_ptr(), _TYPE_CODES[value.dtype], value.get_device(), value.shape, value.stride(),
        value.storage_offset(), value.untyped_storage().nbytes(),
    )  # fmt: skip


def optional_view(value: Tensor | None) -> View | None:
    return None if value is None else view(value)


def outline(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> View:
    """A tensor without data, for the steps that need only its shape and type."""
    return 0, _TYPE_CODES[dtype], -1, tuple(map(int, shape)), (), 0, 0


def _allocate(size: int, device: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


_context = functools.lru_cache(maxsize=64)(_C.Context)


def context(like: Tensor) -> _C.Context:
    """The current stream of a tensor's GPU, or PyTorch's number of threads."""
    if like.is_cuda:
        return _context(torch._C._cuda_getCurrentRawStream(like.get_device()), 1, _allocate)
    return _context(0, torch.get_num_threads(), None)


def is_traced(value: Tensor) -> bool:
    """Whether PyTorch has to see this call as an operator, rather than let it go straight to the core."""
    return (
        torch.compiler.is_compiling()
        or type(value) is not Tensor
        or value.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
    )
