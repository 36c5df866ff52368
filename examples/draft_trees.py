"""Generates text from SmolLM2-135M with a paged cache, and verifies a tree of guessed tokens at each step.

The guesses are what followed the last tokens earlier in the text. All requests share each step, whatever their trees.
The result is compared with the model's own greedy decoding.
"""

import argparse
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

import anymask
from anymask import masks

MODEL = "HuggingFaceTB/SmolLM2-135M"
PAGE_SIZE, MOST_NODES, GUESSES, GUESS_LENGTH = 16, 16, 3, 5
PROMPTS = [
    "def add(a, b):\n    return a + b\n\ndef subtract(a, b):\n    return a - b\n\ndef multiply",
    "The capital of France is Paris. The capital of Spain is Madrid. The capital of",
    "Once upon a time",
]


@dataclass
class Request:
    text: list[int]
    cached: int = 0  # the tokens before this are in the cache
    tokens: list[int] = field(default_factory=list)  # of the tree, whose root is the last of the text
    parents: list[int] = field(default_factory=list)

    def child(self, node: int, token: int) -> int | None:
        return next(
            (n for n, pair in enumerate(zip(self.parents, self.tokens, strict=True)) if pair == (node, token)), None
        )

    def guess(self) -> None:
        self.tokens, self.parents = [self.text[-1]], [-1]
        earlier = [n for n, token in enumerate(self.text[:-1]) if token == self.text[-1]]
        for place in earlier[-GUESSES:]:
            node = 0
            for token in self.text[place + 1 : place + 1 + GUESS_LENGTH]:
                if self.child(node, token) is None:
                    self.tokens.append(token)
                    self.parents.append(node)
                node = self.child(node, token) or 0

    def positions(self) -> list[int]:
        """Of the text that is not yet cached, and then of the nodes, each by its depth."""
        nodes = [len(self.text) - 1]
        for parent in self.parents[1:]:
            nodes.append(nodes[parent] + 1)
        return [*range(self.cached, len(self.text) - 1), *nodes]

    def accept(self, wanted: list[int]) -> list[int]:
        """Follows the model's choice after each node as far as the tree goes, and gives that path."""
        path = [0]
        while (node := self.child(path[-1], wanted[path[-1]])) is not None:
            path.append(node)
        self.text += [wanted[node] for node in path]
        self.cached = len(self.text) - 1
        return path


class Engine:
    def __init__(self, model: Any, requests: int, most_tokens: int) -> None:
        config, self.model = model.config, model
        pages = -(-(most_tokens + MOST_NODES) // PAGE_SIZE)
        shape = config.num_hidden_layers, 2, requests * pages, config.num_key_value_heads, PAGE_SIZE, config.head_dim
        self.caches = torch.empty(shape, device=model.device, dtype=model.dtype)
        self.table = torch.randperm(requests * pages, device=model.device).view(requests, pages)
        self.slots = (self.table[..., None] * PAGE_SIZE + self.ints([*range(PAGE_SIZE)])).flatten(1)  # by position
        self.new: dict[int, tuple[Tensor, Tensor]] = {}
        transformers.AttentionInterface.register("paged", self.attend)
        model.set_attn_implementation("paged")

    def ints(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self.model.device)

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, *unused: Any, **rest: Any) -> tuple[Tensor, None]:
        self.new[module.layer_idx] = k, v
        k_cache, v_cache = self.caches[module.layer_idx]
        anymask.append_to_cache(k, v, k_cache, v_cache, self.table, self.lengths, q_offsets=self.offsets)
        out = anymask.paged_attention(q, k_cache, v_cache, self.table, self.lengths, self.mask, q_offsets=self.offsets)
        return out.transpose(1, 2), None

    def step(self, requests: list[Request]) -> None:
        for r in requests:
            r.guess()
        tokens = [r.text[r.cached : -1] + r.tokens for r in requests]
        parents = [r.parents + [-1] * (MOST_NODES - len(r.parents)) for r in requests]
        self.mask = masks.tree(self.ints(parents), self.ints([len(r.tokens) for r in requests]))
        self.offsets = self.ints([0, *itertools.accumulate(map(len, tokens))])
        self.lengths = self.ints([len(r.text) - 1 + len(r.tokens) for r in requests])
        ids, positions = (self.ints([[*itertools.chain(*x)]]) for x in (tokens, [r.positions() for r in requests]))
        wanted = self.model(ids, position_ids=positions, use_cache=False).logits[0].argmax(-1).tolist()

        # The accepted nodes move up to follow the text, and the others are left to be overwritten.
        slots = torch.full_like(ids, -1)
        for r, own_slots, end in zip(requests, self.slots, self.offsets[1:].tolist(), strict=True):
            root = end - len(r.tokens)
            path = self.ints(r.accept(wanted[root:end]))
            slots[0, root + path] = own_slots[r.cached - len(path) : r.cached]
        for layer, (k, v) in self.new.items():
            anymask.append_to_cache(k, v, self.caches[layer, 0], self.caches[layer, 1], slots=slots)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=40, help="to generate for each prompt")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", default=MODEL, help="a Llama-shaped model")
    args = parser.parse_args()
    dtype = torch.float32 if args.device == "cpu" else torch.float16
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)

    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    greedy = {"max_new_tokens": args.tokens, "do_sample": False, "eos_token_id": None}
    inputs = [torch.tensor([prompt], device=args.device) for prompt in prompts]
    expected = [model.generate(x, attention_mask=torch.ones_like(x), **greedy)[0].tolist() for x in inputs]

    requests, steps = [Request(list(prompt)) for prompt in prompts], 0
    engine = Engine(model, len(requests), max(map(len, prompts)) + args.tokens * (GUESS_LENGTH + 1))
    while any(len(r.text) < len(text) for r, text in zip(requests, expected, strict=True)):
        engine.step(requests)
        steps += 1
    for r, text in zip(requests, expected, strict=True):
        print(tokenizer.decode(r.text[: len(text)]), end="\n\n")
    made = sum(len(r.text) - len(prompt) for r, prompt in zip(requests, prompts, strict=True))
    same = all(r.text[: len(text)] == text for r, text in zip(requests, expected, strict=True))
    print(f"{made / steps / len(requests):.2f} tokens for each request and step, in {dtype}")
    print("They equal greedy decoding." if same else "They differ from greedy decoding.")
    if not same and dtype == torch.float32:  # in 16 bits, near ties may go either way
        raise SystemExit(1)


if __name__ == "__main__":
    main()
