"""Times `masks.indices` on a GPU at the shapes of sparse models. Planning is part of each forward time."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

import anymask
from anymask import masks
from anymask._bench.run import gpu_us

N = 32768


class Row(NamedTuple):
    name: str
    lengths: tuple[int, int]
    heads: tuple[int, int, int]  # of the queries, the keys and the lists
    dims: tuple[int, int]
    entries: int
    size: tuple[int, int] = (1, 1)
    causal: bool = True
    agreement: float = 2.0


ROWS = [
    Row("mla-128h", (4096, N), (128, 1, 1), (576, 512), 2048),
    Row("mla-64h", (8192, 8192), (64, 1, 1), (576, 512), 2048),
    Row("mla-16h", (8192, N), (16, 1, 1), (576, 512), 2048),
    Row("mla-d512", (8192, N), (64, 1, 1), (512, 512), 640),
    Row("mla-expanded", (4096, N), (32, 32, 1), (192, 128), 2048),
    Row("groups-of-4", (N, N), (24, 2, 1), (256, 256), 512, (1, 4)),
    Row("query-blocks-64", (N, N), (64, 4, 4), (128, 128), 16, (1, 64)),
    Row("query-blocks-128", (N, N), (64, 4, 4), (128, 128), 16, (1, 128)),
    Row("query-blocks-scattered", (N, N), (64, 4, 4), (128, 128), 16, (1, 128), agreement=0),
    Row("query-blocks-mha", (N, N), (16, 16, 16), (128, 128), 8, (1, 128)),
    Row("video-blocks-32k", (N, N), (12, 12, 12), (128, 128), 64, (64, 64), False, 1),
    Row("video-blocks-115k", (115200, 115200), (12, 12, 12), (128, 128), 180, (64, 64), False, 1),
    Row("mla-16h, 320k keys", (8192, 10 * N), (16, 1, 1), (576, 512), 2048),
    Row("mla-16h, 128k tokens", (4 * N, 4 * N), (16, 1, 1), (576, 512), 2048),
]


def choose(row: Row) -> Tensor:
    """Lists that overlap about as much as a real model's do; with no `agreement`, they are independent.

    The nearest eighth are always chosen. Of the rest of a block's appeal, one part holds for all queries, one for a
    passage of 256 and one for a single query.
    """
    rng = torch.Generator("cuda").manual_seed(0)
    (q_len, kv_len), (q_size, kv_size) = row.lengths, row.size
    columns = torch.arange(-(-kv_len // kv_size), device="cuda")

    def noise(rows: int) -> Tensor:
        return torch.randn(row.heads[2], rows, len(columns), generator=rng, device="cuda")

    lasting, parts = noise(1), []
    for queries in torch.arange(0, q_len, q_size, device="cuda").split(max(256 // q_size, 1)):
        behind = ((queries + kv_len - q_len) // kv_size)[:, None] - columns
        appeal = row.agreement * (lasting + noise(1)) + noise(len(queries))
        appeal.masked_fill_(behind.abs() < max(row.entries // 8, 1), 1e4)
        best, blocks = appeal.masked_fill((behind < 0) & row.causal, -torch.inf).topk(row.entries)
        parts.append(blocks.masked_fill(best == -torch.inf, -1).int())
    return torch.cat(parts, 1)[None]


def heads(length: int, count: int, dim: int) -> Tensor:
    return torch.randn(1, length, count, dim, device="cuda", dtype=torch.bfloat16).transpose(1, 2).requires_grad_()


def time_row(row: Row) -> None:
    q, k = (heads(length, count, row.dims[0]) for length, count in zip(row.lengths, row.heads, strict=False))
    inputs = [q, k] if row.dims[1] == 512 else [q, k, heads(k.shape[2], k.shape[1], row.dims[1])]
    v, d_out = inputs[-1][..., : row.dims[1]], heads(q.shape[2], q.shape[1], row.dims[1])
    mask = masks.indices(choose(row), row.size)
    if row.causal and row.size[1] > 1:  # a query's own block reaches into its future
        mask &= masks.causal()

    def backward_us(deterministic: bool) -> float:
        out = anymask.attention(q, k, v, mask, deterministic=deterministic)
        return gpu_us(functools.partial(torch.autograd.grad, out, inputs, d_out, retain_graph=True))

    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(anymask.attention(q, k, v, mask), inputs, d_out)
    extra = torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in (*inputs, d_out))
    lse = anymask.attention(q, k, v, mask, return_lse=True)[1]
    times = (
        gpu_us(lambda: anymask.attention(q, k, v, mask)),
        backward_us(False),
        backward_us(True),
        gpu_us(lambda: anymask.index_weights(q, k, lse, mask)),
    )
    print(f"{row.name:<23}", *(f"{us / 1e3:13.2f}" for us in times), f"{extra / 1e9:13.2f}")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    print(" " * 23, *(f"{name:>13}" for name in ("forward ms", "backward", "deterministic", "weights", "extra GB")))
    for own in ROWS:
        time_row(own)
