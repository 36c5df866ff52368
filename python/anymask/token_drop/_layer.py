import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from .._mask import Mask
from .._native import integer
from .._plan import Plan
from ._functions import gather, sample, scatter, slice_mask


class KeepSchedule:
    """How many tokens to keep: from `start` it grows linearly to `end` over `steps` calls of `step()`, rounded down to
    a multiple of `multiple`. One schedule may serve many layers."""

    def __init__(self, start: int, end: int, steps: int, multiple: int = 64) -> None:
        self.load_state_dict({"start": start, "end": end, "steps": steps, "multiple": multiple, "done": 0})

    @property
    def keep(self) -> int:
        if self.done >= self.steps:
            return self.end
        linear = self.start + (self.end - self.start) * self.done // self.steps
        return max(self.start, linear // self.multiple * self.multiple)

    def step(self) -> None:
        """Call it after the backward pass, since a recomputed layer reads `keep` again."""
        self.done += 1

    def state_dict(self) -> dict[str, int]:
        return {"start": self.start, "end": self.end, "steps": self.steps, "multiple": self.multiple, "done": self.done}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        def at_least(least: int, name: str) -> int:
            if name not in state:
                raise ValueError(f"state has no {name!r}, so it is not a KeepSchedule's")
            if integer(name, state[name]) < least:
                raise ValueError(f"{name} is {state[name]}, but must be at least {least}")
            return int(state[name])

        start = at_least(1, "start")
        checked = start, at_least(start, "end"), at_least(0, "steps"), at_least(1, "multiple"), at_least(0, "done")
        self.start, self.end, self.steps, self.multiple, self.done = checked


class RandomTokenDrop(nn.Module):
    """Runs a transformer layer on `keep` random tokens of each sequence while training. The others pass it by.

    The layer's first argument holds the tokens, and so does its result, or the first of its results. Of its other
    arguments, every `Mask` is narrowed to the kept tokens, and so are these, by name:

    - `masks`: tensors `[B, L]`, `[L, L]` or `[B, H, L, L]`;
    - `positions`: `[B, L]` or `[L]`;
    - `tables`: rotary tables `[B, ..., L, dim]` or `[L, dim]`, alone or in a tuple.

    If any of them has no batch axis, all sequences keep the same tokens. The tokens come from PyTorch's generator, so a
    checkpointed layer picks the same ones again. The layer's parameters and state dict keep their names.
    """

    layer: nn.Module

    def __init__(
        self,
        layer: nn.Module,
        keep: int | KeepSchedule,
        *,
        batch_first: bool = True,
        masks: Collection[str] = ("mask", "attention_mask", "attn_mask", "src_mask", "src_key_padding_mask"),
        positions: Collection[str] = ("positions", "position_ids", "cache_position"),
        tables: Collection[str] = ("position_embeddings", "rotary", "cos", "sin", "freqs_cis"),
    ) -> None:
        super().__init__()
        if not isinstance(layer, nn.Module):
            raise TypeError(f"layer is a {type(layer).__name__}, but must be a module")
        if not isinstance(keep, KeepSchedule) and integer("keep", keep) < 1:
            raise ValueError(f"keep is {keep}, but must be at least 1")
        # The layer is not a child. Its members are this module's own, which leaves their names as they were.
        shared = "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"
        self.__dict__.update({name: getattr(layer, name) for name in shared}, layer=layer, training=layer.training)
        self.keep, self.batch_first = keep, batch_first
        given = {"mask": masks, "position": positions, "table": tables}
        self._roles = {
            name: role for role, names in given.items() for name in ([names] if isinstance(names, str) else names)
        }
        parameters = inspect.signature(layer.forward).parameters.values()
        self._names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.training:
            return self.layer(*args, **kwargs)
        if not args:
            args = (kwargs.pop(self._names[0]),)
        x = args[0]
        batch, length = x.shape[:2] if self.batch_first else (x.shape[1], x.shape[0])
        keep = self.keep.keep if isinstance(self.keep, KeepSchedule) else self.keep
        if keep >= length:
            return self.layer(*args, **kwargs)

        names = self._names[1 : len(args)] + [""] * (len(args) - max(len(self._names), 1))
        named = [*zip(names, args[1:], strict=True), *kwargs.items()]
        shared = any(self._lacks_batch(name, value, length) for name, value in named)
        kept = sample(1, 1 if shared else batch, length, keep, device=x.device)[0]
        narrowed = [self._narrow(name, value, kept, length) for name, value in named]
        result = self.layer(
            gather(x, kept, self.batch_first),
            *narrowed[: len(names)],
            **dict(zip(kwargs, narrowed[len(names) :], strict=True)),
        )
        part = result[0] if isinstance(result, (tuple, list)) else result
        whole = scatter(x.to(part.dtype), part, kept, self.batch_first)
        return (whole, *result[1:]) if isinstance(result, (tuple, list)) else whole

    def _lacks_batch(self, name: str, value: Any, length: int) -> bool:
        role = self._roles.get(name)
        if role and isinstance(value, (tuple, list)):
            return any(self._lacks_batch(name, part, length) for part in value)
        if not role or not isinstance(value, Tensor):
            return False
        if role == "mask":
            return value.shape == (length, length) and "padding" not in name
        return value.dim() == (1 if role == "position" else 2)

    def _narrow(self, name: str, value: Any, kept: Tensor, length: int) -> Any:
        if isinstance(value, Plan):
            raise TypeError(f"{name} is a plan, which is for all the tokens; give the layer its mask")
        if isinstance(value, Mask):
            return value.select(kept, length)
        role = self._roles.get(name)
        if role and isinstance(value, (tuple, list)):
            return type(value)(self._narrow(name, part, kept, length) for part in value)
        if not role or not isinstance(value, Tensor):
            return value
        if self._lacks_batch(name, value, length):
            return (
                slice_mask(value[None, None], kept[None])[0, 0, 0]
                if role == "mask"
                else _along(name, value[None], 1, kept, length)[0]
            )
        if role == "mask" and value.dim() == 4 and value.shape[2:] == (length, length):
            return slice_mask(value, kept[None])[0]
        if role == "mask" and value.dim() == 3:
            raise ValueError(f"{name} has shape {list(value.shape)}, which is ambiguous; make it [batch, heads, L, L]")
        return _along(
            name,
            value,
            value.dim() - 1 if role != "table" else 1 if value.shape[-2] == 1 else value.dim() - 2,
            kept,
            length,
        )

    def train(self, mode: bool = True) -> "RandomTokenDrop":
        self.layer.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        self.layer._load_from_state_dict(*args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "layer" not in self.__dict__:
            return super().__getattr__(name)
        return getattr(self.__dict__["layer"], name)

    def extra_repr(self) -> str:
        return (
            f"{type(self.layer).__name__}, keep={self.keep.keep if isinstance(self.keep, KeepSchedule) else self.keep}"
        )


def _along(name: str, value: Tensor, axis: int, kept: Tensor, length: int) -> Tensor:
    """The kept tokens along an axis of a tensor whose first axis is the batch, or 1."""
    if value.dim() < 2 or value.shape[axis] != length:
        raise ValueError(f"{name} has shape {list(value.shape)}, but must have one entry for each of {length} tokens")
    rows = value.movedim(axis, 1)
    return gather(rows.expand(max(len(kept), len(rows)), *rows.shape[1:]), kept).movedim(1, axis)
