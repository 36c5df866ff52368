"""The problems that the benchmark times."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import masks
from .._mask import Mask


class Workload(NamedTuple):
    name: str
    batch: int
    heads: int
    length: int
    dim: int
    mask: Callable[[], Mask | None]
    builtin: bool = False  # PyTorch needs no mask tensor for it


def segments(length: int, median: float, generator: torch.Generator) -> Tensor:
    """A segment number for each token. Segment lengths are log-normal."""
    sizes = (median * (0.9 * torch.randn(length, generator=generator)).exp()).long().clamp(min=8)
    return torch.searchsorted(sizes.cumsum(0), torch.arange(length), right=True).int()


GPU_SIZES, CPU_SIZES = (16384, 2048, 128), (8192, 256, 64)


def workloads(device: str, sizes: tuple[int, int, int] | None = None) -> Iterator[Workload]:
    """`sizes` are the tokens, the hidden size and the masked rows' head dim; by default, those for the device."""
    n, hidden, dim = sizes = sizes or (GPU_SIZES if device == "cuda" else CPU_SIZES)
    plain = [(64, 4096), (128, 1024), (128, 4096), (128, 16384), (256, 4096)]
    for d, length in plain if sizes == GPU_SIZES else [(64, 2048), (128, 2048)]:
        shape, tag = (n // length, hidden // d, length, d), f"d{d}-{length // 1024}k"
        yield Workload(f"full-{tag}", *shape, lambda: None, builtin=True)
        yield Workload(f"causal-{tag}", *shape, masks.causal, builtin=True)

    rng = torch.Generator().manual_seed(0)
    long, short, answers = (segments(n, n / count, rng).to(device) for count in (10, 64, 24))
    images = torch.where(short % 2 == 1, short, -1)
    grid = (torch.rand(n // 128, n // 128, generator=rng) < 0.25).fill_diagonal_(True).to(device)
    fine = (torch.rand(n // 64, n // 64, generator=rng) < 0.1).fill_diagonal_(True).to(device)
    interleaved = torch.arange(n, device=device) % 7
    expressions: dict[str, Callable[[], Mask]] = {
        "documents-long": lambda: masks.causal() & masks.documents(long),
        "documents-short": lambda: masks.causal() & masks.documents(short),
        "window": lambda: masks.sliding_window(n // 16),
        "window-and-sinks": lambda: masks.sliding_window(n // 16) | (masks.causal() & masks.prefix(4)),
        "shared-prompt": lambda: masks.causal() & (masks.prefix(n // 8 + 37) | masks.documents(answers)),
        "text-and-images": lambda: masks.sliding_window(n // 16) | masks.documents(images),
        "neighbourhood-2d": lambda: masks.neighborhood((n // 128, 128), 8),
        "blocks-128": lambda: masks.blocks(grid, 128),
        "blocks-64": lambda: masks.blocks(fine, 64),
        "interleaved": lambda: masks.causal() & masks.documents(interleaved),
    }
    for name, mask in expressions.items():
        yield Workload(name, 1, hidden // dim, n, dim, mask)
