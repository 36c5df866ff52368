"""Fused attention in which any mask runs at the speed of the built-in ones."""

from . import _C, formats, masks, token_drop
from ._attention import attention, attention_backward
from ._backends import BackendStatus, backends
from ._mask import Mask
from ._merge import merge
from ._picture import Picture
from ._plan import Plan, PlanStats, plan

__version__: str = _C.version
__all__ = [
    "BackendStatus",
    "Mask",
    "Picture",
    "Plan",
    "PlanStats",
    "attention",
    "attention_backward",
    "backends",
    "formats",
    "masks",
    "merge",
    "plan",
    "token_drop",
]
