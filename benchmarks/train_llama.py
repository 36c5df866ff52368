"""Step time and peak memory of a Llama-shaped model of 1.2B parameters on packed sequences, for each attention."""

import argparse
import statistics
import time
from typing import Any

import torch
import transformers
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import anymask
from anymask._bench.workloads import segments

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}


class BlockMaskMaker:
    """Makes FlexAttention's masks without the compiler, which takes minutes at 16k, and keeps the time that it took."""

    seconds = 0.0

    def __call__(self, **arguments: Any) -> BlockMask:
        torch.cuda.synchronize()
        start = time.perf_counter()
        mask = create_block_mask(**arguments | {"_compile": False})
        torch.cuda.synchronize()
        self.seconds += time.perf_counter() - start
        return mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["anymask", "sdpa", "flex_attention"])
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--steps", type=int, default=5, help="that are timed, after two that are not")
    args = parser.parse_args()
    anymask.transformers.register()
    transformers.masking_utils.create_block_mask = block_masks = BlockMaskMaker()
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SHAPE), dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)  # so that every run has the same losses
    print(f"{torch.cuda.get_device_name()}, {model.num_parameters() / 1e9:.2f}B parameters, {args.length} tokens")

    for name in args.names:
        model.set_attn_implementation(name)
        torch.cuda.reset_peak_memory_stats()
        rng, times = torch.Generator().manual_seed(0), []
        for _ in range(args.steps + 2):
            ids = segments(args.length, args.length / 10, rng)
            positions = (torch.arange(args.length) - torch.searchsorted(ids, ids))[None].cuda()
            tokens = torch.randint(model.config.vocab_size, positions.shape, generator=rng).cuda()
            start, block_masks.seconds = time.perf_counter(), 0.0
            loss = model(tokens, position_ids=positions, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
            times.append(1e3 * (time.perf_counter() - start - block_masks.seconds))
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(
            f"{name:<15} {statistics.median(times[2:]):6.0f} ms {peak:5.1f} GiB  last loss {loss.item():.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
