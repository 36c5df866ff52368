"""Runs some suites, and prints each row beside its fastest peer."""

import json
import re
import statistics
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._functorch.config

from .._backends import backends
from . import workloads
from .chosen import chosen
from .measure import Row, Setup, measure_attention, measure_step
from .peers import PEERS
from .steps import Step, decode

SUITES: dict[str, Callable[[str, int], Iterator[Any]]] = {
    "plain": workloads.plain,
    "masked": workloads.masked,
    "shapes": workloads.shapes,
    "options": workloads.options,
    "chosen": chosen,
    "grids": workloads.grids,
    "fp8": workloads.fp8,
    "decode": decode,
}
DEFAULT_SUITES = ["plain", "masked"]
WORK = {"forward": 1, "backward": 2.5}


class Settings(NamedTuple):
    suites: list[str]
    backend: str | None
    dtype: str | None
    only: re.Pattern[str]
    backward: bool
    flex: bool
    peers: list[str] | None
    hot: bool
    seed: int
    json: Path | None


def best_peer(row: Row, direction: str) -> tuple[str, float] | None:
    """Its name, and its time over anymask's."""
    times = row[f"{direction}_us"]
    name = min(set(times) & set(PEERS), key=times.get, default=None)
    return None if name is None else (name, times[name] / times["anymask"])


def _describe(row: Row, direction: str) -> str:
    times = row[f"{direction}_us"]
    ours = times["anymask"]
    words = f"{direction:<8} {ours / 1e3:9.3f} ms {1e3 * WORK[direction] * row['gflop'] / ours:7.4g} TFLOP/s"
    words += f" {row['cache_mb'] / ours:5.2f} TB/s" if "cache_mb" in row else ""
    words += f" (options {ours / times['bare']:.2f})" if "bare" in times else ""
    if best := best_peer(row, direction):
        words += f" {best[1]:6.2f}x  " + ", ".join(f"{n} {us / 1e3:.3f}" for n, us in times.items() if n in PEERS)
    return words


def _summarise(suite: str, rows: list[Row]) -> None:
    for direction in WORK:
        if ratios := {row["name"]: best[1] for row in rows if (best := best_peer(row, direction))}:
            mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
            print(f"{suite}, {direction}: geometric mean {mean:.2f}, worst {ratios[worst]:.2f} ({worst})")


def _choose_peers(settings: Settings, device: str) -> list[str]:
    for name in settings.peers or ():
        if name not in PEERS or not PEERS[name].is_installed():
            raise ValueError(f"--peers has {name!r}, which is not installed or not one of: {', '.join(PEERS)}")
    usable = [name for name in PEERS if PEERS[name].is_installed()] if device == "cuda" else ["sdpa-flash", "flex"]
    return settings.peers or [name for name in usable if settings.flex or not name.startswith("flex")]


def run(settings: Settings) -> None:
    usable = [s for s in backends() if s.available and (s.name == "cpu" or torch.cuda.is_available())]
    backend = next((s for s in usable if settings.backend in (None, s.name)), None)
    if backend is None:
        raise ValueError(f"backend '{settings.backend}' cannot run here; `python -m anymask info` says why")
    device = "cpu" if backend.name == "cpu" else "cuda"
    suites = list(SUITES) if "all" in settings.suites else settings.suites or DEFAULT_SUITES
    for suite in suites:
        if suite not in (SUITES if device == "cuda" else DEFAULT_SUITES):
            raise ValueError(f"suite {suite!r} needs a GPU, or is not one of: all, {', '.join(SUITES)}")
    dtype = getattr(torch, settings.dtype or ("float32" if device == "cpu" else "bfloat16"))
    peers = _choose_peers(settings, device)
    setup = Setup(device, dtype, settings.backend, peers, settings.backward, settings.hot, settings.seed)
    torch._functorch.config.donated_buffer = False  # a compiled peer's backward pass runs many times
    warnings.simplefilter("ignore")  # the peers' compilers would bury the table

    machine = backend.detail + (f", {torch.get_num_threads()} threads" if device == "cpu" else "")
    report: dict[str, Any] = {"backend": backend.name, "on": machine, "dtype": str(dtype), "torch": torch.__version__}
    print(", ".join(report.values()), f"\nPeers: {', '.join(peers)}")
    print("Rates count visible pairs only. The ratio is over the fastest peer; the peers' times follow in ms.")
    report |= {"seed": settings.seed, "hot": settings.hot, "rows": []}

    def save() -> None:
        if settings.json:
            settings.json.write_text(json.dumps(report, indent=1) + "\n")

    save()  # so that a bad path fails at once
    names = []
    for suite in suites:
        for problem in SUITES[suite](device, settings.seed):
            names.append(problem.name)
            if not settings.only.search(problem.name):
                continue
            print(f"{problem.name:<24}", end="", flush=True)
            row = measure_step(problem, setup) if isinstance(problem, Step) else measure_attention(problem, setup)
            lines = [_describe(row, direction) for direction in WORK if row[f"{direction}_us"]]
            lines += [f"{name} is left out: {why}" for name, why in row.get("left_out", {}).items()]
            print(f"\n{'':24}".join(lines), flush=True)
            report["rows"].append({"suite": suite} | row)
            save()
        _summarise(suite, [row for row in report["rows"] if row["suite"] == suite])
    if not report["rows"]:
        raise ValueError(f"--only matches none of: {', '.join(names)}")
