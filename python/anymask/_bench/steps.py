"""The suite of `paged_attention`: one step of generation, causal among its new tokens."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import masks
from .._mask import Mask
from .chosen import Choice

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
    fp8: str = ""  # "cache"; or "all", for the queries and P too
    tree: bool = False
    chosen: int = 0  # each new token lists so many keys

    @property
    def is_latent(self) -> bool:
        return self.dim == 576


def decode(device: str, seed: int) -> Iterator[Step]:
    yield Step("decode-64x4k", 64, 4096)
    yield Step("decode-64x4k-fp8", 64, 4096, fp8="cache")
    yield Step("decode-64x4k-pages-of-1", 64, 4096, page_size=1)
    yield Step("decode-64x4k-d64", 64, 4096, heads=64, dim=64)
    yield Step("decode-256x512", 256, 512)
    yield Step("decode-1x128k", 1, 131072)
    yield Step("decode-4x2k", 4, 2048)
    yield Step("chain-4-32x8k", 32, 8192, 4)
    yield Step("chain-32-32x8k", 32, 8192, 32)
    yield Step("tree-32-32x8k", 32, 8192, 32, tree=True)
    yield Step("latent-16h", 128, 4096, 1, 16, 1, 576, 64)
    yield Step("latent-128h", 128, 4096, 2, 128, 1, 576, 64)
    yield Step("latent-16h-fp8", 128, 4096, 1, 16, 1, 576, 64, fp8="all")
    yield Step("latent-128h-fp8", 128, 4096, 2, 128, 1, 576, 64, fp8="all")
    yield Step("latent-chosen", 64, 16384, 2, 128, 1, 576, 64, chosen=2048)
    yield Step("prefill-4x2k", 4, 8192, 2048, page_size=128)


class Batch:
    """A step's tensors, as `[requests or pages, tokens, heads, dim]`."""

    def __init__(self, s: Step, dtype: torch.dtype, seed: int) -> None:
        def draw(*shape: int, narrow: bool) -> Tensor:
            return torch.randn(*shape, s.dim, device="cuda", dtype=dtype).to(E4M3 if narrow else dtype)

        rng = torch.Generator().manual_seed(seed)
        spread = 0.5 + torch.rand(s.requests, generator=rng) if s.requests > 1 else torch.ones(1)
        self.step, self.lengths = s, (s.context * spread).int().cuda()
        pages = -(-int(self.lengths.max()) // s.page_size)
        self.table = torch.randperm(s.requests * pages, generator=rng).view(s.requests, pages).int().cuda()
        self.q = draw(s.requests, s.new_tokens, s.heads, narrow=s.fp8 == "all")
        self.k = draw(s.requests * pages, s.page_size, s.kv_heads, narrow=bool(s.fp8))
        self.v = self.k[..., :512] if s.is_latent else draw(*self.k.shape[:3], narrow=bool(s.fp8))
        self.parents = [-1, *(random.Random(node + seed).randrange(node) for node in range(1, s.new_tokens))]
        if s.chosen:
            choices = (Choice("", (s.new_tokens, n), (1, 1, 1), (0, 0), s.chosen) for n in self.lengths.tolist())
            self.lists = torch.cat([choice.draw("cuda", seed + n) for n, choice in enumerate(choices)])

    def mask(self) -> Mask:
        if self.step.tree:
            return masks.tree(torch.tensor(self.parents, device="cuda"))
        return masks.indices(self.lists) if self.step.chosen else masks.causal()

    def exact_last_token(self) -> Tensor:
        """Of the last request, as `[heads, dim]` in float32."""
        s, length = self.step, int(self.lengths[-1])
        seen = self.lists[-1, 0, -1].long() if s.chosen else self.mask().to_dense(1, 1, s.new_tokens, length)[0, 0, -1]
        pages = (x.view(torch.uint8)[self.table[-1]].view(x.dtype) for x in (self.k, self.v))
        k, v = (x.float().flatten(0, 1)[:length][seen].transpose(0, 1) for x in pages)
        scores = self.q[-1, -1].float().view(s.kv_heads, -1, s.dim) @ k.mT * s.dim**-0.5
        return torch.flatten(scores.softmax(-1) @ v, 0, 1)
