"""Writes gallery.md and its pictures, beside this file or in the folder given."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask

import anymask

LENGTH = 1024

SETUP = """\
i = torch.arange(1024)
ids = torch.bucketize(i, torch.tensor([180, 260, 610, 900]), right=True)  # five documents
images = torch.where(ids % 2 == 1, ids, -1)  # the second and fourth are images
grid = (i[:16, None] * 7 + i[:16] * 3) % 5 == 0  # any booleans
coarse, fine = grid[:8, :8], grid
kept = torch.cat([i[:300:3], i[300::2]])  # any tokens
bits = (i[:, None] * i * 2654435761 >> 13) % 2 == 0
lengths = torch.tensor([700])
block, clean = i % 512 // 64, i >= 512  # a noised copy of the text, then the clean one
by_tiles = i.view(4, 8, 4, 8).transpose(1, 2).flatten()  # the 32 x 32 grid in tiles of 8 x 8
by_morton = i.view([2] * 10).permute(0, 5, 1, 6, 2, 7, 3, 8, 4, 9).flatten()  # and along a Z-order curve
parents = (i[:768] - 1) // 2  # a binary tree
top_keys = (i[:, None] // 128 * 37 + i[:48] ** 2 * 7) % (i[:, None] // 64 * 64 + 1)  # any lists
top_blocks = (i[:, None] // 24 * 7 + i[:3] * 5) % (i[:, None] // 64 + 1)"""

SECTIONS = {
    "Language models": {
        "causal": "causal()",
        "sliding window": "sliding_window(128)",
        "window and sinks": "sliding_window(128) | (causal() & prefix(16))",
        "dilated window": "window(96, 96) & documents(i % 8)",
        "window and global tokens": "with_global_tokens(window(64, 64), before=64)",
        "prefix LM": "causal() | prefix(300)",
        "chunks, or batchify": "causal() & chunked(256)",
        "padded batch": "padding(lengths, lengths)",
    },
    "Packing and sharing": {
        "packed documents": "causal() & documents(ids)",
        "tokens dropped": "(causal() & documents(ids)).select(kept, 1024)",
        "shared prompt": "causal() & (prefix(180) | documents(ids))",
        "several shared prompts": "causal() & (documents(ids) | documents(ids // 3 * 3, kv_ids=ids))",
        "text and images": "sliding_window(128) | documents(images)",
        "Flamingo cross-attention": "documents(ids, kv_ids=i // 205)",
        "block diffusion": "documents(i // 64) | (keys(clean) & ~window(0, None).select(block, 8))",
        "draft tree (JetSpec)": "tree(parents)",
        "draft blocks (JetSpec training)": "causal() & (prefix(256) | chunked(128))",
    },
    "Images and video": {
        "2-D neighbourhood": "neighborhood((32, 32), 3)",
        "NATTEN": "natten((32, 32), 7)",
        "NATTEN, dilated": "natten((32, 32), 5, dilation=3)",
        "NATTEN, tiled": "natten((32, 32), 7).select(by_tiles, 1024)",
        "NATTEN, Morton order": "natten((32, 32), 7).select(by_morton, 1024)",
        "sliding tiles (STA)": "natten((32, 32), 12, stride=4)",
        "video, causal in time": "natten((8, 8, 16), (3, 3, 5), causal=(True, False, False))",
        "video and text": "with_global_tokens(neighborhood((6, 10, 16), (1, 2, 3)), after=64)",
        "Sparse VideoGen, spatial": "with_global_tokens(window(127, 127), 64)",
        "Sparse VideoGen, temporal": "with_global_tokens(window(15, 15).select(i[:960] % 120, 120), 64)",
    },
    "Keys that the model chooses": {
        "top keys (DSA)": "indices(top_keys[None])",
        "top blocks (NSA, MoBA)": "causal() & (indices(top_blocks[None], (1, 64)) | sliding_window(64))",
        "top blocks for blocks (VSA)": "indices(top_blocks[None, ::64] * 3 % 16, 64)",
    },
    "No structure": {
        "blocks of 128": "blocks(coarse, 128)",
        "blocks of 64": "blocks(fine, 64)",
        "random bits": "dense(bits)",
        "a BlockMask": "from_block_mask(create_block_mask(lambda b, h, i, j: j <= 2 * i, 1, 1, 1024, 1024, 'cpu'))",
        "any function": "from_function(lambda b, h, i, j: (i & j) == 0)",
    },
}

INTRODUCTION = f"""\
# Gallery

Masks that people train and serve with, and the catalogue of
[attention-gym](https://github.com/meta-pytorch/attention-gym), at 1024 tokens. Queries run down and keys across.
"Tiles" is the share of 64 x 64 tiles that is not empty. `python docs/make_gallery.py` writes this page.

```python
import torch
from anymask.masks import *
from torch.nn.attention.flex_attention import create_block_mask

{SETUP}
```
"""


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    (folder / "gallery").mkdir(exist_ok=True)
    names: dict[str, Any] = {"torch": torch, "create_block_mask": create_block_mask}
    names |= {name: getattr(anymask.masks, name) for name in anymask.masks.__all__}
    exec(SETUP, names)
    lines = [INTRODUCTION]
    for title, entries in SECTIONS.items():
        lines += [f"## {title}\n", "| Mask | Expression | Tiles | Picture |", "|---|---|---|---|"]
        for name, expression in entries.items():
            mask, length = eval(expression, names), len(names["kept"]) if "kept" in expression else LENGTH
            path = "gallery/" + "-".join("".join(c if c.isalnum() else " " for c in name.lower()).split()) + ".png"
            mask.plot(length, length, size=256).save(folder / path)
            tiles = anymask.plan(mask, *[torch.empty(1, 1, length, 1)] * 2).stats()
            share = 1 - tiles.empty / (tiles.empty + tiles.mixed + tiles.full)
            escaped = expression.replace("|", "\\|")
            lines.append(f'| {name} | `{escaped}` | {share:.0%} | <img src="{path}" width="128" alt="{name}"> |')
        lines.append("")
    (folder / "gallery.md").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
