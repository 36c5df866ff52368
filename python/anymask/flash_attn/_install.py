"""Gives anymask's modules FlashAttention's names, and a record in `importlib.metadata`, where libraries look first."""

import importlib
import os
import re
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

_MODULES = (
    "flash_attn",
    "flash_attn.flash_attn_interface",
    "flash_attn.bert_padding",
    "flash_attn.layers",
    "flash_attn.layers.rotary",
    "flash_attn_interface",
)


class _Record(metadata.Distribution):
    def __init__(self, version: str) -> None:
        self._files = {"METADATA": f"Name: flash_attn\nVersion: {version}\n", "top_level.txt": "flash_attn\n"}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parents[1] / path


class _RecordFinder(metadata.DistributionFinder):
    def __init__(self, version: str) -> None:
        self._record = _Record(version)

    def find_spec(self, *arguments: Any, **more: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterable[metadata.Distribution]:
        name = getattr(context, "name", None)
        return [self._record] if name is None or re.fullmatch("flash[-_.]attn", name, re.IGNORECASE) else []


def install(version: str) -> None:
    ours = {name: importlib.import_module(f"anymask.{name}") for name in _MODULES}
    for name, module in ours.items():
        if sys.modules.get(name) not in (None, module):
            raise RuntimeError(
                f"{name} is already imported; call anymask.flash_attn.install() before whatever imports it"
            )
    sys.modules.update(ours)
    if not any(isinstance(finder, _RecordFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _RecordFinder(version))
