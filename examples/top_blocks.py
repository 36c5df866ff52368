"""Runs a pretrained model with sparse attention: each query chooses its top blocks of keys, anew in every layer.

Perplexity and time are printed beside those of full attention. The model was not trained for this.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import anymask
import corpus
from anymask import masks

MODEL = "HuggingFaceTB/SmolLM2-135M"
BLOCK = 64
Result = TypeVar("Result")


def top_blocks(q: Tensor, k: Tensor, count: int) -> Tensor:
    """[B, Hkv, Lq, count]: the blocks whose mean keys get the most weight from the query heads of each key head."""
    pooled = k.unflatten(2, (-1, BLOCK)).mean(3)
    scores = q.unflatten(1, (k.shape[1], -1)) @ pooled[:, :, None].mT * q.shape[3] ** -0.5
    own = torch.arange(q.shape[2], device=q.device)[:, None] // BLOCK
    blocks = torch.arange(pooled.shape[2], device=q.device)
    # A query's own block has keys from its future, which must not sway the choice.
    weights = scores.masked_fill(blocks >= own, -torch.inf).softmax(-1).sum(2).nan_to_num()
    # Models lean on the first token, as a sink, and on the nearest ones.
    always = (blocks == 0) | (blocks == own) | (blocks == own - 1)
    chosen: Tensor = weights.masked_fill(always, torch.inf).topk(min(count, len(blocks))).indices
    return chosen


class SparseAttention:
    """An attention function for transformers, which keeps the time that it takes. With no `count`, it sees all."""

    def __init__(self, count: int | None) -> None:
        self.count = count
        self.seconds = {"choosing": 0.0, "attention": 0.0}

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
        mask = masks.causal()
        if count := self.count:
            mask &= masks.indices(self.timed("choosing", lambda: top_blocks(q, k, count)), (1, BLOCK))
        out = self.timed("attention", lambda: anymask.attention(q, k, v, mask, scale=options.get("scaling")))
        return out.transpose(1, 2), None

    def timed(self, name: str, call: Callable[[], Result]) -> Result:
        wait: Callable[[], None] = torch.cuda.synchronize if torch.cuda.is_initialized() else torch.cpu.synchronize
        wait()
        start = time.perf_counter()
        result = call()
        wait()
        self.seconds[name] += time.perf_counter() - start
        return result


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--tokens", type=int, default=8192, help=f"a multiple of {BLOCK}")
    parser.add_argument("--top", type=int, nargs="+", default=[32, 16, 8], help="the blocks that each query chooses")
    args = parser.parse_args()
    device = corpus.best_device()
    text = AutoTokenizer.from_pretrained(args.model).encode(corpus.texts()["specialnames"], verbose=False)
    if not 0 < args.tokens <= len(text) or args.tokens % BLOCK != 0:
        parser.error(f"--tokens must be a multiple of {BLOCK}, up to {len(text)}")
    if min(args.top) < 3:
        parser.error("--top must be at least 3, for the first block and the nearest two")
    tokens = torch.tensor([text[: args.tokens]], device=device)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device).eval()

    print(f"{args.model} on {device}: {args.tokens} tokens in blocks of {BLOCK}. Times are of all layers.")
    print(f"{'blocks':<8} {'perplexity':>10} {'attention ms':>13} {'choosing ms':>12}")
    for count in [None, *args.top]:
        for _ in range(2 if device == "cuda" else 1):  # a GPU loads its kernels in the first run
            AttentionInterface.register("sparse", attend := SparseAttention(count))
            model.set_attn_implementation("sparse")
            perplexity = model(tokens, labels=tokens, use_cache=False).loss.exp()
        ms = {name: 1e3 * seconds for name, seconds in attend.seconds.items()}
        print(f"{count or 'all':<8} {perplexity:10.3f} {ms['attention']:13.1f} {ms['choosing']:12.1f}")


if __name__ == "__main__":
    main()
