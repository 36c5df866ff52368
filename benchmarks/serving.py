"""Times serving on a GPU: decoding, draft trees, latent attention, prefill chunks, 8 bits and `key_weights`."""

import functools
import random
from typing import NamedTuple

import torch
from torch import Tensor

import anymask
from anymask import masks
from anymask._bench.run import gpu_us

E4M3 = torch.float8_e4m3fn


class Step(NamedTuple):
    """Each request has between half and one and a half times `context`, unless it is alone."""

    name: str
    requests: int
    context: int
    new_tokens: int = 1
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page_size: int = 16
    tree: bool = False
    cache_type: torch.dtype = torch.bfloat16
    chosen: int = 0  # each new token lists so many keys


STEPS = [
    Step("decode-64x4k", 64, 4096),
    Step("decode-64x4k, FP8 cache", 64, 4096, cache_type=E4M3),
    Step("decode-64x4k, pages of 1", 64, 4096, page_size=1),
    Step("decode-64x4k, head dim 64", 64, 4096, heads=64, dim=64),
    Step("decode-256x512", 256, 512),
    Step("decode-1x128k", 1, 131072),
    Step("decode-4x2k", 4, 2048),
    Step("chain-4-32x8k", 32, 8192, 4),
    Step("chain-32-32x8k", 32, 8192, 32),
    Step("tree-32-32x8k", 32, 8192, 32, tree=True),
    Step("prefill-2k-4x8k", 4, 8192, 2048),
    Step("latent-16h", 128, 4096, 1, 16, 1, 576, 64),
    Step("latent-16h, FP8 cache", 128, 4096, 1, 16, 1, 576, 64, cache_type=E4M3),
    Step("latent-128h-mtp2", 128, 4096, 2, 128, 1, 576, 64),
    Step("latent-chosen", 64, 16384, 2, 128, 1, 576, 64, chosen=2048),
]


def heads(batch: int, length: int, count: int, dim: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(batch, length, count, dim, device="cuda", dtype=torch.bfloat16).to(dtype).transpose(1, 2)


def time_step(s: Step, backend: str | None = None) -> None:
    rng = torch.Generator().manual_seed(0)
    lengths = (
        (s.context * (0.5 + torch.rand(s.requests, generator=rng) if s.requests > 1 else torch.ones(1))).int().cuda()
    )
    pages = -(-int(lengths.max()) // s.page_size)
    table = torch.randperm(s.requests * pages, generator=rng).view(s.requests, pages).int().cuda()
    q, k = (
        heads(s.requests, s.new_tokens, s.heads, s.dim),
        heads(table.numel(), s.page_size, s.kv_heads, s.dim, s.cache_type),
    )
    v = k[..., :512] if s.dim == 576 else k.clone()
    parents = [-1, *(random.Random(node).randrange(node) for node in range(1, s.new_tokens))]
    mask = masks.tree(torch.tensor(parents, device="cuda")) if s.tree else masks.causal()
    if s.chosen:
        chosen = torch.stack([torch.randperm(length, generator=rng)[: s.chosen] for length in lengths.tolist()])
        mask = masks.indices(chosen.int().cuda()[:, None].expand(-1, s.new_tokens, -1))
    us = gpu_us(functools.partial(anymask.paged_attention, q, k, v, table, lengths, mask, backend=backend))
    keys = s.requests * s.chosen or int(lengths.sum())
    size = keys * s.kv_heads * s.dim * k.element_size() * (1 if s.dim == 576 else 2)
    pairs = (keys - s.requests * (s.new_tokens - 1) / 2) * s.new_tokens * s.heads
    print(
        f"{s.name:<26} {us:7.1f} us {size / us / 1e6:5.2f} TB/s {2e-6 * pairs * (s.dim + v.shape[3]) / us:5.0f} TFLOP/s"
    )


def time_attention() -> None:
    for length in 4096, 16384:
        for name, mask, share in ("full", None, 1), ("causal", masks.causal(), 0.5):
            q, k, v = (heads(16384 // length, length, 16, 128, E4M3) for _ in range(3))
            us = gpu_us(functools.partial(anymask.attention, q, k, v, mask))
            label, rate = f"FP8 {name}-{length // 1024}k", 4e-6 * share * q.numel() * length / us
            print(f"{label:<26} {us:7.1f} us {rate:16.0f} TFLOP/s")
    q, k = heads(4, 4096, 16, 128), heads(4, 4096, 16, 128)
    lse = anymask.attention(q, k, k, masks.causal(), return_lse=True)[1]
    print(f"{'key_weights, causal-4k':<26} {gpu_us(lambda: anymask.key_weights(q, k, lse, masks.causal())):7.1f} us")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for step in STEPS:
        time_step(step)
    time_attention()
