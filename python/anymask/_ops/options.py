"""The options that every form of attention shares, on their way from the caller to the core."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._expression import alignment_of
from .._native import is_traced, optional_tensor, real, view
from .._operator import random_seed

OPTION_TENSORS = 7
OPTIONS_SCHEMA = (
    "Tensor? bias, Tensor? alibi_slopes, Tensor? sinks, Tensor? seed, Tensor? q_scale, Tensor? k_scale, "
    "Tensor? v_scale, float? scale, float? softcap, float dropout_p, bool deterministic, bool batch_invariant, "
    "str backend"
)


class Options(NamedTuple):
    """In the order of the operators' schemas, tensors first."""

    bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    seed: Tensor | None = None
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    deterministic: bool = False
    batch_invariant: bool = False
    backend: str = "auto"

    def to_core(self, mask: _C.Mask | _C.Plan | None, kv_lengths: Tensor | None = None) -> _C.Options:
        fields: Any = self
        views = [None if x is None else view(x) for x in (kv_lengths, *fields[:OPTION_TENSORS])]
        arguments: Any = (mask, *views, *fields[OPTION_TENSORS:])
        return _C.Options(*arguments)


NO_OPTIONS = Options()


def with_scale_folded(q: Tensor, scale: Tensor) -> tuple[Tensor, float]:
    """Kernels take the scale as a number. A tensor that cannot be read as one, since that would wait for a GPU or lose
    its gradient, is multiplied into `q`."""
    if scale.numel() != 1:
        raise ValueError(f"scale has shape {list(scale.shape)}, but must be one number; multiply q by it instead")
    is_plain = scale.is_cpu and not is_traced(scale) and not (scale.requires_grad and torch.is_grad_enabled())
    if is_plain or q.dtype is torch.float8_e4m3fn:
        return q, float(scale)
    return (q.float() * scale.reshape(())).to(q.dtype), 1.0


def make_options(
    q: Tensor,
    bias: Any,
    alibi_slopes: Any,
    sinks: Any,
    scale: Any,
    softcap: Any,
    backend: Any,
    *,
    scales: tuple[Any, Any, Any] = (None, None, None),
    dropout_p: Any = 0.0,
    dropout_seed: Any = None,
    deterministic: Any = False,
    batch_invariant: Any = False,
) -> Options:
    """Checks the Python types. The core checks the rest."""
    q_scale, k_scale, v_scale = scales
    if (
        bias is alibi_slopes is sinks is scale is softcap is backend is q_scale is k_scale is v_scale is None
        and type(dropout_p) is float
        and not (dropout_p or deterministic or batch_invariant)
    ):
        return NO_OPTIONS
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}, but must be a name or None")
    dropout_p = real("dropout_p", dropout_p)
    if dropout_seed is None and 0 < dropout_p <= 1:
        dropout_seed = random_seed(q.device)
    if alignment_of(bias) is not None:
        raise TypeError("bias is a CausalBias, which holds no numbers; give it as the mask")
    return Options(
        optional_tensor("bias", bias),
        optional_tensor("alibi_slopes", alibi_slopes),
        optional_tensor("sinks", sinks),
        optional_tensor("dropout_seed", dropout_seed),
        optional_tensor("q_scale", q_scale),
        optional_tensor("k_scale", k_scale),
        optional_tensor("v_scale", v_scale),
        None if scale is None else real("scale", scale),
        None if softcap is None else real("softcap", softcap),
        dropout_p,
        bool(deterministic),
        bool(batch_invariant),
        "auto" if backend is None else backend,
    )
