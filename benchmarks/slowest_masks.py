"""Draws random mask expressions and lengths, and prints those that cost the most over no mask at all, given a plan."""

import argparse
import functools
import operator
import random
from collections.abc import Callable

import torch
from torch import Tensor

import anymask
from anymask import Mask, masks
from anymask._bench.timing import gpu_us
from anymask._bench.workloads import segments

HEADS, DIM = 16, 128


def draw_kind(rng: random.Random, q_len: int, kv_len: int) -> tuple[str, Mask]:
    width, share = 2 ** rng.randint(3, 12), rng.choice([0.1, 0.5, 0.9])
    size, query = 2 ** rng.randint(3, 7), torch.arange(kv_len - q_len, kv_len, device="cuda")

    def flags(*shape: int) -> Tensor:
        return torch.rand(shape, device="cuda") < share

    def intervals() -> Mask:
        starts = torch.randint(kv_len, (1, 1, q_len, 2), device="cuda")
        return masks.intervals(starts, starts + width)

    kinds: dict[str, Callable[[], Mask]] = {
        "causal": masks.causal,
        f"window {width}": lambda: masks.window(width, width),
        f"chunks of {width}": lambda: masks.chunked(width),
        f"prefix {width}": lambda: masks.prefix(width),
        f"documents of {width}": lambda: masks.documents(segments(kv_len, width, torch.Generator()).cuda()),
        f"{size} interleaved ids": lambda: masks.documents(torch.randint(size, (kv_len,), device="cuda")),
        f"{share:.0%} of keys": lambda: masks.keys(flags(1, kv_len)),
        f"{share:.0%} of blocks of {size}": lambda: masks.blocks(flags(-(-q_len // size), -(-kv_len // size)), size),
        f"{share:.0%} of pairs": lambda: masks.dense(flags(q_len, kv_len)),
        f"intervals of {width}": intervals,
        f"every {size}th key": lambda: masks.documents(query % size, torch.arange(kv_len, device="cuda") % size),
    }
    name = rng.choice(list(kinds))
    return name, kinds[name]()


def draw_mask(rng: random.Random, q_len: int, kv_len: int, depth: int) -> tuple[str, Mask]:
    form = rng.choice(["&", "&", "|", "~", "kind"]) if depth else "kind"
    if form == "kind":
        return draw_kind(rng, q_len, kv_len)
    name, mask = draw_mask(rng, q_len, kv_len, depth - 1)
    if form == "~":
        return f"~({name})", ~mask
    other_name, other = draw_mask(rng, q_len, kv_len, depth - 1)
    return f"({name} {form} {other_name})", (operator.and_ if form == "&" else operator.or_)(mask, other)


def times(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None) -> list[float]:
    """Forward, and backward unless it is a decode step."""
    attend = functools.partial(anymask.attention, q, k, v, anymask.plan(mask, q, k))
    if not q.requires_grad:
        return [gpu_us(attend)]
    out = attend()
    return [gpu_us(attend), gpu_us(functools.partial(torch.autograd.grad, out, (q, k, v), out, retain_graph=True))]


def trial(seed: int) -> tuple[list[float], str]:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    decodes = rng.random() < 0.2
    kv_len = int(2 ** rng.uniform(12, 20 if decodes else 15))
    q_len = 1 if decodes else kv_len
    q, k, v = (
        torch.randn(1, HEADS, length, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=not decodes)
        for length in (q_len, kv_len, kv_len)
    )
    name, mask = draw_mask(rng, q_len, kv_len, 2)
    ratios = [masked / plain for masked, plain in zip(times(q, k, v, mask), times(q, k, v, None), strict=True)]
    return ratios, f"seed {seed}, {q_len} x {kv_len}: {name}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--masks", type=int, default=40, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0, help="that of the first")
    arguments = parser.parse_args()
    results = sorted(map(trial, range(arguments.seed, arguments.seed + arguments.masks)), key=lambda x: -max(x[0]))
    print(f"{torch.cuda.get_device_name()}: time over that with no mask, forward and backward")
    for own, description in results[:12]:
        print(f"{' '.join(f'{ratio:5.2f}' for ratio in own):<12} {description}")
    print(f"{sum(max(own) > 1.25 for own, _ in results)} of {len(results)} are over 1.25")
