"""Times anymask beside the PyTorch back ends that are present, and checks that they agree."""

import functools
import json
import re
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._backends import backends
from .._ops.attention import attention
from .._plan import plan
from .workloads import Workload, workloads

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_ROUNDS = 5


class Settings(NamedTuple):
    backend: str | None
    dtype: str | None
    only: re.Pattern[str]
    backward: bool
    flex: bool
    json: Path | None


def wall_us(call: Callable[[], Any], device: str) -> float:
    """The median time until a call's work is done, the host's included."""
    wait: Callable[[], None] = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    times = []
    for _ in range(_ROUNDS + 1):
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def gpu_us(call: Callable[[], Any]) -> float:
    """The median time on the GPU, from a cold L2."""
    filler = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_ROUNDS)]
    call()
    torch.cuda._sleep(60_000_000)  # the host runs ahead meanwhile, and every contender starts equally cool
    for start, stop in events:
        filler.sum()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * float(start.elapsed_time(stop)) for start, stop in events)


def _sdpa(backend: SDPBackend, **arguments: Any) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a back end that declines says why at length
            return F.scaled_dot_product_attention(q, k, v, **arguments)

    return attend


def _flex(visible: Tensor) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()
    length = visible.shape[-1]
    blocks = create_block_mask(lambda b, h, i, j: visible[0, 0, i, j], None, None, length, length, str(visible.device))
    return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)  # type: ignore[return-value]


def _peers(w: Workload, visible: Tensor, q: Tensor, flex: bool) -> dict[str, Attend]:
    kernels = {"sdpa-flash": SDPBackend.FLASH_ATTENTION}
    if q.is_cuda:
        kernels |= {"sdpa-cudnn": SDPBackend.CUDNN_ATTENTION, "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION}
    told: dict[str, Any] = {"is_causal": w.mask() is not None}
    if not w.builtin:
        told = {"attn_mask": q.new_zeros(()).where(visible, -torch.inf)}
    return {name: _sdpa(kernel, **told) for name, kernel in kernels.items()} | (
        {"flex": _flex(visible)} if flex else {}
    )


def _measure(w: Workload, device: str, dtype: torch.dtype, settings: Settings) -> dict[str, Any]:
    shape = w.batch, w.length, w.heads, w.dim
    q, k, v, d_out = (torch.randn(shape, device=device, dtype=dtype).transpose(1, 2) for _ in range(4))
    inputs = [x.requires_grad_(settings.backward) for x in (q, k, v)]
    mask = w.mask()
    everything = torch.ones((), dtype=torch.bool, device=device).expand(1, 1, w.length, w.length)
    visible = everything if mask is None else mask.to_dense(1, 1, w.length, w.length, device=device)
    planned = plan(mask, q, k)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, planned, backend=settings.backend)

    timed = gpu_us if device == "cuda" else functools.partial(wall_us, device=device)
    row: dict[str, Any] = {
        "name": w.name,
        "gflop": 4e-9 * int(visible.count_nonzero()) * w.batch * w.heads * w.dim,
        "plan_us": wall_us(lambda: plan(w.mask(), q, k), device),
        "forward_us": {},
        "backward_us": {},
    }
    expected = ours(*inputs).detach().float()
    contenders: dict[str, Attend] = {"anymask": ours, **_peers(w, visible, q, settings.flex)}
    for name, attend in contenders.items():
        try:
            out = attend(*inputs)
        except RuntimeError:  # this peer does not take the problem
            continue
        if not (out.detach() - expected).norm() <= 0.02 * expected.norm():
            raise RuntimeError(f"anymask and {name} disagree on {w.name}")
        row["forward_us"][name] = timed(functools.partial(attend, *inputs))
        if settings.backward:
            row["backward_us"][name] = timed(functools.partial(torch.autograd.grad, out, inputs, d_out, True))
    return row


def _describe(row: dict[str, Any], direction: str, work: float) -> str:
    times = dict(row[f"{direction}_us"])
    ours = times.pop("anymask")
    words = f"{direction:<8} {ours / 1e3:9.3f} ms {1e3 * work * row['gflop'] / ours:7.3g} TFLOP/s"
    if times:
        words += f"  {min(times.values()) / ours:6.2f}x  " + ", ".join(f"{n} {us / 1e3:.3f}" for n, us in times.items())
    return words


def run(settings: Settings) -> None:
    usable = [s for s in backends() if s.available and (s.name == "cpu" or torch.cuda.is_available())]
    chosen = next((s for s in usable if settings.backend in (None, s.name)), None)
    if chosen is None:
        raise ValueError(f"backend '{settings.backend}' cannot run here; `python -m anymask info` says why")
    device = "cpu" if chosen.name == "cpu" else "cuda"
    dtype = getattr(torch, settings.dtype or ("float32" if device == "cpu" else "bfloat16"))
    everything = list(workloads(device))
    problems = [w for w in everything if settings.only.search(w.name)]
    if not problems:
        raise ValueError(f"--only matches none of: {', '.join(w.name for w in everything)}")

    machine = chosen.detail + (f", {torch.get_num_threads()} threads" if device == "cpu" else "")
    report: dict[str, Any] = {"backend": chosen.name, "on": machine, "dtype": str(dtype), "torch": torch.__version__}
    print(", ".join(report.values()))
    print("Rates count visible pairs only. The ratio is over the fastest of PyTorch's, whose times follow in ms.")
    report["rows"] = []
    for n, w in enumerate(problems, 1):
        if settings.json:
            settings.json.write_text(json.dumps(report, indent=1))  # so that a bad path fails at once
        print(f"[{n:2}/{len(problems)}] {w.name:<17}", end=" ", flush=True)
        row = _measure(w, device, dtype, settings)
        print(_describe(row, "forward", 1), f" (plan {row['plan_us'] / 1e3:.3f})")
        if settings.backward:
            print(" " * 25, _describe(row, "backward", 2.5))
        report["rows"].append(row)
    if settings.json:
        settings.json.write_text(json.dumps(report, indent=1))
