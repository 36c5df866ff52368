"""Records what users may rely on, for test_released.py. Run it with a release installed, and give it a new folder:

python tests/python/record_release.py tests/python/released/0.1.0
"""

import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import torch

import anymask
from anymask import masks

MODULES = ["", "masks", "formats", "token_drop", "distributed", "transformers", "flash_attn", "flash_attn_interface"]
LENGTH = 32


def parameters(function):
    given = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in given]


def signatures():
    """Each public name's parameters; or None for a constant, property or field."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"anymask.{suffix}".rstrip("."))
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value) if callable(value) else None
            bases = [x for x in getattr(value, "__mro__", ()) if x.__module__.startswith("anymask")]
            for member, own in (pair for base in bases for pair in vars(base).items()):
                if not member.startswith("_") or member in ("__and__", "__or__", "__invert__"):
                    found[f"{path}.{member}"] = parameters(own) if inspect.isfunction(own) else None
    return found


def schemas():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("anymask::")]
    return {name: str(getattr(torch.ops.anymask, name[9:]).default._schema) for name in sorted(names)}


def every_third(b, h, i, j):
    return (i + j) % 3 == 0


def masks_of_every_kind():
    from record_release import every_third  # so that pickle does not record __main__

    i, visible = torch.arange(LENGTH), torch.rand(2, LENGTH, LENGTH) < 0.5
    starts = torch.randint(LENGTH, (2, 1, LENGTH, 2))
    found = {
        "causal": masks.causal(),
        "top_left": masks.causal("top_left"),
        "sliding_window": masks.sliding_window(5),
        "window": masks.window(None, 3),
        "chunked": masks.chunked(7),
        "prefix": masks.prefix(4) | masks.prefix(torch.tensor([2, 9])),
        "padding": masks.padding(torch.tensor([20, 32]), torch.tensor([31, 5])),
        "keys": masks.keys(visible[:, 0].clone()),
        "documents": masks.documents(i // 9, (i // 8).int()),
        "documents_from_positions": masks.documents_from_positions(i % 11),
        "ragged": masks.ragged(torch.tensor([0, 10, 30]), torch.tensor([1, 15, 32]), each=masks.causal()),
        "intervals": masks.intervals(starts, starts + 4),
        "blocks": masks.blocks(visible[0, :4, :8].clone(), (8, 4)),
        "neighborhood": masks.neighborhood((4, 8), (1, 2)),
        "tree": masks.tree(torch.tensor([[-1, 0, 0, 1]]), torch.tensor([4, 3])),
        "dense": masks.dense(visible[:, None]),
        "from_function": masks.from_function(every_third),
        "operators": ~(masks.causal() & masks.chunked(8)) | masks.prefix(1),
        "select": masks.sliding_window(20).select(3 * i, 100, 2 * i),
    }
    words = {}
    for name in anymask.formats.FORMATS:
        packing = {"q_lengths": [30, 17], "kv_lengths": [25, 32], "warps": (2, 1) if "fmha" in name else None}
        words[name] = anymask.formats.pack(visible, name, **packing), packing
        found[name] = masks.packed(words[name][0], name, **packing)
    return {name: (mask, mask.to_dense(2, 1, LENGTH, LENGTH)) for name, mask in found.items()}, words


def main(folder):
    torch.manual_seed(0)
    schedule = anymask.token_drop.KeepSchedule(64, 1024, 100, 32)
    for _ in range(37):
        schedule.step()
    stored, words = masks_of_every_kind()
    data = {"masks": stored, "words": words, "schedule": (schedule.state_dict(), schedule.keep)}
    folder.mkdir(parents=True)
    (folder / "data.pickle").write_bytes(pickle.dumps(data))
    rows = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in (signatures() | schemas()).items()]
    (folder / "api.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
