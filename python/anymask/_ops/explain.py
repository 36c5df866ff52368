"""Which kernel a call would get, and how much of its work would be wasted."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._expression import as_expression
from .._native import context, optional_tensor, tensor, view
from .._plan import AnyMask, Plan, tabulated
from .attention import autocast
from .options import make_options


@dataclass(frozen=True, repr=False)
class Explanation:
    """It prints as a few lines."""

    backend: str
    variant: str  # the forward kernel's name, or "" if there are no pairs
    backward_variant: str  # "" for FP8, which has no gradients
    tiles_visited: int  # the 64 x 64 tiles that the forward kernel computes, over all batch entries and heads
    tiles: int  # all that there are
    visible_share: float  # of the pairs that it computes
    plan_bytes: int
    copied: list[str]  # the inputs that go through a copy
    advice: list[str]  # what would be faster
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        return self._text


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: AnyMask = None,
    *,
    kv_lengths: Tensor | None = None,
    scale: float | Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    relative_origin: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    fp8_probs: bool = False,
    return_lse: bool = False,
    return_max_score: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    dropout_seed: Tensor | None = None,
) -> Explanation:
    """What `attention` would do with the same arguments. It plans the mask and waits for the GPU, but runs no
    attention, and leaves PyTorch's random generator as it was."""
    given = {"q": tensor("q", q), "k": tensor("k", k), "v": tensor("v", v)}
    cast = {name: autocast(x.detach()) for name, x in given.items()}
    q, k, v = cast.values()
    scale = scale.detach() if isinstance(scale, Tensor) else scale
    with torch.random.fork_rng([q.device] if q.is_cuda else []):
        options = make_options(
            q, bias, alibi_slopes, sinks, scale, softcap, backend,
            scales=(q_scale, k_scale, v_scale), dropout_p=dropout_p, dropout_seed=dropout_seed,
            deterministic=deterministic, batch_invariant=batch_invariant, relative=(relative_bias, relative_origin),
            fp8_probs=fp8_probs,
        )  # fmt: skip
    optional_tensor("out", out)
    known: Any = mask if isinstance(mask, Plan) else tabulated(as_expression(mask), q, k)
    core = options.to_core(q, None if known is None else known._to_core(), optional_tensor("kv_lengths", kv_lengths))
    recast = [name for name in given if cast[name].dtype != given[name].dtype]
    return Explanation(*_C.explain(view(q), view(k), view(v), recast, core, context(q)))


Explanation.__module__ = "anymask"  # the name that pickles hold
