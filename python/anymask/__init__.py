"""Fused attention in which any mask runs at the speed of the built-in ones."""

from . import _C, distributed, formats, masks, token_drop, transformers
from ._attention import attention, attention_backward
from ._backends import BackendStatus, backends
from ._mask import Mask
from ._merge import merge
from ._picture import Picture
from ._plan import Plan, PlanStats, plan
from ._sdpa import scaled_dot_product_attention
from ._serving import append_to_cache, key_weights, paged_attention

__version__: str = _C.version
__all__ = [
    "BackendStatus",
    "Mask",
    "Picture",
    "Plan",
    "PlanStats",
    "append_to_cache",
    "attention",
    "attention_backward",
    "backends",
    "distributed",
    "formats",
    "key_weights",
    "masks",
    "merge",
    "paged_attention",
    "plan",
    "scaled_dot_product_attention",
    "token_drop",
    "transformers",
]
