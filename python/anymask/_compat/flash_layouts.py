"""How FlashAttention's tensors, which have the length before the heads, become anymask's and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import tensor


def heads_first(name: str, x: Tensor, packed: bool = False) -> Tensor:
    if tensor(name, x).dim() != (3 if packed else 4):
        raise ValueError(
            f"{name} has shape {list(x.shape)}, but must be [{'tokens' if packed else 'batch, length'}, heads, dim]"
        )
    return (x[None] if packed else x).transpose(1, 2)


def per_sequence(name: str, x: Any, batch: int) -> Tensor:
    """On a GPU, an index out of range ends the process's CUDA context. So shapes are checked before any is used."""
    if tensor(name, x).shape not in ((), (1,), (batch,)) or x.is_floating_point():
        raise ValueError(f"{name} is {x.dtype} of shape {list(x.shape)}, but must hold {batch} integers")
    expanded: Tensor = x.expand(batch)
    return expanded


def picked(x: Tensor, indices: Tensor) -> Tensor:
    """`x[indices]` in any type, with indices out of range taken to the nearest row."""
    if len(x) == 0:
        return x.new_zeros((*indices.shape, *x.shape[1:]))
    indices = indices.clamp(0, len(x) - 1)
    return x.view(torch.uint8)[indices].view(x.dtype) if x.dtype is torch.float8_e4m3fn else x[indices]


class Batched:
    """`[batch, length, heads, dim]`."""

    def enter(self, name: str, x: Tensor) -> Tensor:
        return heads_first(name, x)

    def leave(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)

    def enter_lse(self, lse: Tensor) -> Tensor:
        return lse

    def leave_lse(self, lse: Tensor) -> Tensor:
        return lse


class Segments(NamedTuple):
    """`[tokens, heads, dim]`: sequences end to end, of which only the first `used` tokens may count. They become one
    batch entry."""

    offsets: Tensor
    used: Tensor | None
    tokens: int
    batch_shape: tuple[int, int] | None = None  # if the tokens are given as `[batch, length]`

    @staticmethod
    def of(side: str, offsets: Tensor | None, used: Tensor | None, x: Tensor) -> "Segments":
        """Of `q` or of `k`, as `side` says. Without offsets, each batch entry is a sequence."""
        if offsets is None:
            batch, _, length, _ = heads_first(side, x).shape
            offsets = torch.arange(batch + 1, device=x.device) * length
            return Segments.of(side, offsets, used, x.flatten(0, 1))._replace(batch_shape=(batch, length))
        tokens = heads_first(side, x, packed=True).shape[2]
        if tensor(f"cu_seqlens_{side}", offsets).dim() != 1 or len(offsets) == 0 or offsets.is_floating_point():
            raise ValueError(f"cu_seqlens_{side} has shape {list(offsets.shape)}, but must hold batch + 1 integers")
        batch = len(offsets) - 1
        return Segments(offsets, None if used is None else per_sequence(f"seqused_{side}", used, batch), tokens)

    def lengths(self) -> Tensor:
        return self.offsets.diff() if self.used is None else torch.minimum(self.used.clamp(min=0), self.offsets.diff())

    def of_tokens(self) -> tuple[Tensor, Tensor]:
        """Each token's sequence, and its place in it."""
        tokens = torch.arange(self.tokens, device=self.offsets.device)
        owners = torch.searchsorted(self.offsets[1:-1].contiguous(), tokens, right=True)
        return owners, tokens - self.offsets[owners]

    def is_used(self) -> Tensor:
        owners, places = self.of_tokens()
        return (places >= 0) & (places < picked(self.lengths(), owners))

    def with_gaps(self) -> Tensor:
        """Offsets in which each sequence is followed by one for its unused tokens."""
        starts = self.offsets[:-1]
        return torch.stack([starts, starts + self.lengths()], 1).flatten()

    def enter(self, name: str, x: Tensor) -> Tensor:
        x = x if self.batch_shape is None else tensor(name, x).flatten(0, 1)
        if heads_first(name, x, packed=True).shape[2] != self.tokens:
            raise ValueError(f"{name} has shape {list(x.shape)}, but must have {self.tokens} tokens")
        if self.used is not None:  # unused tokens lie between used ones, where a NaN would get into the GEMMs
            x = x.where(self.is_used()[:, None, None], x.new_zeros(()))
        return x[None].transpose(1, 2)

    def leave(self, x: Tensor) -> Tensor:
        x = x[0].transpose(0, 1)
        return x if self.batch_shape is None else x.unflatten(0, self.batch_shape)

    def enter_lse(self, lse: Tensor) -> Tensor:
        return (lse if self.batch_shape is None else lse.transpose(0, 1).flatten(1))[None]

    def leave_lse(self, lse: Tensor) -> Tensor:
        return lse[0] if self.batch_shape is None else lse[0].unflatten(1, self.batch_shape).transpose(0, 1)


class Padded:
    """Packed sequences as a batch entry each, padded on the left so that queries and keys end together. It costs a
    copy, and waits for the GPU."""

    def __init__(self, segments: Segments) -> None:
        lengths = segments.lengths()
        self.segments, longest = segments, int(lengths.max()) if len(lengths) else 0
        self.padding = longest - lengths
        places = torch.arange(longest, device=lengths.device) - self.padding[:, None]
        self._tokens, self._exists = segments.offsets[:-1, None] + places, places >= 0
        owners, own_places = segments.of_tokens()
        self._places = owners * longest + picked(self.padding, owners) + own_places

    def enter(self, name: str, x: Tensor) -> Tensor:
        rows = picked(self.segments.leave(self.segments.enter(name, x)), self._tokens)
        return rows.where(self._exists[..., None, None], 0).transpose(1, 2)

    def leave(self, x: Tensor, otherwise: float = 0) -> Tensor:
        rows = picked(x.transpose(1, 2).flatten(0, 1), self._places)
        return rows.where(self.segments.is_used()[:, None, None], otherwise)

    def enter_lse(self, lse: Tensor) -> Tensor:
        return self.enter("softmax_lse", lse.T[..., None])[..., 0]

    def leave_lse(self, lse: Tensor) -> Tensor:
        return self.leave(lse[..., None], -torch.inf)[..., 0].T.contiguous()


Layout = Batched | Segments | Padded
