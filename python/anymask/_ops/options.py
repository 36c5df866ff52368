"""The options that every form of attention shares, on their way from the caller to the core."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._expression import alignment_of
from .._native import integer, is_traced, optional_tensor, real, view
from .._operator import Rule, random_seed

# The schemas of released operators never change. So each has a twin, `<name>_extended`, with the later options too.
FIRST_OPTIONS = 13
_FIRST_SCHEMA = (
    "Tensor? bias, Tensor? alibi_slopes, Tensor? sinks, Tensor? seed, Tensor? q_scale, Tensor? k_scale, "
    "Tensor? v_scale, float? scale, float? softcap, float dropout_p, bool deterministic, bool batch_invariant, "
    "str backend"
)
_LATER_SCHEMA = (
    "Tensor? relative_bias, SymInt? relative_origin, Tensor? q_positions, Tensor? kv_positions, bool fp8_probs, "
    "bool return_max_score"
)
OPTION_TENSORS = [field.split()[1] for field in f"{_FIRST_SCHEMA}, {_LATER_SCHEMA}".split(", ") if "Tensor" in field]


class Options(NamedTuple):
    """In the order of the operators' schemas."""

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
    relative_bias: Tensor | None = None
    relative_origin: int | None = None
    q_positions: Tensor | None = None  # only a shard has these two
    kv_positions: Tensor | None = None
    fp8_probs: bool = False
    return_max_score: bool = False

    def operands(self) -> tuple[Any, ...]:
        """As an operator takes them: without the later ones, unless any is given."""
        is_extended = self.relative_bias is not None or self.relative_origin is not None or self.q_positions is not None
        return self if is_extended or self.fp8_probs or self.return_max_score else self[:FIRST_OPTIONS]

    def to_core(self, q: Tensor, mask: _C.Mask | _C.Plan | None, kv_lengths: Tensor | None = None) -> _C.Options:
        fields: Any = (kv_lengths, *self[:-1])
        arguments: Any = [view(x) if isinstance(x, Tensor) else x for x in fields]
        return _C.Options(mask, *arguments, allows_tf32(q))  # type: ignore[call-overload,no-any-return]


def allows_tf32(q: Tensor) -> bool:
    return q.dtype is torch.float32 and q.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


def define_twins(
    define: Callable[[str, int], Rule], name: str, arguments: str, results: str, more: str = "", later: str = ""
) -> Rule:
    """Defines an operator that ends in the options, and its twin, which may have `more` results and `later` arguments.

    `define` takes a schema and its number of options. This gives a function that calls whichever fits its arguments.
    """
    first = define(f"{name}({arguments}, {_FIRST_SCHEMA}) -> {results}", FIRST_OPTIONS)
    results = f"{results[:-1]}, {more})" if more else results
    twin = define(
        f"{name}_extended({arguments}, {_FIRST_SCHEMA}, {_LATER_SCHEMA}{later}) -> {results}", len(Options._fields)
    )
    count = arguments.count(",") + 1 + FIRST_OPTIONS
    return lambda *given: (first if len(given) == count else twin)(*given)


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
    relative: tuple[Any, Any] = (None, None),
    fp8_probs: Any = False,
    return_max_score: Any = False,
) -> Options:
    """Checks the Python types. The core checks the rest."""
    (q_scale, k_scale, v_scale), (relative_bias, relative_origin) = scales, relative
    if (
        bias is alibi_slopes is sinks is scale is softcap is backend is q_scale is k_scale is v_scale is None
        and relative_bias is relative_origin is None
        and type(dropout_p) is float
        and not (dropout_p or deterministic or batch_invariant or fp8_probs or return_max_score)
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
        optional_tensor("relative_bias", relative_bias),
        None if relative_origin is None else integer("relative_origin", relative_origin),
        fp8_probs=bool(fp8_probs),
        return_max_score=bool(return_max_score),
    )
