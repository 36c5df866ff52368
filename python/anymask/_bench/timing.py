"""The time of a call, in microseconds."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Call = Callable[[], Any]
_REPEATS, _ROUNDS = 5, 3


def wall_us(call: Call, device: str) -> float:
    """The median time until a call's work is done, the host's included."""
    wait: Callable[[], None] = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    times = []
    for _ in range(_REPEATS + 1):
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def host_us(call: Call) -> float:
    """The median of several bursts, each too short to fill the GPU's queue."""
    times = []
    for _ in range(41):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        times.append(1e4 * (time.perf_counter() - start))
    return statistics.median(times)


def gpu_us(call: Call, repeats: int = _REPEATS) -> float:
    """The median time on the GPU, from a cold L2."""
    filler = torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    call()
    torch.cuda._sleep(60_000_000)  # the host runs ahead meanwhile, and every contender starts equally cool
    for start, stop in events:
        filler.sum()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * float(start.elapsed_time(stop)) for start, stop in events)


def sustained_us(call: Call) -> float:
    """Back to back for a second, after half a second in which the card reaches its power limit."""
    repeats = max(int(5e5 / wall_us(call, "cuda")), 1)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event, count in (start, repeats), (stop, 2 * repeats):
        for _ in range(count):
            call()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * float(start.elapsed_time(stop)) / (2 * repeats)


def race(calls: dict[str, Call], device: str, hot: bool) -> dict[str, float]:
    """On a GPU the contenders take turns, so that a drift of its clock falls on all alike."""
    if device == "cpu":
        return {name: round(wall_us(call, device), 1) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in _ROUNDS * list(calls.items()):
        is_long = any(us > 4000 for us in times[name])
        times[name].append(sustained_us(call) if hot else gpu_us(call, 1 if is_long else _REPEATS))
    return {name: round(statistics.median(own), 1) for name, own in times.items()}
