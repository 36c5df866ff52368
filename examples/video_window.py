"""Times a denoising step of a video transformer under a 3-D window, beside its stock attention over all tokens.

On a GPU the model has the size of Wan 2.1 1.3B, and the video is 81 frames of 480 x 832. The weights are random. A
pretrained model needs fine-tuning under a window, or a wider one, to keep its quality.
"""

import argparse
import math
import time
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor

import anymask
from anymask import masks


@torch.no_grad()
def seconds_for_step(model: Any, *inputs: Tensor) -> float:
    """Of the second of two."""
    for _ in range(2):
        start = time.perf_counter()
        model(*inputs).sample.sum().item()
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--radius", type=int, nargs=3, default=(3, 6, 6), help="in frames, rows and columns of tokens")
    radius = parser.parse_args().radius
    on_gpu = torch.cuda.is_available()
    (frames, rows, columns), heads, layers = ((21, 30, 52), 12, 30) if on_gpu else ((8, 16, 24), 1, 2)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    with torch.device("cuda" if on_gpu else "cpu"):
        wan = WanTransformer3DModel(num_attention_heads=heads, ffn_dim=8960 * heads // 12, num_layers=layers)
        wan = wan.type(dtype).eval()
        # A token is a patch of 2 x 2 latents.
        latents, text = torch.randn(1, 16, frames, 2 * rows, 2 * columns), torch.randn(1, 512, 4096)
        given = latents.to(dtype), torch.tensor([500]), text.to(dtype)
    print(f"{math.prod((frames, rows, columns))} tokens, {wan.num_parameters() / 1e9:.2f}B parameters")
    print(f"stock, over all tokens   {1e3 * seconds_for_step(wan, *given):8.1f} ms")
    anymask.diffusers.use(wan)
    print(f"anymask, over all tokens {1e3 * seconds_for_step(wan, *given):8.1f} ms")
    anymask.diffusers.use(wan, masks.neighborhood((frames, rows, columns), radius))
    print(f"anymask, in the window   {1e3 * seconds_for_step(wan, *given):8.1f} ms")
