"""The calls of `attention` that the benchmark times, by suite. Another seed gives other masks of the same kind."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import masks
from .._mask import Mask


@dataclass
class Workload:
    name: str
    batch: int
    heads: int
    length: int
    dim: int
    mask: Callable[[], Mask | None] = lambda: None
    flash: dict[str, Any] | None = None  # the same mask in FlashAttention's arguments, if it has any for it
    kv_heads: int = 0  # this and the next two are by default as for the queries
    kv_length: int = 0
    value_dim: int = 0
    options: dict[str, Any] = field(default_factory=dict)  # further arguments of `attention`
    learned: str | None = None  # the option that gets a gradient
    spread: float = 1  # the standard deviation of the scaled scores
    lists: tuple[Tensor, tuple[int, int]] | None = None  # the arguments of `masks.indices`
    blocks: tuple[Tensor, int] | None = None  # those of `masks.blocks`
    pairs: float | None = None  # visible ones for each head, where counting them would be slow

    def __post_init__(self) -> None:
        self.kv_heads, self.kv_length = self.kv_heads or self.heads, self.kv_length or self.length
        self.value_dim = self.value_dim or self.dim

    @property
    def is_latent(self) -> bool:
        """Whether the values are the keys' first columns."""
        return self.kv_heads == 1 and self.value_dim == 512

    def rows(self, queries: Tensor, heads: int = 1) -> Tensor:
        """The mask of some queries, as `[batch, heads, queries, keys]`."""
        keys, shape = torch.arange(self.kv_length, device=queries.device), (self.batch, heads, len(queries))
        if self.lists:
            chosen, (q_size, kv_size) = self.lists
            own = chosen[:, :, queries // q_size].long().repeat_interleave(heads // chosen.shape[1], 1)
            listed = keys.new_zeros(*shape, self.kv_length + 1, dtype=torch.bool).scatter_(3, own + 1, True)
            seen = listed[..., keys // kv_size + 1]
            return seen & (keys <= queries[:, None] + self.kv_length - self.length) if q_size == 1 else seen
        if (mask := self.mask()) is None:
            return (keys >= 0).expand(*shape, -1)
        picked = mask.select(queries.expand(self.batch, -1), self.length, keys.expand(self.batch, -1))
        return picked.to_dense(self.batch, 1, len(queries), self.kv_length).expand(*shape, -1)


def full(name: str, *shape: int, **rest: Any) -> Workload:
    return Workload(name, shape[0], shape[1], shape[2], shape[3], flash={}, **rest)


def causal(name: str, *shape: int, **rest: Any) -> Workload:
    return Workload(name, shape[0], shape[1], shape[2], shape[3], masks.causal, {"causal": True}, **rest)


def segments(length: int, median: float, generator: torch.Generator) -> Tensor:
    """A segment number for each token. Segment lengths are log-normal."""
    sizes = (median * (0.9 * torch.randn(length, generator=generator)).exp()).long().clamp(min=8)
    return torch.searchsorted(sizes.cumsum(0), torch.arange(length), right=True).int()


# Tokens, hidden size, and the masked rows' head dim.
SIZES = {"cuda": (16384, 2048, 128), "cpu": (8192, 256, 64)}


def plain(device: str, seed: int) -> Iterator[Workload]:
    tokens, hidden, _ = SIZES[device]
    grid = [(64, 4096), (128, 1024), (128, 4096), (128, 16384), (256, 4096)]
    for dim, length in grid if device == "cuda" else [(64, 2048), (128, 2048)]:
        for make in full, causal:
            yield make(f"{make.__name__}-d{dim}-{length // 1024}k", tokens // length, hidden // dim, length, dim)
    if device == "cuda":
        yield causal("causal-gqa-8k", 2, 32, 8192, 128, kv_heads=8)
        yield causal("causal-peaked-4k", 4, 16, 4096, 128, spread=8)


def masked(device: str, seed: int, sizes: tuple[int, int, int] | None = None) -> Iterator[Workload]:
    """Masks that people train with, and a few that no structure helps."""
    n, hidden, dim = sizes or SIZES[device]
    rng, wide = torch.Generator().manual_seed(seed), n // 16

    def row(name: str, mask: Callable[[], Mask], batch: int = 1, length: int = n, **rest: Any) -> Workload:
        return Workload(name, batch, hidden // dim, length, dim, mask, **rest)

    def packed(name: str, ids: Tensor, mask: Callable[[], Mask]) -> Workload:
        offsets = torch.nn.functional.pad(ids.unique_consecutive(return_counts=True)[1].cumsum(0), (1, 0)).int()
        return row(name, mask, length=len(ids), flash={"causal": True, "offsets": offsets})

    def window(size: int) -> dict[str, Any]:
        return {"causal": True, "window_size": (size - 1, 0)}

    long, short = (segments(n, n / count, rng).to(device) for count in (10, 64))
    kept = torch.randperm(n, generator=rng)[: n // 2].sort().values.to(device)
    yield packed("documents-long", long, lambda: masks.causal() & masks.documents(long))
    yield packed("documents-short", short, lambda: masks.causal() & masks.documents(short))
    yield packed("tokens-dropped", long[kept], lambda: (masks.causal() & masks.documents(long)).select(kept[None], n))
    yield row("window", lambda: masks.sliding_window(wide), flash=window(wide))
    yield Workload(
        "window-128-d64", 1, hidden // 32, n, 64, lambda: masks.sliding_window(128), window(128), hidden // 256
    )
    yield row("window-and-sinks", lambda: masks.sliding_window(wide) | (masks.causal() & masks.prefix(4)))

    prompts = torch.randint(n // 32, n // 8, (4,), generator=rng).int().to(device)
    answers, runs = (segments(n, n / count, rng).to(device) for count in (24, 64))
    images = runs.where(runs % 2 == 1, -1)
    yield row("prefix-lm", lambda: masks.causal() | masks.prefix(prompts), 4, n // 4)
    yield row("shared-prompt", lambda: masks.causal() & (masks.prefix(n // 8 + 37) | masks.documents(answers)))
    yield row("text-and-images", lambda: masks.sliding_window(wide) | masks.documents(images))

    def diffusion(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """A noised copy of the text and then the clean one, in blocks of 16."""
        q_block, kv_block, q_clean, kv_clean = i % (n // 4) // 16, j % (n // 4) // 16, i >= n // 4, j >= n // 4
        return ((q_clean == kv_clean) & (q_block == kv_block)) | (kv_clean & (kv_block < q_block))

    yield row("block-diffusion", lambda: masks.from_function(diffusion), 2, n // 2)
    yield row("neighbourhood-2d", lambda: masks.neighborhood((n // 128, 128), 8))
    for size, share in (128, 0.25), (64, 0.1):
        grid = (torch.rand(n // size, n // size, generator=rng) < share).fill_diagonal_(True).to(device)
        yield row(f"blocks-{size}", functools.partial(masks.blocks, grid, size), blocks=(grid, size))
    bits = (torch.rand(4, 1, n // 4, n // 4, generator=rng) < 0.5).to(device)
    lengths = torch.randint(32, 513, (n // 128,), generator=rng).int().to(device)
    yield row("random-bits", lambda: masks.dense(bits), 4, n // 4)
    heads = 12 * hidden // 2048
    yield Workload(
        "padded-bert", n // 128, heads, 512, 64, lambda: masks.padding(lengths, lengths), {"lengths": lengths}
    )
    yield row("interleaved", lambda: masks.causal() & masks.documents(torch.arange(n, device=device) % 7))


def shapes(device: str, seed: int) -> Iterator[Workload]:
    """The head dims and lengths of real models that `plain` leaves out."""
    yield full("vit-197", 256, 12, 197, 64)
    yield full("siglip-d72", 64, 16, 729, 72)
    yield full("windows-49-d32", 4096, 3, 49, 32)
    yield full("unet-d40", 8, 8, 4096, 40)
    yield full("cross-77", 8, 20, 4096, 64, kv_length=77)
    yield full("full-d32", 16, 8, 2048, 32)
    yield causal("causal-d128-256", 64, 16, 256, 128)
    yield causal("causal-d96", 4, 32, 4096, 96)
    yield causal("causal-d192-128", 2, 32, 4096, 192, value_dim=128)
    yield causal("causal-d512", 1, 16, 8192, 512)


def options(device: str, seed: int) -> Iterator[Workload]:
    """Scores that are more than a product."""

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    shape, slopes = (4, 16, 4096, 128), 2 ** (-0.5 * torch.arange(1, 17, device=device))
    yield causal("softcap", *shape, options={"softcap": 50.0})
    yield causal("alibi", *shape, options={"alibi_slopes": slopes})
    yield causal("dropout", *shape, options={"dropout_p": 0.1})
    yield full("dropout-bert", 64, 12, 512, 64, options={"dropout_p": 0.1})
    yield causal("key-bias", *shape, options={"bias": draw(4, 16, 1, 4096).float()}, learned="bias")
    yield full("relative-t5", 4, 16, 4096, 64, options={"relative_bias": draw(16, 1, 257)}, learned="relative_bias")
    yield full("bias", *shape, options={"bias": draw(1, 16, 4096, 4096)})
    yield full("bias-pairs", 384, 4, 384, 32, options={"bias": draw(1, 4, 384, 384)}, learned="bias")
    yield full("bias-windows", 4096, 3, 49, 32, options={"bias": draw(1, 3, 49, 49)}, learned="bias")


def grids(device: str, seed: int) -> Iterator[Workload]:
    """Windows on images and videos."""

    def near(name: str, shape: tuple[int, ...], radius: tuple[int, ...], before: int = 0, after: int = 0) -> Workload:
        mask = masks.neighborhood(shape, radius)
        mask = masks.with_global_tokens(mask, before, after) if before or after else mask
        return Workload(name, 1, 12, before + math.prod(shape) + after, 128, lambda: mask)

    def natten(name: str, shape: tuple[int, ...], size: tuple[int, ...], stride: int | tuple[int, ...]) -> Workload:
        length, mask = math.prod(shape), masks.natten(shape, size, stride)
        return Workload(name, 1, 24, length, 128, lambda: mask, pairs=length * math.prod(size))

    yield near("video", (21, 30, 52), (3, 6, 6))
    yield near("video-and-text", (21, 30, 52), (3, 6, 6), after=256)
    yield near("text-and-image", (128, 128), (8, 8), before=256)
    yield natten("natten-2d", (256, 256), (80, 80), 1)
    yield natten("natten-2d-strided", (256, 256), (80, 80), 16)
    yield natten("natten-3d", (30, 48, 80), (18, 24, 24), 1)
    yield natten("natten-3d-strided", (30, 48, 80), (18, 24, 24), (16, 8, 8))


def fp8(device: str, seed: int) -> Iterator[Workload]:
    """Both GEMMs are in 8 bits, as FlashAttention-3 has them. There is no backward pass."""
    for length in 4096, 16384:
        for make in full, causal:
            name = f"fp8-{make.__name__}-{length // 1024}k"
            yield make(name, 16384 // length, 16, length, 128, options={"fp8_probs": True})
