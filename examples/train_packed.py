"""Trains a small byte-level transformer on packed real text, with anymask and with PyTorch's attention under the
dense mask. Both start from the same weights and see the same batches, so their losses should follow each other."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anymask
import corpus
from anymask import masks
from anymask.token_drop import RandomTokenDrop

Attend = Callable[..., Tensor]
HEAD_DIM = 64
LONGEST_DOCUMENT = 1024


class Size(NamedTuple):
    length: int
    width: int
    layers: int


def with_dense_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


def split_heads(x: Tensor) -> Tensor:
    return x.view(*x.shape[:2], -1, HEAD_DIM).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self, width: int, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, mask: object) -> Tensor:
        q, k, v = map(split_heads, self.qkv(x).chunk(3, -1))
        x = x + self.out(self.attend(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class Transformer(nn.Module):
    def __init__(self, size: Size, dense: bool = False, drop: float = 0.0) -> None:
        super().__init__()
        self.dense = dense
        self.bytes = nn.Embedding(256, size.width)
        self.positions = nn.Embedding(LONGEST_DOCUMENT, size.width)
        self.layers = nn.ModuleList(
            Layer(size.width, with_dense_mask if dense else anymask.attention) for _ in range(size.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, 256))
        for n in range(1, size.layers - 1) if drop else ():
            self.layers[n] = RandomTokenDrop(self.layers[n], keep=max(1, round(size.length * (1 - drop))))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.bytes(tokens) + self.positions(positions)
        mask = masks.causal() & masks.documents_from_positions(positions)
        heads, length = split_heads(x), tokens.shape[1]
        prepared = mask.to_dense(1, 1, length, length) if self.dense else anymask.plan(mask, heads, heads)
        for layer in self.layers:
            x = layer(x, mask if isinstance(layer, RandomTokenDrop) else prepared)  # which narrows it to its tokens
        return self.head(x)  # type: ignore[no-any-return]


def batches(steps: int, length: int, device: str) -> Tensor:
    """[steps, 3, 1, length]: the bytes, their positions and the bytes that follow, of documents packed end to end."""
    generator = torch.Generator().manual_seed(0)
    text = torch.tensor(list(" ".join(corpus.texts().values()).encode()))
    pieces, total = [], 0
    while total < steps * length:
        size = int(torch.randint(32, min(LONGEST_DOCUMENT, length // 2), (), generator=generator))
        start = int(torch.randint(len(text) - size - 1, (), generator=generator))
        pieces.append(torch.stack([text[start : start + size], torch.arange(size), text[start + 1 : start + size + 1]]))
        total += size
    return torch.cat(pieces, 1)[:, : steps * length].reshape(3, steps, 1, length).transpose(0, 1).to(device)


def train(name: str, make_model: Callable[[], nn.Module], data: Tensor) -> tuple[list[float], float]:
    """Each step's loss, and the median milliseconds per step."""
    torch.manual_seed(0)
    model = make_model().to(data.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4 if data.is_cuda else 1e-3, fused=data.is_cuda)
    losses, times = [], []
    for step, (tokens, positions, targets) in enumerate(data, 1):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16, enabled=data.is_cuda):
            loss = F.cross_entropy(model(tokens, positions)[0], targets[0])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        times.append(1e3 * (time.perf_counter() - start))
        if sys.stderr.isatty():
            print(f"\r{name}: step {step} of {len(data)}\033[K", end="\r" * (step == len(data)), file=sys.stderr)
    return losses, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument(
        "--drop", type=float, default=0, help="also train with this share of tokens dropped in the middle layers"
    )
    args = parser.parse_args()
    if not 0 <= args.drop < 1:
        parser.error(f"--drop is {args.drop}, but must be at least 0 and less than 1")
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}, but must be at least 1")
    device = corpus.best_device()
    size = Size(16384, 2048, 8) if device == "cuda" else Size(1024, 128, 4)
    models = {"dense mask": lambda: Transformer(size, dense=True), "anymask": lambda: Transformer(size)}
    if args.drop:
        models["dropping"] = lambda: Transformer(size, drop=args.drop)
    data = batches(args.steps, size.length, device)
    print(f"{size} on {device}", flush=True)
    runs = {name: train(name, make_model, data) for name, make_model in models.items()}

    print(f"{'steps':>11}", *(f"{name:>12}" for name in runs))
    stride, gap = max(args.steps // 10, 1), 0.0
    for first in range(0, args.steps, stride):
        means = [statistics.fmean(losses[first : first + stride]) for losses, _ in runs.values()]
        gap = max(gap, abs(means[1] / means[0] - 1))
        print(f"{f'{first + 1}-{min(first + stride, args.steps)}':>11}", *(f"{mean:12.4f}" for mean in means))
    print("ms per step", *(f"{ms:12.2f}" for _, ms in runs.values()))
    if not gap < 0.03:
        sys.exit(f"The losses part by {gap:.1%}.")


if __name__ == "__main__":
    main()
