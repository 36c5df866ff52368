"""Real text that every machine has: the topics of Python's language reference, which ship with Python."""

from pydoc_data.topics import topics

import torch

import anymask


def texts() -> dict[str, str]:
    return {name: " ".join(text.replace("*", "").split()) for name, text in topics.items()}


def best_device() -> str:
    has_gpu = any(status.available and status.name != "cpu" for status in anymask.backends())
    return "cuda" if has_gpu and torch.cuda.is_available() else "cpu"
