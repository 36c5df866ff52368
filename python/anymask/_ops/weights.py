"""Sums of the attention weights, which are recomputed from the LSE and never held in memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._encoding import shapes_of
from .._native import context, is_traced, tensor, view
from .._operator import define_operator
from .._plan import PLAN_SCHEMA, AnyMask, Plan, plan_arguments
from .attention import autocast
from .options import Options, define_twins, make_options, with_scale_folded


def key_weights(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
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
    backend: str | None = None,
) -> Tensor:
    """Each key's sum of attention weights over all queries, float32 `[B, H, Lk]`. It has no gradient.

    `lse`, the mask and the options are those of the `attention` call. The weights are never held in memory.
    """
    relative = relative_bias, relative_origin
    return _key_weights(q, k, lse, mask, kv_lengths, scale, bias, alibi_slopes, softcap, sinks, backend, relative)


def index_weights(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    mask: AnyMask,
    *,
    kv_lengths: Tensor | None = None,
    scale: float | Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    relative_bias: Tensor | None = None,
    relative_origin: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """For a mask with one `indices`: each entry's sum of attention weights, float32 in the shape of `chosen`.

    That is over the pairs that the entry lists, and the heads that share its list. It is what an indexer is trained to
    predict, and has no gradient. An ignored entry gets 0, and so do all but the first of several equal entries. `lse`,
    the mask and the options are those of the `attention` call.
    """
    relative = relative_bias, relative_origin
    return _index_weights(q, k, lse, mask, kv_lengths, scale, bias, alibi_slopes, softcap, sinks, backend, relative)


def _define(name: str, shape_of: Callable[..., Sequence[int]]) -> Callable[..., Tensor]:
    """Makes the operator for a function of the core, and gives the call that prepares its arguments."""

    def empty(q: Tensor, k: Tensor, lse: Tensor, storage: Tensor, *rest: Any) -> Tensor:
        return q.new_empty(shape_of(q, k, *rest[:2]), dtype=torch.float32)

    def run(
        q: Tensor, k: Tensor, lse: Tensor, storage: Tensor, expression: str, integers: Sequence[int], *rest: Any
    ) -> Tensor:
        sums = empty(q, k, lse, storage, expression, integers)
        options = Options(*rest).to_core(q, Plan(storage, expression, tuple(integers))._to_core())
        getattr(_C, name)(view(q), view(k), view(lse), view(sums), options, context(q))
        return sums

    arguments = f"Tensor q, Tensor k, Tensor lse, {PLAN_SCHEMA}"
    operator = define_twins(lambda schema, _: define_operator(schema, run, empty), name, arguments, "Tensor")

    def call(q: Tensor, k: Tensor, lse: Tensor, mask: AnyMask, kv_lengths: Any, scale: Any, *rest: Any) -> Tensor:
        bias, alibi_slopes, softcap, sinks, backend, relative = rest
        q, k, lse = autocast(tensor("q", q).detach()), autocast(tensor("k", k).detach()), tensor("lse", lse).detach()
        if isinstance(scale, Tensor):
            q, scale = with_scale_folded(q, scale.detach())
        options = make_options(q, bias, alibi_slopes, sinks, scale, softcap, backend, relative=relative)
        with torch.no_grad():
            sums: Tensor = (operator if is_traced(q) else run)(
                q, k, lse, *plan_arguments(mask, q, k, kv_lengths), *options.operands()
            )
        return sums

    return call


def _shape_of_chosen(q: Tensor, k: Tensor, expression: str, integers: Sequence[int]) -> Sequence[int]:
    shapes = shapes_of("indices", expression, integers)
    if len(shapes) != 1:
        raise ValueError(f"mask has {len(shapes)} indices, but index_weights needs one")
    return shapes[0]


_key_weights = _define("key_weights", lambda q, k, *_: (*q.shape[:2], *k.shape[2:3]))
_index_weights = _define("index_weights", _shape_of_chosen)
