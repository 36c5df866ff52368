"""FlashAttention 2's package: `from anymask.flash_attn import ...` in place of `from flash_attn import ...`."""

from . import _install
from .flash_attn_interface import _flash_attn_backward as _flash_attn_backward
from .flash_attn_interface import _flash_attn_forward as _flash_attn_forward
from .flash_attn_interface import _flash_attn_varlen_backward as _flash_attn_varlen_backward
from .flash_attn_interface import _flash_attn_varlen_forward as _flash_attn_varlen_forward
from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.3"  # the release whose arguments these are; callers choose theirs by it
__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def install() -> None:
    """Makes `import flash_attn` and `import flash_attn_interface` find anymask's, in this process.

    It is for code that cannot be edited, and raises `RuntimeError` if FlashAttention itself has been imported.
    """
    _install.install(__version__)
