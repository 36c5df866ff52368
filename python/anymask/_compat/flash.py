"""FlashAttention's calls without a cache, in anymask's terms, for both of its versions."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import masks
from .._mask import Mask
from .._native import tensor
from .._ops.attention import attention, attention_backward
from .flash_layouts import Batched, Layout, Padded, Segments, picked

Result = tuple[Tensor, Tensor]
Window = tuple[int, int] | Tensor
Options = dict[str, Any]

_WIDEST_VALUES = 128  # that every back end takes


def sides_of(window_size: Window) -> tuple[int, int]:
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise ValueError(f"window_size is {window_size}, but must be (left, right)")
    left, right = (int(side) if isinstance(side, Tensor) else side for side in sides)
    return left, right


def mask_of(causal: bool, window_size: Window, chunk: int = 0) -> Mask:
    """A window includes both its ends, and a negative side is unbounded."""
    left, right = (None if side < 0 else side for side in sides_of(window_size))
    window = masks.window(left, 0 if causal else right)
    return window & masks.chunked(int(chunk)) if chunk else window


def score_options(softmax_scale: float | None, softcap: float, **more: Any) -> Options:
    return {"scale": softmax_scale, "softcap": softcap if softcap > 0 else None, **more}


def descale_options(inputs: tuple[Tensor, ...], descales: tuple[Tensor | None, ...], batch: int) -> Options:
    """As in FlashAttention, those of wider inputs mean nothing: engines pass them whatever the type."""
    options = {}
    for name, x, descale in zip("qkv", inputs, descales, strict=True):
        if descale is None or tensor(name, x).dtype is not torch.float8_e4m3fn:
            continue
        shape, given = (batch, inputs[1].shape[-2]), tensor(f"{name}_descale", descale).shape
        if len(given) > 2 or any(n not in (1, full) for n, full in zip(given[::-1], shape[::-1], strict=False)):
            raise ValueError(
                f"{name}_descale has shape {list(given)}, but must broadcast to [batch, key heads] = {list(shape)}"
            )
        options[f"{name}_scale"] = descale.float().expand(shape)
    return options


def with_values(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """`qv` is scored against the values, which makes them the keys' first columns. Often they already lie there."""
    if qv is None:
        return q, k, v
    if k.dtype is torch.float8_e4m3fn:
        raise TypeError(f"qv is given, so k cannot have type {k.dtype}; convert the inputs to 16 bits")
    dim = v.shape[-1]
    adjacent = k.stride() == v.stride() and k.stride(-1) == 1 and k.data_ptr() == v.data_ptr() + dim * v.element_size()
    if adjacent and not torch.is_grad_enabled() and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr():
        both = v.as_strided((*v.shape[:-1], dim + k.shape[-1]), v.stride())
    else:
        both = torch.cat([v, k], -1)
    return torch.cat([qv, q], -1), both, both[..., :dim]


def unbound(name: str, packed: Tensor, count: int) -> tuple[Tensor, ...]:
    """The tensors that were stacked before the heads."""
    if tensor(name, packed).dim() < 4 or packed.shape[-3] != count:
        raise ValueError(f"{name} has shape {list(packed.shape)}, but must be [..., {count}, heads, dim]")
    return packed.unbind(-3)


class Call(NamedTuple):
    """Its tensors are in anymask's layout. Those that its methods take and give are in FlashAttention's."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask
    options: Options
    rows: Layout
    columns: Layout

    def forward(self) -> Result:
        out, lse = attention(self.q, self.k, self.v, self.mask, return_lse=True, **self.options)
        return self.rows.leave(out).contiguous(), self.rows.leave_lse(lse)

    @torch.no_grad()
    def backward(self, d_out: Tensor, out: Tensor, lse: Tensor, gradients: tuple[Tensor | None, ...]) -> Tensor:
        """Fills the gradients of q, k and v, and gives each row's d_out·out."""
        rows, columns = self.rows, self.columns
        results = rows.enter("out", out), rows.enter_lse(tensor("softmax_lse", lse))
        found = attention_backward(rows.enter("dout", d_out), *self[:3], *results, self.mask, **self.options)
        for name, given, own, layout in zip("qkv", gradients, found, (rows, columns, columns), strict=True):
            own = layout.leave(own)
            if given is None:
                continue
            if tensor(f"d{name}", given).shape != own.shape:
                raise ValueError(f"d{name} has shape {list(given.shape)}, but must have {list(own.shape)}")
            given.copy_(own)
        return (d_out.float() * out).sum(-1).mT

    @torch.no_grad()
    def signed_weights(self) -> Tensor:
        """`[batch, heads, queries, keys]`, negative where dropout drops them, with both lengths rounded up to 128.

        It is for tests. Kernels never hold the weights, so they are read off from one-hot values.
        """
        keys = self.k.shape[2]
        places = torch.arange(keys, device=self.k.device)
        if isinstance(self.columns, Segments):
            places, keys = self.columns.of_tokens()[1], int(self.columns.lengths().max())
        elif isinstance(self.columns, Padded):
            places = places - self.columns.padding[:, None, None]

        def some(first: int) -> Tensor:
            one_hot = places[..., None] == torch.arange(first, first + _WIDEST_VALUES, device=places.device)
            v = one_hot.to(self.v.dtype).expand(*self.k.shape[:3], -1)
            kept = attention(self.q, self.k, v, self.mask, return_lse=False, **self.options)
            whole = attention(self.q, self.k, v, self.mask, return_lse=False, **self.options | {"dropout_p": 0.0})
            return self.rows.leave(whole.where(kept != 0, -whole))

        weights = torch.cat([some(first) for first in range(0, max(keys, 1), _WIDEST_VALUES)], -1)
        if not isinstance(self.rows, Batched):
            rows = self.rows if isinstance(self.rows, Segments) else self.rows.segments
            places = torch.arange(int(rows.lengths().max()), device=places.device)
            weights = picked(weights, rows.offsets[:-1, None] + places)
            weights *= (places < rows.lengths()[:, None])[..., None, None]
        return F.pad(weights.transpose(1, 2), (0, 0, 0, -weights.shape[1] % _WIDEST_VALUES))


def batched(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> Call:
    return _call(q, k, v, mask, options, Batched(), Batched())


def packed(q: Tensor, k: Tensor, v: Tensor, rows: Segments, columns: Segments, each: Mask, options: Options) -> Call:
    if len(rows.offsets) != len(columns.offsets):
        raise ValueError(f"cu_seqlens_k has {len(columns.offsets)} offsets, but cu_seqlens_q has {len(rows.offsets)}")
    if options.get("alibi_slopes") is not None and not _distances_hold(rows, columns, options["alibi_slopes"]):
        padded = Padded(rows), Padded(columns)
        return _call(q, k, v, each & ~masks.prefix(padded[1].padding), options, *padded)
    scales = [options.pop(f"{name}_scale", None) for name in "qkv"]
    if any(scale is not None for scale in scales):
        q, k, v = (_widened(*given) for given in zip((q, k, v), scales, (rows, columns, columns), strict=True))
    if rows.used is None and columns.used is None:
        return _call(q, k, v, masks.ragged(rows.offsets, columns.offsets, each), options, rows, columns)
    rows, columns = rows._replace(used=rows.lengths()), columns._replace(used=columns.lengths())
    mask = masks.ragged(rows.with_gaps(), columns.with_gaps(), each) & masks.keys(columns.is_used())
    return _call(q, k, v, mask, options, rows, columns)


def _call(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options, rows: Layout, columns: Layout) -> Call:
    return Call(rows.enter("q", q), columns.enter("k", k), columns.enter("v", v), mask, options, rows, columns)


def _distances_hold(rows: Segments, columns: Segments, slopes: Tensor) -> bool:
    """Whether ALiBi can treat all the sequences as one."""
    if tensor("alibi_slopes", slopes).dim() != 1 or rows.tokens != columns.tokens:
        return False
    alike = rows.offsets is columns.offsets or torch.equal(rows.offsets, columns.offsets)
    return alike and rows.used is None and columns.used is None


def _widened(x: Tensor, scale: Tensor | None, segments: Segments) -> Tensor:
    """Scales for each packed sequence are applied here, since the kernel has one for each batch entry."""
    if scale is None:
        return x.bfloat16() if x.dtype is torch.float8_e4m3fn else x
    if x.shape[-2] % scale.shape[1] != 0:
        raise ValueError(f"k has {scale.shape[1]} heads, which must divide q's {x.shape[-2]}")
    by_token = picked(scale, segments.of_tokens()[0]).repeat_interleave(x.shape[-2] // scale.shape[1], 1)
    return (x.float() * by_token.view(*x.shape[:-1], 1)).bfloat16()
