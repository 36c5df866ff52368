"""Calls that are repeated on the same tensors, for which the host would otherwise take longer than the GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def prepare(function: Callable[..., Any], q: Tensor, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """Makes a call, such as of `paged_attention`, once; and gives a function that repeats it at next to no host time.

    Each repeat reads what the tensors then hold, a mask's and the lengths included, and has no gradients. On a GPU it
    is the replay of a CUDA graph, and overwrites the results of the one before.
    """
    call = torch.no_grad()(functools.partial(function, q, *args, **kwargs))
    call()  # which raises for bad arguments, and loads the kernels, outside the capture
    if not q.is_cuda:
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream(q.device)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            results = call()
        finally:
            graph.capture_end()

    def repeat() -> Any:
        if torch.cuda.is_current_stream_capturing():  # a graph cannot be replayed into another
            return call()
        graph.replay()
        return results

    return repeat
