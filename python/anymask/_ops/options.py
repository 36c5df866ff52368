"""The options that every form of attention shares, on their way from the caller to the core."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._native import optional_tensor, optional_view, real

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
        return _C.Options(
            mask,
            optional_view(kv_lengths),
            optional_view(self.bias),
            optional_view(self.alibi_slopes),
            optional_view(self.sinks),
            optional_view(self.seed),
            optional_view(self.q_scale),
            optional_view(self.k_scale),
            optional_view(self.v_scale),
            self.scale,
            self.softcap,
            self.dropout_p,
            self.deterministic,
            self.batch_invariant,
            self.backend,
        )


NO_OPTIONS = Options()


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
    return Options(
        optional_tensor("bias", bias),
        optional_tensor("alibi_slopes", alibi_slopes),
        optional_tensor("sinks", sinks),
        # Drawn on the device, so that each replay of a graph draws again.
        torch.randint(1 << 62, (), device=q.device) if 0 < dropout_p <= 1 else None,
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
