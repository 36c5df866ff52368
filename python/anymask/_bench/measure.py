"""One row of the benchmark: every contender is checked against the definition, and only then timed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._ops.attention import attention
from .._ops.serving import paged_attention
from .._plan import plan
from . import peers
from .steps import E4M3, Batch, Step
from .timing import Call, race, wall_us
from .workloads import Workload

Row = dict[str, Any]


@dataclass
class Setup:
    device: str
    dtype: torch.dtype
    backend: str | None
    peers: list[str]
    backward: bool
    hot: bool
    seed: int


class Inputs:
    """`qkv` are `[batch, heads, length, dim]` views of `[batch, length, heads, dim]`. `leaves` get the gradients."""

    def __init__(self, w: Workload, device: str, dtype: torch.dtype, backward: bool) -> None:
        def draw(length: int, heads: int, dim: int) -> Tensor:
            return torch.randn(w.batch, length, heads, dim, device=device, dtype=dtype).transpose(1, 2)

        self.leaves = [draw(w.length, w.heads, w.dim) * w.spread, draw(w.kv_length, w.kv_heads, w.dim)]
        self.leaves += [] if w.is_latent else [draw(w.kv_length, w.kv_heads, w.value_dim)]
        if "fp8_probs" in w.options:
            self.leaves, backward = [x.to(E4M3) for x in self.leaves], False
        self.learned = [w.options[w.learned]] if w.learned else []
        q, k, *rest = (x.requires_grad_(backward) for x in self.leaves + self.learned)
        self.qkv = [q, k, k[..., : w.value_dim] if w.is_latent else rest[0]]
        self.d_out = draw(w.length, w.heads, w.value_dim)


def _exact_rows(w: Workload, rows: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Some rows of the output, in float32."""
    given, groups = w.options, (w.batch, w.kv_heads, -1)
    scores = q.float()[:, :, rows].reshape(*groups, w.dim) @ k.float().mT * w.dim**-0.5
    scores = scores.view(w.batch, w.heads, len(rows), -1)
    if "softcap" in given:
        scores = given["softcap"] * torch.tanh(scores / given["softcap"])
    if (bias := peers.dense_bias(w, rows)) is not None:
        scores = scores + bias
    seen = w.rows(rows, w.heads)
    weights = scores.masked_fill(~seen, -1e30).softmax(-1) * seen
    return torch.matmul(weights.view(*groups, w.kv_length), v.float()).view(*scores.shape[:3], -1)


def _is_near(got: Tensor | None, exact: Tensor, is_fp8: bool) -> bool:
    error = torch.inf if got is None else (got.float().nan_to_num() - exact.float()).norm()
    return bool(error < (0.04 if is_fp8 else 0.02) * exact.float().norm())


def _entrants(row: Row, enter: Callable[[str], tuple[bool, Any] | None], names: list[str]) -> dict[str, Any]:
    """`enter` tells whether a contender is right, and gives its calls. A peer that is wrong or fails is left out."""
    entered: dict[str, Any] = {}
    for name in "anymask", *names:
        try:
            result = enter(name)
            if result and not result[0]:
                raise RuntimeError(f"{name} gives a wrong result for {row['name']}")
        except Exception as error:  # a peer declines a problem in a way of its own
            if name == "anymask":
                raise
            row.setdefault("left_out", {})[name] = f"{type(error).__name__}: {error}"[:120]
        else:
            entered |= {name: result[1]} if result else {}
    return entered


def measure_attention(w: Workload, setup: Setup) -> Row:
    given = Inputs(w, setup.device, setup.dtype, setup.backward)
    q, k, _ = given.qkv
    queries, leaves = torch.arange(w.length, device=setup.device), given.leaves + given.learned
    pairs = w.pairs or sum(int(w.rows(part).count_nonzero()) for part in queries.split(4096))
    row: Row = {"name": w.name, "gflop": round(2e-9 * pairs * w.heads * (w.dim + w.value_dim), 1)}
    row["plan_us"] = round(wall_us(lambda: plan(w.mask(), q, k), setup.device), 1)
    mask = w.mask() if w.lists else plan(w.mask(), q, k)

    # Only some rows are checked. The check's d_out is 0 in the others, so it still covers every gradient.
    rows = torch.cat([queries[:1], queries[-1:], queries[1:-1][torch.randperm(w.length - 2)[:40]]])
    exact = _exact_rows(w, rows, *given.qkv)
    live = exact.detach().any(-1, keepdim=True)  # some peers leave padding unwritten
    d_rows = torch.zeros_like(given.d_out).index_copy_(2, rows, given.d_out[:, :, rows] * live)
    gradients = torch.autograd.grad(exact, leaves, d_rows[:, :, rows].float(), True) if q.requires_grad else ()

    def ours(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any] = w.options) -> Any:
        return attention(q, k, v, mask, backend=setup.backend, **options)

    def enter(name: str) -> tuple[bool, tuple[Call, Call | None]] | None:
        bare = functools.partial(ours, options={})
        attend = ours if name == "anymask" else bare if name == "bare" else peers.PEERS[name].attend(w, *given.qkv)
        if attend is None:
            return None
        out = attend(*given.qkv)
        results = [(out[:, :, rows].where(live, 0), exact)]
        step = functools.partial(torch.autograd.grad, out, leaves, retain_graph=True, allow_unused=True)
        if out.requires_grad:
            results += list(zip(step(d_rows), gradients, strict=True))[: None if name == "anymask" else 1]
        is_comparable = name not in ("bare", "flash4-dense") and "dropout_p" not in w.options
        is_right = not is_comparable or all(_is_near(*pair, q.dtype == E4M3) for pair in results)
        backward = functools.partial(step, given.d_out) if out.requires_grad else None
        return is_right, (functools.partial(attend, *given.qkv), backward)

    calls = _entrants(row, enter, setup.peers + ["bare"] * (bool(w.options) and q.dtype != E4M3))
    for n, key in enumerate(("forward_us", "backward_us")):
        row[key] = race({name: both[n] for name, both in calls.items() if both[n]}, setup.device, setup.hot)
    return row


def measure_step(s: Step, setup: Setup) -> Row:
    batch = Batch(s, setup.dtype, setup.seed)
    keys = s.requests * s.chosen or int(batch.lengths.sum())
    pairs = (keys - (0 if s.chosen else s.requests * (s.new_tokens - 1) / 2)) * s.new_tokens
    row: Row = {"name": s.name, "gflop": round(2e-9 * pairs * s.heads * (s.dim + batch.v.shape[3]), 1)}
    row["cache_mb"] = round(1e-6 * keys * batch.k[0, 0].nbytes * (1 if s.is_latent else 2), 1)
    arguments = *(x.transpose(1, 2) for x in (batch.q, batch.k, batch.v)), batch.table, batch.lengths, batch.mask()
    exact = batch.exact_last_token()

    def ours() -> Tensor:
        return paged_attention(*arguments, fp8_probs=s.fp8 == "all", backend=setup.backend).transpose(1, 2)

    def enter(name: str) -> tuple[bool, Call] | None:
        call = ours if name == "anymask" else peers.PEERS[name].step(batch)
        return None if call is None else (_is_near(call()[-1, -1], exact, bool(s.fp8)), call)

    return row | {"forward_us": race(_entrants(row, enter, setup.peers), "cuda", setup.hot), "backward_us": {}}
