"""Times on a GPU what an engine adds to plain decoding: sparse pages, large trees, a shared prefix, and the host."""

import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import anymask
from anymask import masks
from anymask._bench.timing import gpu_us, host_us

HEADS, KV_HEADS, DIM, PAGE_SIZE = 32, 8, 128, 16


def make_step(requests: int, context: int, new_tokens: int = 1) -> list[Tensor]:
    """The arguments of `paged_attention`, but for the mask."""
    table = torch.randperm(requests * context // PAGE_SIZE, device="cuda").int().view(requests, -1)
    shapes = [(requests, new_tokens, HEADS, DIM), *2 * [(table.numel(), PAGE_SIZE, KV_HEADS, DIM)]]
    qkv = [torch.randn(shape, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for shape in shapes]
    return [*qkv, table, torch.full((requests,), context, device="cuda", dtype=torch.int32)]


def compare(name: str, step: list[Tensor], mask: Any, **options: Any) -> None:
    plain = gpu_us(lambda: anymask.paged_attention(*step, masks.causal()))
    own = gpu_us(lambda: anymask.paged_attention(*step, mask, **options))
    print(f"{name:<46} {own:7.1f} us, {own / plain:4.2f} of causal's {plain:.1f}")


def compare_planned(name: str, step: list[Tensor], mask: anymask.Mask) -> None:
    compare(name, step, mask)
    compare("  the same, given its plan", step, anymask.plan_paged(mask, *step[:2], *step[3:]))


def time_masks() -> None:
    step = make_step(64, 4096)
    by_request, by_head = (torch.rand(64, n, 1, 4096 // PAGE_SIZE, device="cuda") < 0.25 for n in (1, KV_HEADS))
    for name, mask in {
        "a quarter of the pages, by keys": masks.keys(by_request[:, 0, 0].repeat_interleave(PAGE_SIZE, 1)),
        "a quarter for each head, by blocks": masks.blocks(by_head, (1, PAGE_SIZE)),
    }.items():
        compare_planned(name, step, mask)
    parents = torch.tensor([-1, *(random.Random(node).randrange(node) for node in range(1, 1024))], device="cuda")
    compare_planned(
        "a tree of 1,024 under a window", make_step(1, 4096, 1024), masks.tree(parents) & masks.sliding_window(4096)
    )
    step = make_step(64, 8192 + 256)
    step[3][:, : 8192 // PAGE_SIZE] = step[3][0, : 8192 // PAGE_SIZE].clone()
    compare("64 requests that share 8k keys, and have 256", step, masks.causal(), shared_prefix=8192)


def time_host() -> None:
    step, x = make_step(4, 2048), torch.randn(1, 8, 128, DIM, device="cuda", dtype=torch.bfloat16)
    calls: list[tuple[Callable[..., Any], list[Tensor]]] = [
        (anymask.paged_attention, step),
        (anymask.attention, [x] * 3),
    ]
    for function, arguments in calls:
        plain = host_us(functools.partial(function, *arguments, masks.causal()))
        prepared = host_us(anymask.prepare(function, *arguments, masks.causal()))
        print(f"host time of {function.__name__:<33} {plain:7.1f} us, {prepared:.1f} if prepared")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    time_masks()
    time_host()
