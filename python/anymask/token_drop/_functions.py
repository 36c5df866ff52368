from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _C
from .._native import context, integer, tensor, view
from .._operator import Rule, define_operator, random_seed, refuse_second_derivatives

if TYPE_CHECKING:
    from .._C import View

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ops = torch.ops.anymask


def sample(
    layers: int,
    batch: int,
    length: int,
    keep: int,
    *,
    device: torch.device | str | int,
    generator: torch.Generator | None = None,
) -> Tensor:
    """int64 `[layers, batch, keep]`: uniform subsets of `length` tokens, ascending."""
    for name, size in (("layers", layers), ("batch", batch), ("length", length), ("keep", keep)):
        if integer(name, size) < 0:
            raise ValueError(f"{name} is {size}, but must not be negative")
    seed = random_seed(device if generator is None else generator.device, generator)
    kept: Tensor = _ops.sample_tokens(seed.to(device), layers, batch, length, keep)
    return kept


def gather(x: Tensor, kept: Tensor, batch_first: bool = True) -> Tensor:
    """The rows `kept[b, :]` of `x`, which is `[batch, length, ...]`, or else `[length, batch, ...]`."""
    rows = _as_rows("x", x, batch_first)
    return _like(_gather(rows, tensor("kept", kept)), x, batch_first)


def scatter(x: Tensor, part: Tensor, kept: Tensor, batch_first: bool = True) -> Tensor:
    """A new `x` with the rows `kept[b, :]` replaced by `part`. Of a token's repeats, the last counts."""
    rows, new_rows = _as_rows("x", x, batch_first), _as_rows("part", part, batch_first)
    if part.shape[2:] != x.shape[2:]:
        raise ValueError(f"part has shape {list(part.shape)}, but its rows must be like those of x, {list(x.shape)}")
    if part.dtype != x.dtype:
        raise TypeError(f"part has type {part.dtype}, but must have the type of x, {x.dtype}")
    return _like(_scatter(rows, new_rows, tensor("kept", kept)), x, batch_first)


def crop_mask(mask: Tensor, keep: int) -> Tensor:
    """A copy of the top-left `keep x keep` corner of `[B, H, L, L]`.

    That is the mask among the kept tokens only if it is purely causal: not with padding, packing or a window.
    """
    _check_dense(mask)
    if not 0 <= integer("keep", keep) <= mask.shape[2]:
        raise ValueError(f"keep is {keep}, but must be from 0 to the mask's length, {mask.shape[2]}")
    cropped: Tensor = _ops.crop_mask(mask, keep)
    return cropped


def slice_mask(mask: Tensor, kept: Tensor) -> Tensor:
    """`[layers, B, H, keep, keep]` from `[B, H, L, L]`, each layer by its own `kept[layer]`."""
    _check_dense(mask)
    if tensor("kept", kept).dim() != 3:
        raise ValueError(f"kept has shape {list(kept.shape)}, but must be [layers, batch, keep]")
    slices: Tensor = _ops.slice_mask(mask, kept)
    return slices


def _check_data(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, but must be a tensor")
    if x.dtype.itemsize not in _SAME_SIZE:
        raise TypeError(f"{name} has type {x.dtype}, but its elements may have 8 bytes at most")


def _check_dense(mask: Tensor) -> None:
    _check_data("mask", mask)
    if mask.dim() != 4:
        raise ValueError(f"mask has shape {list(mask.shape)}, but must be [batch, heads, length, length]")
    if mask.requires_grad and torch.is_grad_enabled():
        raise ValueError("mask requires a gradient, which is not computed; detach it, or index it with PyTorch")


def _as_rows(name: str, x: Tensor, batch_first: bool) -> Tensor:
    _check_data(name, x)
    if x.dim() < 2:
        raise ValueError(f"{name} has shape {list(x.shape)}, but must have a batch axis and a length axis")
    rows = x.unsqueeze(2) if x.dim() == 2 else x.flatten(2)
    return rows if batch_first else rows.transpose(0, 1)


def _like(rows: Tensor, x: Tensor, batch_first: bool) -> Tensor:
    rows = rows if batch_first else rows.transpose(0, 1)
    return rows.reshape(*rows.shape[:2], *x.shape[2:])


# The operators. Each is an allocation, which also serves tracing, and a call of the core.


def _bits(x: Tensor) -> "View":
    """Copies care only for the size of an element, so they serve types that the core does not know."""
    return view(x.view(_SAME_SIZE[x.dtype.itemsize]))


def _rows_like(x: Tensor, count: int) -> Tensor:
    if x.stride(0) < x.stride(1):
        return x.new_empty(count, x.shape[0], x.shape[2]).transpose(0, 1)
    return x.new_empty(x.shape[0], count, x.shape[2])


def _define(schema: str, allocate: Rule, fill: Rule, **rules: Rule) -> Rule:
    def run(*arguments: Any) -> Any:
        results = allocate(*arguments)
        fill(results, context(arguments[0]), *arguments)
        return results

    return define_operator(schema, run, allocate, **rules)


def _keep(kept: Tensor) -> int:
    return kept.shape[-1] if kept.dim() else 0  # the core names a bad shape


def _save_kept(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.length = inputs[0].shape[1]
    ctx.save_for_backward(inputs[-1])


_define(
    "sample_tokens(Tensor seed, SymInt layers, SymInt batch, SymInt length, SymInt keep) -> Tensor",
    lambda seed, layers, batch, length, keep: seed.new_empty(layers, batch, keep),
    lambda kept, on, seed, layers, batch, length, keep: _C.sample(view(kept), length, view(seed), on),
)
_define(
    "crop_mask(Tensor mask, SymInt keep) -> Tensor",
    lambda mask, keep: mask.new_empty(*mask.shape[:2], keep, keep),
    lambda out, on, mask, keep: _C.crop_mask(_bits(mask), _bits(out), on),
)
_define(
    "slice_mask(Tensor mask, Tensor kept) -> Tensor",
    lambda mask, kept: mask.new_empty(
        kept.shape[0], kept.shape[1] if mask.shape[0] == 1 else mask.shape[0], mask.shape[1], _keep(kept), _keep(kept)
    ),
    lambda out, on, mask, kept: _C.slice_mask(_bits(mask), view(kept), _bits(out), on),
)
_gather_backward = _define(
    "gather_tokens_backward(Tensor d_part, Tensor kept, SymInt length) -> Tensor",
    lambda d_part, kept, length: _rows_like(d_part, length),
    lambda d_x, on, d_part, kept, length: _C.gather_backward(view(tensor("x", d_part)), view(kept), view(d_x), on),
    differentiate=refuse_second_derivatives,
)
_scatter_backward = _define(
    "scatter_tokens_backward(Tensor d_out, Tensor kept) -> (Tensor, Tensor)",
    lambda d_out, kept: (_rows_like(d_out, d_out.shape[1]), _rows_like(d_out, _keep(kept))),
    lambda both, on, d_out, kept: _C.scatter_backward(_bits(d_out), view(kept), _bits(both[0]), _bits(both[1]), on),
    differentiate=refuse_second_derivatives,
)
_gather = _define(
    "gather_tokens(Tensor x, Tensor kept) -> Tensor",
    lambda x, kept: _rows_like(x, _keep(kept)),
    lambda part, on, x, kept: _C.gather(_bits(x), view(kept), _bits(part), on),
    differentiate=lambda ctx, d_part: (_gather_backward(d_part, *ctx.saved_tensors, ctx.length), None),
    save=_save_kept,
)
_scatter = _define(
    "scatter_tokens(Tensor x, Tensor part, Tensor kept) -> Tensor",
    lambda x, part, kept: _rows_like(x, x.shape[1]),
    lambda out, on, x, part, kept: _C.scatter(_bits(x), _bits(part), view(kept), _bits(out), on),
    differentiate=lambda ctx, d_out: (*_scatter_backward(d_out, *ctx.saved_tensors), None),
    save=_save_kept,
)
