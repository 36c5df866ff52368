"""Trains a Llama on packed documents with FSDP2 and context parallelism, and checks its loss against one process's.

    torchrun --nproc-per-node 2 examples/train_sharded.py

Both the weights and each sequence are shared among all ranks.
"""

import argparse
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import anymask
from anymask import masks

VOCABULARY, IGNORED = 256, -100


def batches(count: int, length: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Tokens, their positions in their documents, and their labels; the same on every rank. A document counts up."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        sizes = torch.randint(8, length // 2, (length,), generator=generator)
        ids = torch.searchsorted(sizes.cumsum(0), torch.arange(length), right=True)
        positions = torch.arange(length) - (sizes.cumsum(0) - sizes)[ids]
        tokens = (positions + sizes[ids]) % VOCABULARY
        labels = tokens.roll(-1).where(positions.roll(-1) > 0, IGNORED)
        yield tokens[None].to(device), positions[None].to(device), labels[None].to(device)


def summed_loss(model: Any, mask: Any, tokens: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
        logits = model(tokens, attention_mask=mask, position_ids=positions, use_cache=False).logits
    return F.cross_entropy(logits[0].float(), labels[0], ignore_index=IGNORED, reduction="sum")


def train(model: Any, steps: int, length: int, device: torch.device, is_sharded: bool) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    for tokens, positions, labels in batches(steps, length, device):
        mask, count = masks.causal() & masks.documents_from_positions(positions), (labels != IGNORED).sum()
        if is_sharded:
            shard = anymask.distributed.shard(mask, length)
            loss = summed_loss(model, shard, *map(shard.split, (tokens, positions, labels))) / count
            (loss * dist.get_world_size()).backward()  # FSDP averages the ranks' gradients, and we want their sum
            dist.all_reduce(loss := loss.detach())
        else:
            loss = summed_loss(model, mask, tokens, positions, labels) / count
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(steps: int, length: int) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    alone = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, attn_implementation="anymask", **sizes)).to(device)
    shared, mesh = copy.deepcopy(alone), init_device_mesh(device.type, (dist.get_world_size(),))
    for part in (*shared.model.layers, shared):
        fully_shard(part, mesh=mesh)
    losses = train(shared, steps, length, device, is_sharded=True)
    if dist.get_rank() == 0:
        print(f"step  {dist.get_world_size()} ranks  1 process")
        for n, pair in enumerate(zip(losses, train(alone, steps, length, device, is_sharded=False), strict=True)):
            print(f"{n:4} {pair[0]:8.4f} {pair[1]:10.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--length", type=int, default=2048, help="a multiple of 64 times the ranks")
    arguments = parser.parse_args()
    anymask.transformers.register()
    main(arguments.steps, arguments.length)
