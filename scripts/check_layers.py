"""Checks that each file of `src` and of the Python package uses only its own layer and those below it."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Each folder of `src`, and the folders that it may include beside its own and the public headers.
BELOW_ATTENTION = {"core", "gpu/ptx", "mask", "plan"}
COMMON = {*BELOW_ATTENTION, "attention", "gpu/tile", "gpu/common"}
CPP = {
    "core": set(),
    "gpu/ptx": {"core"},
    "mask": {"core"},
    "plan": {"core", "gpu/ptx", "mask"},
    "attention": BELOW_ATTENTION,
    "gpu/tile": {"core", "gpu/ptx"},
    "gpu/common": COMMON,
    "gpu/generic": COMMON,
    "gpu/sm80": COMMON,
    "gpu/sm90": COMMON,
    "gpu": COMMON,
    "cpu": {*BELOW_ATTENTION, "attention"},
    "ops": {*BELOW_ATTENTION, "attention"},
    "api": {*BELOW_ATTENTION, "attention", "ops"},
}

# The package's modules and subpackages. Each imports only from those before it.
PYTHON = [
    *("_C", "_native", "_backends", "_comparisons", "_functions", "_expression", "_encoding", "_operator", "_sharded"),
    *("_plan", "_picture", "_drawing", "_mask", "formats", "masks", "_ops", "token_drop", "_compat"),
    *("flash_attn_interface", "flash_attn", "distributed", "transformers", "diffusers", "_bench"),
    *("__init__", "__main__"),
]


def cpp_faults(source: Path) -> Iterator[str]:
    for path in sorted(source.rglob("*.[hc]*")):
        own, text = path.parent.relative_to(source).as_posix(), path.read_text()
        if own not in CPP:
            yield f"{path}: {own} is not a layer"
            continue
        for folder in re.findall(r'^#include "(.+)/', text, re.MULTILINE):
            if folder not in {own, "anymask", *CPP[own]}:
                yield f"{path}: {own} may not include {folder}"
        if own != "gpu/ptx" and re.search(r"\basm( volatile)?\(", text):
            yield f"{path}: inline assembly belongs in gpu/ptx"


def python_faults(package: Path) -> Iterator[str]:
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package).with_suffix("").parts
        if parts[0] not in PYTHON:
            yield f"{path}: {parts[0]} is not a layer"
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.ImportFrom) or node.level != len(parts):
                continue  # it is another package's, or stays within a subpackage
            for name in [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]:
                if PYTHON.index(name if name in PYTHON else "__init__") >= PYTHON.index(parts[0]):
                    yield f"{path}:{node.lineno}: {parts[0]} may not import {name}"


if __name__ == "__main__":
    sys.exit("\n".join([*cpp_faults(ROOT / "src"), *python_faults(ROOT / "python/anymask")]) or None)
