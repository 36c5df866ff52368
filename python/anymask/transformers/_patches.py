"""All that anymask changes inside transformers, for want of a public hook.

Each patch acts only for a model that uses anymask. If a version lacks what one of them wraps, `register` warns and says
what will not work.
"""

import functools
import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers import PreTrainedModel, masking_utils
from transformers.generation import continuous_batching

from .._mask import Mask
from .._plan import Plan
from ..distributed import Shard
from ..masks import from_block_mask, indices
from ._batching import read_in_place
from ._chosen import TOKEN_COUNTS
from ._model_mask import adopt_mask
from ._relative import has_relative_bias, one_row, without_zeros
from ._translate import FACTORIES

Function = Callable[..., Any]

_NAMES: list[str] = []
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def install(name: str) -> None:
    is_first = not _NAMES
    _NAMES.append(name)
    if not is_first:
        return
    manager, setup = continuous_batching.ContinuousBatchingManager, getattr(continuous_batching, "initialization", None)
    page_checks = "ensure_block_table_is_available|ensure_decode_fast_path_is_available"
    applied = {
        "masks of one's own": _wrap(PreTrainedModel, "get_correct_attn_implementation", _prepare_on_choice)
        and _wrap(PreTrainedModel, "post_init", _prepare_when_built),
        "generate_batch": _wrap(manager, "switch_to_cb_friendly_attn", _stay_on_anymask)
        and _wrap(setup, page_checks, _keep_page_tables)
        and _wrap(getattr(continuous_batching, "PagedAttentionCache", None), "update", _leave_keys_in_place),
    }
    for factory in set(FACTORIES.values()):
        _wrap(masking_utils, factory, _record_origin)
    if missing := [feature for feature, works in applied.items() if not works]:
        message = f"anymask does not know the internals of transformers {transformers.__version__}, and will lack: "
        warnings.warn(message + "; ".join(missing), stacklevel=3)


def _wrap(owner: Any, names: str, patch: Callable[[Function], Function]) -> bool:
    """Replaces whichever of the names the owner has."""
    found = [name for name in names.split("|") if hasattr(owner, name)]
    for name in found:
        setattr(owner, name, functools.wraps(getattr(owner, name))(patch(getattr(owner, name))))
    return bool(found)


def _uses_anymask(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) in _NAMES


# Masks.


def _record_origin(factory: Function) -> Function:
    """See `_translate._origin`."""
    name, specification = factory.__name__, inspect.getfullargspec(factory)
    names, rest = specification.args, specification.varargs

    def make(*args: Any, **kwargs: Any) -> Any:
        function = factory(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            function.anymask_origin = name, {rest: args} if rest else dict(zip(names, args, strict=False)) | kwargs
        return function

    return make


def _keep_lists(original: Function) -> Function:
    """A sparse model spells its indices out as a dense mask, for all but FlashAttention."""

    def build(config: Any, topk_indices: Tensor, *args: Any, **kwargs: Any) -> Any:
        return indices(topk_indices) if _uses_anymask(config) else original(config, topk_indices, *args, **kwargs)

    return build


# Relative biases.


@functools.cache
def _shorten_bias(kind: type) -> None:
    if has_relative_bias(kind) and "ALL_ATTENTION_FUNCTIONS" in _names_in(kind):
        _wrap(kind, "compute_bias", _make_one_row)
        _wrap(kind, "forward", _make_no_zeros)


def _make_one_row(original: Function) -> Function:
    def compute_bias(
        layer: Any, query_length: int, key_length: int, device: Any = None, past_seen_tokens: Any = 0
    ) -> Any:
        arguments = layer, query_length, key_length, device, past_seen_tokens
        return one_row(original, *arguments) if _uses_anymask(layer.config) else original(*arguments)

    return compute_bias


def _make_no_zeros(original: Function) -> Function:
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.has_relative_attention_bias or not _uses_anymask(layer.config):
            return original(layer, *args, **kwargs)
        return without_zeros(original, layer, *args, **kwargs)

    return forward


# Models.


def _prepare_on_choice(original: Function) -> Function:
    def choose(model: Any, requested_attention: Any, is_init_check: bool = False) -> Any:
        chosen = original(model, requested_attention, is_init_check)
        if chosen in _NAMES:
            kinds = [kind for kind in type(model).__mro__ if kind not in PreTrainedModel.__mro__]
            for source in filter(None, map(inspect.getmodule, kinds)):
                _prepare_source(source, chosen)
            if not is_init_check:
                _prepare_layers(model)
        return chosen

    return choose


def _prepare_when_built(original: Function) -> Function:
    def post_init(model: Any) -> None:
        original(model)
        if _uses_anymask(model.config):
            _prepare_layers(model)

    return post_init


@functools.cache
def _prepare_source(source: Any, name: str) -> None:
    _wrap(source, "build_attention_mask_from_topk", _keep_lists)
    # A few models look their layers' class up by the implementation's name, in a table of their own.
    for variable, table in vars(source).items():
        if variable.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
            table.setdefault(name, table["eager"])


def _prepare_layers(model: Any) -> None:
    text = type(model.config.get_text_config()) if hasattr(model.config, "text_config") else None
    parts = [type(getattr(model.config, key)) for key in model.config.sub_configs] if text else []
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            _add_hook(module, _take_own_mask)
        if type(getattr(module, "config", model)) in set(parts) - {text}:
            _add_hook(module, _drop_packing)
        if hasattr(getattr(module, "indexer", None), "block_size"):
            _add_hook(module, _pass_token_counts)
        kind: Any = type(module)
        _shorten_bias(kind)
    _warn_of_other_attention(model)


def _add_hook(module: nn.Module, hook: Function) -> None:
    if hook not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(hook, with_kwargs=True)


def _take_own_mask(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Models look at their mask's rank before anything else, so it must be a tensor from the start."""
    own = (Mask, Plan, Shard, BlockMask) if _uses_anymask(model.config) else (Mask, Plan, Shard)
    if not any(isinstance(x, own) for x in (*args, *kwargs.values())):
        return None
    if not _uses_anymask(model.config):
        raise TypeError(f"the mask is anymask's, but the model's attention is {model.config._attn_implementation!r}")
    names = list(inspect.signature(type(model).forward).parameters)[1:] if args else []
    inputs = dict(zip(names, args, strict=False)) | kwargs

    def adopted(name: str, value: Any) -> Any:
        if not isinstance(value, own) or name == "decoder_attention_mask":  # which the decoder gets as its own
            return value
        given = from_block_mask(value) if isinstance(value, BlockMask) else value
        return adopt_mask(given, model, inputs if name == "attention_mask" else {})

    args = tuple(adopted(name, x) for name, x in zip(names, args, strict=False)) + args[len(names) :]
    return args, {name: adopted(name, x) for name, x in kwargs.items()}


def _drop_packing(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A model passes all its keyword arguments to its vision or audio tower too, but these describe the text."""
    if not _uses_anymask(module.config):
        return None
    return args, {name: value for name, value in kwargs.items() if name not in _PACKING}


def _pass_token_counts(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A layer that chooses blocks is told which tokens are padding, but does not tell the attention function."""
    counts = kwargs.get("attention_mask")
    if not _uses_anymask(module.config) or not isinstance(counts, Tensor) or counts.dim() != 2:
        return None
    return args, kwargs | {TOKEN_COUNTS: counts}


@functools.cache
def _names_in(kind: type) -> str:
    """The names that the methods of a module's class use."""
    bases = [base for base in kind.__mro__ if base not in PreTrainedModel.__mro__]
    methods = [x for base in bases for x in vars(base).values() if callable(x)]
    return " ".join(
        name for x in methods for name in getattr(getattr(inspect.unwrap(x), "__code__", 0), "co_names", ())
    )


def _warn_of_other_attention(model: Any) -> None:
    kinds: set[Any] = {type(module) for module in model.modules()}
    ours = {kind for kind in kinds if re.search("ALL_ATTENTION_FUNCTIONS", _names_in(kind))}
    others = sorted(
        kind.__name__
        for kind in kinds - ours
        if re.search("Attention|Attn", kind.__name__)
        and not re.search("Pool|^MultiheadAttention", kind.__name__)  # a pooling head has one query
        and re.search("[sS]oftmax|scaled_dot_product|multi_head_attention", _names_in(kind))
    )
    if others or not ours:
        why = f"not used by {', '.join(others)}" if others else "used by none of its layers"
        part = "all of " if ours else ""
        warnings.warn(f"anymask will not run {part}{type(model).__name__}: AttentionInterface is {why}", stacklevel=2)


# Continuous batching.


def _stay_on_anymask(original: Function) -> Function:
    def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not _uses_anymask(model.config):
            original(manager, model, *args, **kwargs)

    return switch


def _keep_page_tables(original: Function) -> Function:
    """transformers makes page tables only for FlashAttention, and can only for a plain cache of all keys."""

    def ensure(config: Any, *args: Any, **kwargs: Any) -> None:
        text = config.get_text_config()
        kinds = getattr(text, "layer_types", None) or [getattr(text, "sliding_window", None) or "full_attention"]
        if not _uses_anymask(config) or set(kinds) != {"full_attention"} or getattr(text, "kv_lora_rank", None):
            original(config, *args, **kwargs)

    return ensure


def _leave_keys_in_place(original: Function) -> Function:
    """Later versions' layers update the cache themselves, which gathers all keys unless it is given none to read."""
    if "kwargs" not in inspect.signature(original).parameters:
        return original

    def update(cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> Any:
        own = cache.layer_to_allocator[layer_idx]
        is_plain = type(own).__name__ == "FullAttentionCacheAllocator" and hasattr(own, "_kv_token_views")
        if is_plain and _uses_anymask(cache.config) and kwargs.get("block_table") is None:
            k_cache, v_cache = own._kv_token_views[layer_idx]  # views of one tensor, from different places to its end
            kwargs |= read_in_place(kwargs, own.index, k_cache[: len(v_cache)], v_cache)
        return original(cache, key_states, value_states, layer_idx, kwargs)

    uncompiled: Function = torch.compiler.disable(update)
    return uncompiled
