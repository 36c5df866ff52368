"""Lets the layers of a forward pass share a plan that only a layer can make."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")


class _Kept(NamedTuple):
    value: Any
    versions: list[int]
    users: set[int]


_KEPT = WeakIdKeyDictionary()


def once_per_pass(source: Any, module: nn.Module, variant: Any, make: Callable[[], T]) -> T:
    """What `make` gave an earlier layer for this source and variant. A layer that comes again begins another pass."""
    if torch.compiler.is_compiling():
        return make()
    # An edited tensor is planned again, also for another model's layers.
    versions = [x._version for x in _pytree.tree_leaves(source) if isinstance(x, Tensor) and not x.is_inference()]
    by_variant = _KEPT.setdefault(source, {})
    if any(id(module) in kept.users or kept.versions != versions for kept in by_variant.values()):
        by_variant.clear()
    if variant not in by_variant:
        by_variant[variant] = _Kept(make(), versions, set())
    kept = by_variant[variant]
    kept.users.add(id(module))
    value: T = kept.value
    return value
