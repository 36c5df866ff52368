"""The suite in which a model chooses each query's keys. It does so anew in every layer, so planning is timed too."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import masks
from .._mask import Mask
from .workloads import Workload

N = 32768


class Choice(NamedTuple):
    name: str
    lengths: tuple[int, int]
    heads: tuple[int, int, int]  # of the queries, the keys and the lists
    dims: tuple[int, int]
    entries: int
    size: tuple[int, int] = (1, 1)  # with one query to a list, the choice is causal
    agreement: float = 2.0

    def draw(self, device: str, seed: int) -> Tensor:
        """Lists that overlap about as much as a real model's do; with no `agreement`, they are independent.

        The nearest eighth are always chosen. Of the rest of a block's appeal, one part holds for all queries, one for a
        passage of 256 and one for a single query.
        """
        rng = torch.Generator(device).manual_seed(seed)
        (q_len, kv_len), (q_size, kv_size) = self.lengths, self.size
        columns = torch.arange(-(-kv_len // kv_size), device=device)

        def noise(rows: int) -> Tensor:
            return torch.randn(self.heads[2], rows, len(columns), generator=rng, device=device)

        lasting, parts = noise(1), []
        for queries in torch.arange(0, q_len, q_size, device=device).split(max(256 // q_size, 1)):
            behind = ((queries + kv_len - q_len) // kv_size)[:, None] - columns
            appeal = self.agreement * (lasting + noise(1)) + noise(len(queries))
            appeal.masked_fill_(behind.abs() < max(self.entries // 8, 1), 1e4)
            best, blocks = appeal.masked_fill((behind < 0) & (q_size == 1), -torch.inf).topk(self.entries)
            parts.append(blocks.masked_fill(best == -torch.inf, -1).int())
        return torch.cat(parts, 1)[None]

    def workload(self, device: str, seed: int) -> Workload:
        lists, (q_size, kv_size) = self.draw(device, seed), self.size
        is_cut = q_size == 1 and kv_size > 1  # a query's own block reaches into its future

        def mask() -> Mask:
            return masks.causal() & masks.indices(lists, self.size) if is_cut else masks.indices(lists, self.size)

        w = Workload(self.name, 1, self.heads[0], self.lengths[0], self.dims[0], mask, lists=(lists, self.size))
        w.kv_heads, w.kv_length, w.value_dim = self.heads[1], self.lengths[1], self.dims[1]
        w.pairs = int((lists >= 0).sum()) * q_size * kv_size / self.heads[2] - is_cut * w.length * (kv_size - 1) / 2
        return w


CHOICES = [
    Choice("mla-128h", (4096, N), (128, 1, 1), (576, 512), 2048),
    Choice("mla-64h", (8192, 8192), (64, 1, 1), (576, 512), 2048),
    Choice("mla-16h", (8192, N), (16, 1, 1), (576, 512), 2048),
    Choice("mla-d512", (8192, N), (64, 1, 1), (512, 512), 640),
    Choice("mla-expanded", (4096, N), (32, 32, 1), (192, 128), 2048),
    Choice("groups-of-4", (N, N), (24, 2, 1), (256, 256), 512, (1, 4)),
    Choice("query-blocks-64", (N, N), (64, 4, 4), (128, 128), 16, (1, 64)),
    Choice("query-blocks-128", (N, N), (64, 4, 4), (128, 128), 16, (1, 128)),
    Choice("query-blocks-scattered", (N, N), (64, 4, 4), (128, 128), 16, (1, 128), agreement=0),
    Choice("query-blocks-mha", (N, N), (16, 16, 16), (128, 128), 8, (1, 128)),
    Choice("video-blocks-32k", (N, N), (12, 12, 12), (128, 128), 64, (64, 64), 1),
    Choice("video-blocks-115k", (115200, 115200), (12, 12, 12), (128, 128), 180, (64, 64), 1),
]


def chosen(device: str, seed: int) -> Iterator[Workload]:
    return (choice.workload(device, seed) for choice in CHOICES)
