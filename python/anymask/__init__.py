"""Fused attention in which any mask runs at the speed of the built-in ones."""

from . import _C, masks
from ._attention import attention, attention_backward
from ._backends import BackendStatus, backends
from ._mask import Mask
from ._merge import merge
from ._plan import Plan, plan

__version__: str = _C.version
__all__ = ["BackendStatus", "Mask", "Plan", "attention", "attention_backward", "backends", "masks", "merge", "plan"]
