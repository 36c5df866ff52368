from collections.abc import Callable, Sequence
from typing import TypeAlias, overload

import torch

View: TypeAlias = tuple[int, int, int, tuple[int, ...], tuple[int, ...], int | torch.SymInt, int]
Outputs: TypeAlias = tuple[View, View | None, View | None]
Part: TypeAlias = tuple[View, View | None]
Cache: TypeAlias = tuple[View, View, View, View, View | None, View | None, int | None, int]

version: str
max_mask_size: int
max_tiled_dim: int
element_types: list[str]

class Context:
    def __init__(self, stream: int, threads: int, allocate: Callable[[int, int], torch.Tensor] | None, /) -> None: ...

# The constructors of masks are looked up by name.
class Mask: ...

class Layout:
    batch: int
    bytes: int

class Plan:
    batch: int
    def __init__(self, layout: Layout, storage: View, /) -> None: ...

class Options:
    @overload
    def __init__(self, mask: Mask | Plan, /) -> None: ...
    @overload
    def __init__(
        self,
        mask: Mask | Plan | None,
        kv_lengths: View | None,
        bias: View | None,
        alibi_slopes: View | None,
        sinks: View | None,
        dropout_seed: View | None,
        q_scale: View | None,
        k_scale: View | None,
        v_scale: View | None,
        scale: float | None,
        softcap: float | None,
        dropout_p: float,
        deterministic: bool,
        batch_invariant: bool,
        backend: str,
        relative_bias: View | None,
        relative_origin: int | None,
        q_positions: View | None,
        kv_positions: View | None,
        fp8_probs: bool,
        allow_tf32: bool,
        /,
    ) -> None: ...

def backends() -> list[tuple[str, bool, str]]: ...
def to_dense(mask: Mask, visible: View, context: Context, /) -> None: ...
def lay_out(mask: Mask | None, kv_lengths: View | None, q: View, k: View, q_offsets: View | None, /) -> Layout: ...
def fill_plan(
    mask: Mask | None,
    kv_lengths: View | None,
    q: View,
    k: View,
    q_offsets: View | None,
    storage: View,
    context: Context,
    /,
) -> None: ...
def attention(q: View, k: View, v: View, outputs: Outputs, options: Options, context: Context, /) -> None: ...
def explain(
    q: View, k: View, v: View, cast: Sequence[str], options: Options, context: Context, /
) -> tuple[str, str, str, int, int, float, int, list[str], list[str], str]: ...
def attention_backward(
    q: View,
    k: View,
    v: View,
    outputs: Outputs,
    d_outputs: Outputs,
    gradients: tuple[View, View, View, View | None, View | None, View | None],
    options: Options,
    context: Context,
    /,
) -> None: ...
def paged_attention(q: View, cache: Cache, outputs: Outputs, options: Options, context: Context, /) -> None: ...
def check_paged_attention(q: View, cache: Cache, options: Options, context: Context, /) -> None: ...
def append_to_slots(
    k: View,
    v: View | None,
    k_scale: View | None,
    v_scale: View | None,
    k_cache: View,
    v_cache: View,
    slots: View,
    context: Context,
    /,
) -> None: ...
def append_to_cache(
    k: View, v: View | None, k_scale: View | None, v_scale: View | None, cache: Cache, context: Context, /
) -> None: ...
def index_weights(q: View, k: View, lse: View, sums: View, options: Options, context: Context, /) -> None: ...
def key_weights(q: View, k: View, lse: View, totals: View, options: Options, context: Context, /) -> None: ...
def merge(parts: Sequence[Part], merged: Part, context: Context, /) -> None: ...
def merge_backward(part: Part, merged: Part, d_merged: Part, d_part: Part, context: Context, /) -> None: ...
def density(plan: Plan, batch: int, head: int, image: View, context: Context, /) -> None: ...
def count_tiles(plan: Plan, block: int, counts: View, context: Context, /) -> None: ...
def stats(plan: Plan, context: Context, /) -> tuple[int, int, int, int, int, float, int]: ...

class Packing: ...

def packing(format: int, q_lengths: View, kv_lengths: View, warps: Sequence[int] | None, /) -> Packing: ...
def word_count(visible: View, packing: Packing, context: Context, /) -> int: ...
def pack(visible: View, packing: Packing, words: View, context: Context, /) -> None: ...
def check_packed(words: View, packing: Packing, context: Context, /) -> Mask: ...
def sample(kept: View, length: int, seed: View, context: Context, /) -> None: ...
def gather(x: View, kept: View, part: View, context: Context, /) -> None: ...
def gather_backward(d_part: View, kept: View, d_x: View, context: Context, /) -> None: ...
def scatter(x: View, part: View, kept: View, out: View, context: Context, /) -> None: ...
def scatter_backward(d_out: View, kept: View, d_x: View, d_part: View, context: Context, /) -> None: ...
def crop_mask(mask: View, out: View, context: Context, /) -> None: ...
def slice_mask(mask: View, kept: View, out: View, context: Context, /) -> None: ...
