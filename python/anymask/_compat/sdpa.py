"""PyTorch's `scaled_dot_product_attention`, and the tensor masks that it shares with the transformers adapter."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import masks
from .._expression import alignment_of
from .._mask import Mask
from .._native import is_traced, optional_tensor, tensor
from .._ops.attention import attention
from .._ops.jagged import is_jagged
from .._plan import Plan, plan
from .._sharded import is_sharded, on_local_shards

_FEW_QUERIES = 64


def joined(mask: Mask | Plan | None, other: Mask, name: str) -> Mask:
    if isinstance(mask, Plan):
        raise ValueError(f"the mask is a plan, to which {name} cannot be joined; give the mask itself")
    return other if mask is None else mask & other


class TensorMask(NamedTuple):
    """The plans of a boolean or additive mask of rank 4.

    Most additive masks only hide pairs, and then need no bias, which is several times faster. Nothing may wait for a
    GPU to say whether this one does, so there are two plans, of which the GPU leaves one empty.
    """

    plain: Plan | None
    biased: Plan | None

    @staticmethod
    def of(given: Tensor, q: Tensor, k: Tensor, more: Mask | Plan | None = None) -> "TensorMask":
        def planned(mask: Mask) -> Plan:
            return plan(joined(more, mask, "a tensor mask"), q, k)

        if not given.is_floating_point():
            return TensorMask(planned(masks.dense(given)), None)
        values = given.detach()[tuple(slice(1 if stride == 0 else None) for stride in given.stride())]
        hidden = values <= torch.finfo(values.dtype).min
        visible = ~masks.dense(hidden)
        if given.requires_grad or statically_known_true(q.shape[2] <= _FEW_QUERIES):
            return TensorMask(None, planned(visible))
        only_hides = values.count_nonzero() == hidden.count_nonzero()
        if given.is_cpu and not is_traced(given):
            return TensorMask(planned(visible), None) if only_hides else TensorMask(None, planned(visible))
        keys = only_hides[None] * k.shape[2]
        return TensorMask(planned(visible & masks.prefix(keys)), planned(visible & masks.prefix(k.shape[2] - keys)))

    def attend(
        self, given: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None,
        run: Callable[..., Any] = attention, **options: Any,
    ) -> Tensor:  # fmt: skip
        parts: list[Tensor] = []
        if self.plain is not None:
            parts.append(run(q, k, v, self.plain, bias=bias, **options))
        if self.biased is not None:
            parts.append(run(q, k, v, self.biased, bias=given if bias is None else given + bias, **options))
        return parts[0] if len(parts) == 1 else parts[0] + parts[1]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, on tensors `[..., heads, length, dim]`.

    `is_causal` is aligned to the top left. `attn_mask` is boolean or additive, and the tiles that it hides are skipped.
    """
    return masked_sdpa(None, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def masked_sdpa(
    mask: Mask | Plan | None, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, scale: float | Tensor | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """The same, with a mask that applies as well."""
    options = {"dropout_p": dropout_p, "scale": scale}
    if is_causal:
        mask = joined(mask, masks.causal("top_left"), "is_causal")
    if (alignment := alignment_of(attn_mask)) is not None:
        mask = joined(mask, masks.causal(alignment), "attn_mask")
        _check_causal_bias(attn_mask, query, key)
        attn_mask = None
    if is_jagged(query):
        if attn_mask is not None:
            raise ValueError("attn_mask cannot be given with jagged tensors; pad them")
        return attention(query, key, value, mask, **options)  # type: ignore[call-overload,no-any-return]
    attend: Any = partial(on_local_shards, _attend) if is_sharded(query) else _attend
    out: Tensor = attend(
        query=query, key=key, value=value, attn_mask=attn_mask, mask=mask, enable_gqa=enable_gqa, **options
    )
    return out


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, mask: Mask | Plan | None, enable_gqa: bool,
    **options: Any,
) -> Tensor:  # fmt: skip
    inputs = {"query": query, "key": key, "value": value}
    for name, x in inputs.items():
        if not isinstance(x, Tensor) or x.is_nested:
            tensor(name, x)
        if x.dim() < 2:
            raise ValueError(f"{name} has shape {list(x.shape)}, but must be [..., length, dim]")
    rank = max(x.dim() for x in inputs.values())
    q, k, v = (_with_rank(x, max(rank, 4)) for x in inputs.values())
    if not enable_gqa or q.shape[-3] == 1:
        heads = _common("heads", inputs, [x.shape[-3:-2] for x in (q, k, v)], "; set enable_gqa for grouped heads")
        q = q.expand(*q.shape[:-3], *heads, -1, -1)
    if k.shape[-3] != v.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    batch = _common("leading dims", inputs, [x.shape[:-3] for x in (q, k, v)])
    q, k, v = (_flatten(x, batch) for x in (q, k, v))

    if attn_mask is None:
        out: Tensor = attention(q, k, v, mask, return_lse=False, **options)
    else:
        given = _checked_mask(attn_mask, rank, batch, (*q.shape[1:3], k.shape[2]))
        out = TensorMask.of(given, q, k, mask).attend(given, q, k, v, **options)
    return out.view((*batch, *out.shape[1:])[-rank:])


def _check_causal_bias(bias: Any, query: Tensor, key: Tensor) -> None:
    if is_jagged(query) or min(tensor("query", query).dim(), tensor("key", key).dim()) < 2:
        return
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but there are {query.shape[-2]} "
            f"and {key.shape[-2]}; make it for these lengths"
        )


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.dim() == rank else x[(None,) * (rank - x.dim())]


def _flatten(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    return x if x.dim() == 4 and x.shape[:1] == batch else x.expand(*batch, -1, -1, -1).flatten(0, -4)


def _common(what: str, given: dict[str, Tensor], shapes: list[torch.Size], hint: str = "") -> tuple[int, ...]:
    if shapes[0] == shapes[1] == shapes[2]:
        return tuple(shapes[0])
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        sizes = ", ".join(f"{name} has shape {list(x.shape)}" for name, x in given.items())
        raise ValueError(f"{sizes}, whose {what} do not broadcast{hint}") from None


def _checked_mask(mask: Tensor, rank: int, batch: tuple[int, ...], rest: tuple[int, ...]) -> Tensor:
    if not isinstance(mask, Tensor):
        optional_tensor("attn_mask", mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask has type {mask.dtype}, but must be boolean or floating")
    shape = (*batch, *rest)[-rank:]
    if mask.dim() > rank or any(n != 1 and n != full for n, full in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"attn_mask has shape {list(mask.shape)}, which does not broadcast to {list(shape)}")
    mask = _with_rank(mask, len(batch) + 3)
    return mask.flatten(0, -4) if all(n == 1 for n in mask.shape[:-3]) else _flatten(mask, batch)
