"""Defines PyTorch operators. The rules here hold for any arguments, so that each operator gets them all."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import traceback
from torch.utils import _pytree
from torch.utils.checkpoint import CheckpointPolicy

Rule = Callable[..., Any]

_SEEDS = 1 << 62


def refuse_second_derivatives(ctx: Any, *gradients: Any) -> NoReturn:
    raise RuntimeError("anymask has no second derivatives")


def define_operator(
    schema: str,
    run: Rule,
    fake: Rule,
    *,
    differentiate: Rule | None = None,
    save: Rule = lambda ctx, inputs, output: None,
    vmap: Rule | None = None,
) -> Rule:
    """Makes `torch.ops.anymask.<name>`, and gives a function that calls it and also works under `torch.func`.

    Args:
        fake: Gives results of the right shapes, for tracing and for meta tensors.
        differentiate, save: The `backward` and `setup_context` of `torch.library.register_autograd`.
        vmap: A faster rule than one call for each slice, or None where it does not apply.
    """
    name, bracket, rest = schema.partition("(")
    qualified = f"anymask::{name}"
    torch.library.define(qualified, bracket + rest)
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    operator: Rule = getattr(torch.ops.anymask, name)

    def mapped(info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
        results = None if vmap is None else vmap(operator, info.batch_size, axes, arguments)
        return _slice_by_slice(operator, info.batch_size, axes, arguments) if results is None else results, 0

    if not schema.endswith("()"):
        torch.library.register_vmap(qualified, mapped)
    if differentiate is None:
        return operator
    torch.library.register_autograd(qualified, differentiate, setup_context=save)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active():
            return operator(*arguments)
        leaves, structure = _pytree.tree_flatten(arguments)
        return _UnderTransforms.apply(_Rules(operator, differentiate, save, structure), *leaves)

    return call


def _slice_by_slice(operator: Rule, count: int, axes: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    def part(argument: Any, axis: Any, n: int) -> Any:
        if isinstance(axis, list):
            return [part(*pair, n) for pair in zip(argument, axis, strict=True)]
        if axis is None:
            return argument
        return argument.select(axis, n) if count else argument.new_zeros(argument.movedim(axis, 0).shape[1:])

    # Even with no slices there is one call, for the results' shapes.
    results = [operator(*(part(*pair, n) for pair in zip(arguments, axes, strict=True))) for n in range(max(count, 1))]
    return _pytree.tree_map(lambda *slices: torch.stack(slices)[:count], *results)


class _Rules:
    """Not a tuple, which `torch.func` would take apart."""

    def __init__(self, operator: Rule, differentiate: Rule, save: Rule, structure: _pytree.TreeSpec) -> None:
        self.operator, self.differentiate, self.save, self.structure = operator, differentiate, save, structure

    def arguments(self, leaves: tuple[Any, ...]) -> Any:
        return _pytree.tree_unflatten(leaves, self.structure)


class _NestedContext:
    """An autograd context whose `needs_input_grad` has the operator's own structure."""

    def __init__(self, ctx: Any) -> None:
        self._ctx, self.needs_input_grad = ctx, ctx.rules.arguments(ctx.needs_input_grad[1:])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


class _UnderTransforms(torch.autograd.Function):
    """`torch.func.grad` cannot use an operator's own autograd rule, so this applies it from outside."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rules: _Rules, *leaves: Any) -> Any:
        return rules.operator(*rules.arguments(leaves))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.rules = inputs[0]
        ctx.rules.save(ctx, ctx.rules.arguments(inputs[1:]), output)

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> Any:
        nested, gradients = _NestedContext(ctx), [None]
        for needs, gradient in zip(nested.needs_input_grad, ctx.rules.differentiate(nested, *d_results), strict=True):
            gradients += [None] * len(_pytree.tree_leaves(needs)) if gradient is None else _pytree.tree_leaves(gradient)
        return tuple(gradients)


def random_seed(device: torch.device | str | int, generator: torch.Generator | None = None) -> Tensor:
    """It is drawn on the device, so that each replay of a CUDA graph draws again."""
    if torch.compiler.is_compiling() and generator is None:
        seed: Tensor = torch.ops.anymask.saved_seed(torch.empty(0, device=device))
        return seed
    return torch.randint(_SEEDS, (), device=device, generator=generator)


def _saved_seed(like: Tensor) -> Any:
    """Short of memory, the compiler recomputes even a random number in the backward pass, and so draws another. This
    runs while it traces, and marks the seed as one that it must save."""
    before = traceback.current_meta
    traceback.current_meta = {**before, "recompute": CheckpointPolicy.MUST_SAVE}
    try:
        return _copy(torch.randint(_SEEDS, (), device=like.device))
    finally:
        traceback.current_meta = before


# The compiler rewrites `randint`, and would drop a clone, but leaves this and its mark alone.
_copy = define_operator("copy(Tensor x) -> Tensor", torch.clone, torch.empty_like)
torch.library.define("anymask::saved_seed", "(Tensor like) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
torch.library.impl("anymask::saved_seed", "CompositeImplicitAutograd", _saved_seed)
