"""Times windows on images and videos on a GPU, in bfloat16 at head dim 128."""

import functools
import math

import torch

import anymask
from anymask import masks
from anymask._bench.run import gpu_us

VIDEO, IMAGE, LONG_VIDEO = (21, 30, 52), (256, 256), (30, 48, 80)
NEAR_IN_VIDEO = masks.neighborhood(VIDEO, (3, 6, 6))

# Each has its mask, its tokens and its heads.
ROWS = {
    "video": (NEAR_IN_VIDEO, math.prod(VIDEO), 12),
    "video-and-text": (masks.with_global_tokens(NEAR_IN_VIDEO, after=256), math.prod(VIDEO) + 256, 12),
    "text-and-image": (masks.with_global_tokens(masks.neighborhood((128, 128), 8), 256), 128 * 128 + 256, 12),
    "natten-2d": (masks.natten(IMAGE, 80), math.prod(IMAGE), 24),
    "natten-2d-strided": (masks.natten(IMAGE, 80, 16), math.prod(IMAGE), 24),
    "natten-3d": (masks.natten(LONG_VIDEO, (18, 24, 24)), math.prod(LONG_VIDEO), 24),
    "natten-3d-strided": (masks.natten(LONG_VIDEO, (18, 24, 24), (16, 8, 8)), math.prod(LONG_VIDEO), 24),
}


def time_row(name: str, mask: anymask.Mask, length: int, heads: int) -> None:
    q, k, v, d_out = (
        torch.randn(1, length, heads, 128, device="cuda", dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
        for _ in range(4)
    )
    attend = functools.partial(anymask.attention, q, k, v, mask)
    backward = functools.partial(torch.autograd.grad, attend(), (q, k, v), d_out, retain_graph=True)
    share = anymask.explain(q, k, v, mask).visible_share
    print(f"{name:<18} {gpu_us(attend) / 1e3:11.3f} {gpu_us(backward) / 1e3:11.3f} {share:11.0%}")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    print(" " * 18, *(f"{name:>11}" for name in ("forward ms", "backward", "visible")))
    for own, row in ROWS.items():
        time_row(own, *row)
