"""Fused attention in which any mask runs at the speed of the built-in ones."""

from . import _C, formats, masks, token_drop
from . import diffusers as diffusers  # these three stay out of `import *`, where they would hide other modules
from . import distributed as distributed
from . import transformers as transformers
from ._backends import BackendStatus, backends
from ._compat.sdpa import scaled_dot_product_attention
from ._mask import Mask
from ._ops import flops as _flops  # noqa: F401  (it registers formulas)
from ._ops.attention import attention, attention_backward
from ._ops.explain import Explanation, explain
from ._ops.merge import merge
from ._ops.paged_cache import CsrPages, append_to_cache
from ._ops.prepared import prepare
from ._ops.serving import paged_attention, plan_paged
from ._ops.weights import index_weights, key_weights
from ._picture import Picture
from ._plan import Plan, PlanStats, plan

__version__: str = _C.version
__all__ = [
    "BackendStatus",
    "CsrPages",
    "Explanation",
    "Mask",
    "Picture",
    "Plan",
    "PlanStats",
    "append_to_cache",
    "attention",
    "attention_backward",
    "backends",
    "explain",
    "formats",
    "index_weights",
    "key_weights",
    "masks",
    "merge",
    "paged_attention",
    "plan",
    "plan_paged",
    "prepare",
    "scaled_dot_product_attention",
    "token_drop",
]
