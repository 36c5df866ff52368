"""The kinds of mask. Combine them with `&`, `|` and `~`.

Below, `b` and `h` are a batch entry and a head, `i` is a query, `j` is a key, and `p = i + Lk - Lq` is the query's
position. Each docstring says when the pair is visible. A tensor's batch axis is 1 or B, and its head axis is 1, Hkv
or H.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import _C, formats
from ._expression import is_block_mask, of_block_mask, unexpanded
from ._functions import Predicate
from ._mask import Mask, checked
from ._native import context, integer, is_traced, optional_tensor, tensor, view

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

__all__ = [
    "Mask",
    "blocks",
    "causal",
    "chunked",
    "dense",
    "documents",
    "documents_from_positions",
    "from_block_mask",
    "from_function",
    "indices",
    "intervals",
    "keys",
    "natten",
    "neighborhood",
    "packed",
    "padding",
    "prefix",
    "ragged",
    "sliding_window",
    "tree",
    "window",
    "with_global_tokens",
]

_CAUSAL = {"bottom_right": checked("causal", 0), "top_left": checked("causal", 1)}


def causal(align: str = "bottom_right") -> Mask:
    """`j <= p`; with `align="top_left"`, `j <= i`."""
    if not isinstance(align, str) or align not in _CAUSAL:
        raise ValueError(f"align is {align!r}, but must be 'bottom_right' or 'top_left'")
    return _CAUSAL[align]


def sliding_window(size: int) -> Mask:
    """`p - size < j <= p`."""
    return checked("sliding_window", integer("size", size))


def window(left: int | None, right: int | None) -> Mask:
    """`p - left <= j <= p + right`, where `None` is unbounded."""
    return checked(
        "window",
        None if left is None else integer("left", left),
        None if right is None else integer("right", right),
    )


def chunked(size: int) -> Mask:
    """`j // size == p // size`."""
    return checked("chunked", integer("size", size))


def prefix(n: int | Tensor) -> Mask:
    """`j < n`, or `j < n[b]`."""
    return checked("prefix", tensor("n", n) if isinstance(n, Tensor) else integer("n", n))


def padding(kv_lengths: Tensor, q_lengths: Tensor | None = None) -> Mask:
    """`j < kv_lengths[b]` and `i < q_lengths[b]`."""
    return checked("padding", tensor("kv_lengths", kv_lengths), optional_tensor("q_lengths", q_lengths))


def keys(valid: Tensor) -> Mask:
    """`valid[b, j]`: a tokenizer's `attention_mask`, padded on either side."""
    return checked("keys", tensor("valid", valid))


def documents(ids: Tensor, kv_ids: Tensor | None = None) -> Mask:
    """`ids[b, i] == kv_ids[b, j] >= 0`. Without `kv_ids`, `ids` covers the keys and the queries are its last Lq."""
    return checked("documents", tensor("ids", ids), optional_tensor("kv_ids", kv_ids))


def documents_from_positions(position_ids: Tensor) -> Mask:
    """Both lie in one document. A document starts at each position that is not the last one plus 1."""
    return checked("documents_from_positions", tensor("position_ids", position_ids))


def ragged(q_offsets: Tensor, kv_offsets: Tensor | None = None, each: Mask | None = None) -> Mask:
    """Both lie in one segment, where `each`, a mask without tensors, holds with that segment's own Lq and Lk."""
    if each is not None and not isinstance(each, Mask):
        raise TypeError(f"each is a {type(each).__name__}, but must be a mask")
    return checked("ragged", tensor("q_offsets", q_offsets), optional_tensor("kv_offsets", kv_offsets), each)


def intervals(starts: Tensor, ends: Tensor) -> Mask:
    """`starts[b, h, i, n] <= j < ends[b, h, i, n]` for some `n`."""
    return checked("intervals", tensor("starts", starts), tensor("ends", ends))


def blocks(grid: Tensor, size: int | Sequence[int]) -> Mask:
    """`grid[..., i // size, j // size]`. `size` may be a pair, for queries and keys."""
    return checked("blocks", tensor("grid", grid), *_block_sizes(size))


def indices(chosen: Tensor, size: int | Sequence[int] = 1) -> Mask:
    """`j // size` is among `chosen[b, h, i // size, :]`. `size` may be a pair, for queries and keys.

    `chosen` may leave out the heads. Each list is a set: its order is free, a repeat counts once, and an entry below 0
    or past the keys is ignored. Time and memory follow the number of entries.
    """
    return checked("indices", tensor("chosen", chosen), *_block_sizes(size))


def neighborhood(shape: int | Sequence[int], radius: int | Sequence[int]) -> Mask:
    """On a row-major grid of 1 to 3 axes, `i` and `j` are within `radius` along each axis."""
    sizes = _integers("shape", shape, 1)
    return checked("neighborhood", sizes, _integers("radius", radius, len(sizes)))


def natten(
    shape: int | Sequence[int],
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    causal: bool | Sequence[bool] = False,
) -> Mask:
    """On such a grid, `j` is in `i`'s window along each axis, as in NATTEN. Each argument may have a value for each.

    Along an axis, tokens with the same remainder by `dilation` form a line. Each `stride` of those share the
    `kernel_size` tokens around their middle one, shifted to lie inside the line. A causal window ends at their last, is
    cut at the line's start, and shows no token what comes after it.
    """
    sizes = _integers("shape", shape, 1)
    flags = causal if isinstance(causal, (tuple, list)) else [causal] * len(sizes)
    if not all(isinstance(flag, int) and flag in (0, 1) for flag in flags):
        raise TypeError(f"causal is {causal!r}, but must be a boolean, or one for each axis")
    numbers = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation, "causal": [int(x) for x in flags]}
    arguments = [_integers(name, value, len(sizes)) for name, value in numbers.items()]
    for name, values in zip(numbers, arguments, strict=True):
        if len(values) != len(sizes):
            raise ValueError(f"{name} is {list(values)}, but must have one entry for each axis of {list(sizes)}")
    return checked("natten", sizes, *arguments)


def with_global_tokens(mask: Mask, before: int = 0, after: int = 0) -> Mask:
    """`i` or `j` is among the first `before` or last `after` tokens, or `mask` holds among those between. Lq == Lk."""
    if not isinstance(mask, Mask):
        raise TypeError(f"mask is a {type(mask).__name__}, but must be made by anymask.masks")
    return checked("with_global_tokens", mask, integer("before", before), integer("after", after))


def tree(parents: Tensor, sizes: Tensor | None = None) -> Mask:
    """The last `sizes[b]` keys, by default as many as `parents` has, are the nodes of a tree of draft tokens.

    A root's parent is -1, and any other's comes before it. A node sees the keys before the tree, its ancestors and
    itself; other queries are causal. In a mask that has a tree, windows and chunks measure a node by its depth.
    """
    return checked("tree", tensor("parents", parents), optional_tensor("sizes", sizes))


def dense(visible: Tensor) -> Mask:
    """`visible[i, j]`, or `visible[b, h, i, j]` with broadcasting."""
    return checked("dense", unexpanded(tensor("visible", visible)))


def packed(
    words: Tensor,
    format: str,
    *,
    q_lengths: formats.Lengths,
    kv_lengths: formats.Lengths,
    warps: tuple[int, int] | None = None,
) -> Mask:
    """The pair lies within the lengths, and its bit is set in `words`, which are in one of `formats.FORMATS`.

    This call waits for the GPU, to check the number of words. Planning the mask does not.
    """
    if isinstance(words, Tensor) and words.dtype == torch.uint32:
        words = words.view(torch.int32)
    words = tensor("words", words).reshape(-1).contiguous()
    code, rows, columns, pair = formats._packing(format, q_lengths, kv_lengths, warps, words.device)
    if not is_traced(words):
        _C.check_packed(view(words), _C.packing(code, view(rows), view(columns), pair), context(words))
    return Mask("packed", words, code, rows, columns, pair)


def from_function(f: Predicate) -> Mask:
    """`f(b, h, i, j)`, a FlexAttention `mask_mod`. It is given `i`, not `p`.

    Planning keeps one bit for each pair. A function that only compares integers of the query with integers of the key
    is evaluated 64 keys at a time, and any other pair by pair.
    """
    if not callable(f):
        raise TypeError(f"f is a {type(f).__name__}, but must be a function of (b, h, i, j)")
    return Mask("from_function", f)


def from_block_mask(block_mask: "BlockMask") -> Mask:
    """A FlexAttention `BlockMask` says so: its full blocks, and its `mask_mod` within its partial ones.

    Planning evaluates `mask_mod` only there. To count those blocks it waits for the GPU, unless it is being captured.
    """
    if not is_block_mask(block_mask):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}, but must be a BlockMask")
    return of_block_mask(block_mask, Mask)


def _block_sizes(size: int | Sequence[int]) -> tuple[int, ...]:
    sizes = _integers("size", size, 2)
    if len(sizes) != 2:
        raise ValueError(f"size is {size!r}, but must be an integer or a pair")
    return sizes


def _integers(name: str, value: int | Sequence[int], repeats: int) -> tuple[int, ...]:
    return tuple(integer(name, n) for n in (value if isinstance(value, (tuple, list)) else [value] * repeats))
