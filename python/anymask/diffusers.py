"""Hugging Face diffusers: `use(model)` runs the attention of a UNet, a diffusion transformer or a VAE on anymask."""

import functools
import inspect
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._compat.sdpa import masked_sdpa
from ._expression import is_block_mask
from ._mask import Mask
from ._plan import Plan
from .masks import from_block_mask

MaskOfLayer = Callable[[str, int], Mask | Plan | None]

# Parts of a model whose tokens are not those of the image or the video, or are a video's along time alone.
_OTHER_TOKENS = re.compile(
    r"(^|[._])(context|text|txt|caption|token_refiner|audio|connector|siglip|temporal|temp_|motion|transformer_in)"
)


def use(model: nn.Module, mask: Mask | Plan | MaskOfLayer | None = None) -> None:
    """Runs every attention of this model, and of no other, on anymask. A later call replaces the mask.

    `mask` applies to the self-attention over image or video tokens, or over the joint sequence where text is part of
    it. A function of a layer's name and its number of tokens may give each such layer its own mask, or None.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a module, such as a pipeline's transformer")
    if is_block_mask(mask):
        mask = from_block_mask(mask)  # type: ignore[arg-type]
    if not (mask is None or isinstance(mask, (Mask, Plan)) or callable(mask)):
        raise TypeError(f"mask is a {type(mask).__name__}, but must be made by anymask.masks, or be a function")
    layers = {name: module for name, module in model.named_modules() if _attends(module)}
    if not layers:
        raise ValueError(f"model is a {type(model).__name__}, which has no attention layers")
    for name, module in layers.items():
        if "_anymask" not in vars(module):
            vars(module)["_anymask"] = vars(module)["forward"] = _Forward(module)
        vars(module)["_anymask"].name, vars(module)["_anymask"].mask = name, mask


def _attends(module: nn.Module) -> bool:
    """Most layers attend through a processor, and a few call PyTorch themselves."""
    methods = [x for kind in type(module).__mro__ for x in vars(kind).values() if inspect.isfunction(x)]
    names = {name for x in methods for name in inspect.unwrap(x).__code__.co_names}
    return hasattr(module, "processor") or bool(names & {"scaled_dot_product_attention", "dispatch_attention_fn"})


class _Forward:
    """Stands in for one layer's `forward`. It is on the layer and not on the model, since a VAE's `decode` and the
    recomputation of a checkpoint call the layers directly."""

    def __init__(self, module: nn.Module) -> None:
        self.name: str = ""
        self.mask: Mask | Plan | MaskOfLayer | None = None
        self.forward = vars(module).get("forward") or functools.partial(type(module).forward, module)
        self.__signature__ = inspect.signature(module.forward)
        self.parameters = list(self.__signature__.parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        redirect = _Redirect(self, given.get("hidden_states"), given.get("encoder_hidden_states"))
        with redirect:
            result = self.forward(*args, **kwargs)
        if not redirect.was_called:
            problem = f"{self.name or 'the layer'} does not call scaled_dot_product_attention, so anymask cannot run it"
            if redirect.context is None and self.mask_for(redirect.own_tokens) is not None:
                raise ValueError(f"mask is given, but {problem}; use diffusers' native backend, or give it no mask")
            warnings.warn(problem, stacklevel=2)
        return result

    def mask_for(self, tokens: int) -> Mask | Plan | None:
        if callable(self.mask):
            return self.mask(self.name, tokens)
        return None if _OTHER_TOKENS.search(self.name) else self.mask


class _Redirect(TorchFunctionMode):
    """Takes the calls of PyTorch's attention during one call of a layer."""

    def __init__(self, layer: _Forward, hidden: Any, context: Any) -> None:
        super().__init__()
        self.layer, self.was_called = layer, False
        self.context = context if isinstance(context, Tensor) and context is not hidden else None
        # A layer is given [batch, tokens, channels], or an image with its channels first.
        shape = hidden.shape if isinstance(hidden, Tensor) else (0, 0, 0)
        self.own_tokens = shape[1] if len(shape) == 3 else math.prod(shape[2:])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unflatten:  # whose Python wrapper torch.compile cannot trace from here
            func = torch.unflatten
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        arguments = dict(zip(("query", "key"), args, strict=False)) | (kwargs or {})
        self.was_called = True
        mask = self.mask_for(arguments["query"].shape[-2], arguments["key"].shape[-2])
        return masked_sdpa(mask, *args, **(kwargs or {}))

    def mask_for(self, queries: int, keys: int) -> Mask | Plan | None:
        """With text, the sequence is a joint one if the queries are more than the layer's own tokens."""
        if self.context is None or queries != self.own_tokens:
            return self.layer.mask_for(queries) if queries == keys else None
        if keys == queries + self.context.shape[1] and self.layer.mask_for(queries) is not None:
            raise ValueError(f"mask is given, but {self.layer.name or 'the layer'} adds the text to its keys alone")
        return None
