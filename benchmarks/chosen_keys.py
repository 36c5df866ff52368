"""What the suite `chosen` leaves out: the deterministic backward pass, `index_weights`, and the memory of a step."""

import functools

import torch

import anymask
from anymask._bench.chosen import CHOICES, Choice, N
from anymask._bench.measure import Inputs
from anymask._bench.timing import gpu_us

LONGER = [
    Choice("mla-16h, 320k keys", (8192, 10 * N), (16, 1, 1), (576, 512), 2048),
    Choice("mla-16h, 128k tokens", (4 * N, 4 * N), (16, 1, 1), (576, 512), 2048),
]


def time_row(choice: Choice) -> None:
    w = choice.workload("cuda", 0)
    given, mask = Inputs(w, "cuda", torch.bfloat16, backward=True), w.mask()
    q, k, v = given.qkv
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(anymask.attention(q, k, v, mask), given.leaves, given.d_out)
    extra = torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in (*given.leaves, given.d_out))
    out, lse = anymask.attention(q, k, v, mask, deterministic=True, return_lse=True)
    backward = gpu_us(functools.partial(torch.autograd.grad, out, given.leaves, given.d_out, retain_graph=True), 1)
    weights = gpu_us(lambda: anymask.index_weights(q, k, lse, mask))
    print(f"{w.name:<23} {backward / 1e3:16.2f} {weights / 1e3:16.2f} {extra / 1e9:16.2f}")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    print(" " * 23, *(f"{name:>16}" for name in ("deterministic ms", "weights ms", "extra GB")))
    for own in CHOICES + LONGER:
        time_row(own)
