from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

View: TypeAlias = tuple[int, int, int, tuple[int, ...], tuple[int, ...]]
Outputs: TypeAlias = tuple[View, View | None]

version: str
element_types: list[str]

class Context:
    def __init__(self, stream: int, threads: int, allocate: Callable[[int, int], torch.Tensor] | None, /) -> None: ...

# The constructors of masks are looked up by name.
class Mask: ...

class Layout:
    bytes: int

class Plan:
    def __init__(self, layout: Layout, storage: View, /) -> None: ...

class Options:
    def __init__(
        self,
        mask: Mask | Plan | None,
        kv_lengths: View | None,
        bias: View | None,
        alibi_slopes: View | None,
        sinks: View | None,
        dropout_seed: View | None,
        scale: float | None,
        softcap: float | None,
        dropout_p: float,
        deterministic: bool,
        backend: str,
        /,
    ) -> None: ...

def backends() -> list[tuple[str, bool, str]]: ...
def to_dense(mask: Mask, visible: View, context: Context, /) -> None: ...
def lay_out(mask: Mask | None, kv_lengths: View | None, q: View, k: View, /) -> Layout: ...
def fill_plan(
    mask: Mask | None, kv_lengths: View | None, q: View, k: View, storage: View, context: Context, /
) -> None: ...
def attention(q: View, k: View, v: View, outputs: Outputs, options: Options, context: Context, /) -> None: ...
def attention_backward(
    q: View,
    k: View,
    v: View,
    outputs: Outputs,
    d_outputs: Outputs,
    gradients: tuple[View, View, View, View | None, View | None],
    options: Options,
    context: Context,
    /,
) -> None: ...
def merge(parts: Sequence[Outputs], merged: Outputs, context: Context, /) -> None: ...
def merge_backward(part: Outputs, merged: Outputs, d_merged: Outputs, d_part: Outputs, context: Context, /) -> None: ...
