"""Trains on sampled answers that share a prompt, with one copy of the prompt, and compares that with a batch of copies.

The model is a Llama with random weights. Both ways give the same loss and gradients.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import anymask
from anymask import masks

VOCABULARY = 32000


def loss_with_copies(model: Any, prompt: Tensor, answers: Tensor) -> Tensor:
    model.set_attn_implementation("sdpa")
    batch = torch.cat([prompt.expand(len(answers), -1), answers], 1)
    logits = model(batch, logits_to_keep=answers.shape[1] + 1, use_cache=False).logits[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1).float(), answers.flatten())


def loss_with_one_prompt(model: Any, prompt: Tensor, answers: Tensor) -> Tensor:
    """One sequence holds the prompt and then each answer, which sees the prompt and itself."""
    model.set_attn_implementation("anymask")
    (count, length), in_prompt = answers.shape, torch.arange(len(prompt), device=prompt.device)
    in_answers = torch.arange(count * length, device=prompt.device)
    ids = torch.cat([torch.zeros_like(in_prompt), in_answers // length]).int()
    logits = model(
        torch.cat([prompt, answers.flatten()])[None],
        attention_mask=masks.causal() & (masks.prefix(len(prompt)) | masks.documents(ids)),
        position_ids=torch.cat([in_prompt, len(prompt) + in_answers % length])[None],
        logits_to_keep=count * length + 1,
        use_cache=False,
    ).logits[0]
    # The prompt's last token predicts the first of every answer.
    return F.cross_entropy(logits[in_answers.where(in_answers % length != 0, 0)].float(), answers.flatten())


def step(model: Any, loss_of: Callable[..., Tensor], *tokens: Tensor) -> tuple[float, Tensor, float]:
    """The loss, the gradients, and the seconds that a second step takes."""
    for _ in range(2):
        model.zero_grad()
        start = time.perf_counter()
        loss = loss_of(model, *tokens)
        loss.backward()
        value = loss.item()  # which waits for the GPU
    seconds = time.perf_counter() - start
    return value, torch.cat([weight.grad.flatten().float() for weight in model.parameters()]), seconds


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=4096, help="its tokens")
    parser.add_argument("--answers", type=int, nargs=2, default=(16, 256), metavar=("COUNT", "TOKENS"))
    arguments = parser.parse_args()
    anymask.transformers.register()
    torch.manual_seed(0)
    width, layers, dtype = (1024, 8, torch.bfloat16) if device == "cuda" else (128, 2, torch.float32)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 128}
    with torch.device(device):
        llama = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)).to(dtype)
        sample = torch.randint(VOCABULARY, (arguments.prompt,)), torch.randint(VOCABULARY, tuple(arguments.answers))
    copies, shared = step(llama, loss_with_copies, *sample), step(llama, loss_with_one_prompt, *sample)
    for name, (mean, _, taken) in {"a batch of copies": copies, "one prompt": shared}.items():
        print(f"{name:<18} loss {mean:.4f} {1e3 * taken:8.1f} ms")
    print(f"gradients differ by {(shared[1] - copies[1]).norm() / copies[1].norm():.1e} of their norm")
