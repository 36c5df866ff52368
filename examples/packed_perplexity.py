"""Runs GPT-2 on several texts packed into one sequence, with anymask in every layer.

Each text's perplexity is printed beside that from running it alone with the model's own attention.
"""

import argparse
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import anymask
import corpus
from anymask import masks

MODEL = "openai-community/gpt2"
TOKENS_BY_TOPIC = {"assert": 150, "break": 110, "lambda": 130, "naming": 400, "truth": 170, "while": 64}


class PackedAttention:
    """An attention function for transformers. It plans its mask in the first layer, and reuses the plan."""

    def __init__(self, mask: anymask.Mask) -> None:
        self.mask = mask
        self.plan: anymask.Plan | None = None
        self.inputs: list[tuple[Tensor, Tensor, Tensor]] = []

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
        self.inputs.append((q, k, v))
        self.plan = self.plan or anymask.plan(self.mask, q, k)
        return anymask.attention(q, k, v, self.plan, scale=options.get("scaling")).transpose(1, 2), None


def perplexity(logits: Tensor, tokens: Tensor) -> float:
    return float(F.cross_entropy(logits[:-1].float(), tokens[1:]).exp())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--save", help="write every third layer's q, k and v here, for real_scores.py")
    args = parser.parse_args()
    device = corpus.best_device()
    dtype = torch.float16 if device == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device).eval()
    tokenizer, all_texts = AutoTokenizer.from_pretrained(args.model), corpus.texts()
    texts = [
        torch.tensor(tokenizer.encode(all_texts[topic], truncation=True, max_length=count), device=device)
        for topic, count in TOKENS_BY_TOPIC.items()
    ]
    alone = [perplexity(model(tokens[None]).logits[0], tokens) for tokens in texts]

    ids = torch.cat([torch.full_like(tokens, n) for n, tokens in enumerate(texts)])[None]
    positions = torch.cat([torch.arange(len(tokens), device=device) for tokens in texts])[None]
    attend = PackedAttention(masks.causal() & masks.documents(ids))
    AttentionInterface.register("packed", attend)
    model.set_attn_implementation("packed")
    logits = model(torch.cat(texts)[None], position_ids=positions, use_cache=False).logits[0]
    packed = list(map(perplexity, logits.split([len(tokens) for tokens in texts]), texts))

    print(f"{args.model} on {device}: {ids.numel()} tokens, {len(attend.inputs)} layers under {attend.mask}")
    print(f"{'text':<8} {'tokens':>6} {'alone':>10} {'packed':>10}")
    for topic, tokens, expected, got in zip(TOKENS_BY_TOPIC, texts, alone, packed, strict=True):
        print(f"{topic:<8} {len(tokens):6} {expected:10.4f} {got:10.4f}")
    if args.save:
        layers = {n: [x.half().cpu() for x in qkv] for n, qkv in enumerate(attend.inputs) if n % 3 == 1}
        torch.save({"ids": ids.cpu(), "layers": layers}, args.save)
    difference = max(abs(got / expected - 1) for expected, got in zip(alone, packed, strict=True))
    print(f"The largest relative difference is {difference:.1e}.")
    if not attend.inputs or not difference < (1e-4 if dtype == torch.float32 else 2e-2):
        sys.exit("They disagree.")


if __name__ == "__main__":
    main()
