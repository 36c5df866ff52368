"""Measures anymask's error on a real model's queries, keys and values, whose scores are far from Gaussian.

    python examples/packed_perplexity.py --save layers.pt
    python examples/real_scores.py layers.pt

Errors are the largest against float64, beside those of plain attention in the same 16-bit type.
"""

import argparse
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import anymask
import corpus
from anymask import masks


def results(attend: Callable[..., Tensor], inputs: list[Tensor], d_out: Tensor) -> list[Tensor]:
    """The output, dq, dk and dv."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves)
    return [x.detach().double() for x in (out, *torch.autograd.grad(out, leaves, d_out.to(out.dtype)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    device = corpus.best_device()
    saved = torch.load(parser.parse_args().file, map_location=device)
    mask, length = masks.causal() & masks.documents(saved["ids"]), saved["ids"].shape[1]
    visible = mask.to_dense(1, 1, length, length)

    def scores(q: Tensor, k: Tensor) -> Tensor:
        return (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * float(q.shape[-1] ** -0.5)

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scores(q, k).where(visible, -torch.inf).softmax(-1).to(v.dtype) @ v

    print(f"On {device}. Each pair is anymask's error / plain attention's.")
    torch.manual_seed(0)
    within_bounds = True
    for layer, stored in saved["layers"].items():
        for dtype in (torch.bfloat16, torch.float16):
            inputs = [x.to(dtype) for x in stored]
            d_out = torch.randn_like(inputs[0])
            exact = results(plain, [x.double() for x in inputs], d_out)
            ours = results(lambda q, k, v: anymask.attention(q, k, v, mask), inputs, d_out)
            words = [f"layer {layer:2} {dtype!s:<14} |score| <= {scores(*inputs[:2]).abs().max():5.0f}"]
            for name, truth, *both in zip(
                ("out", "dq", "dk", "dv"), exact, ours, results(plain, inputs, d_out), strict=True
            ):
                error, allowed = (float((x - truth).abs().max()) for x in both)
                within_bounds &= error <= (2 if name == "out" else 3) * allowed
                words.append(f"{name} {error:.1e} / {allowed:.1e}")
            print("  ".join(words))
    if not within_bounds:
        sys.exit("An error is over twice plain attention's, or for a gradient three times.")


if __name__ == "__main__":
    main()
