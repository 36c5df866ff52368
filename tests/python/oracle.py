"""Attention as its definition states it, and the error that a fused kernel is allowed."""

import torch
from torch import Tensor


def attend(
    q,
    k,
    v,
    visible=None,
    *,
    scale=None,
    bias=None,
    alibi_slopes=None,
    softcap=None,
    sinks=None,
    relative_bias=None,
    relative_origin=None,
):
    """Output and log-sum-exp. Products are rounded to the inputs' type, as unfused attention rounds them."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (q @ k.mT).to(wide) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    p, j = positions(q.shape[2], k.shape[2], q.device)
    if relative_bias is not None:
        count = relative_bias.shape[-1]
        column = (j - p + (count // 2 if relative_origin is None else relative_origin)).clamp(0, count - 1)
        scores = scores + relative_bias.to(wide).expand(*scores.shape[:3], count).gather(3, column.expand_as(scores))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * (p - j).abs()
    if visible is not None:
        scores = scores.where(visible, -torch.inf)
    extra = scores.new_full((), -torch.inf) if sinks is None else sinks[:, None, None].to(wide)
    scores = torch.cat([scores, extra.expand(*scores.shape[:3], 1)], -1)
    live = scores.amax(-1, keepdim=True) > -torch.inf
    scores = scores.where(live, 0)
    weights = (scores.softmax(-1) * live)[..., :-1]
    return weights.to(v.dtype) @ v, scores.logsumexp(-1).where(live[..., 0], -torch.inf)


def positions(q_len: int, kv_len: int, device) -> tuple[Tensor, Tensor]:
    """A column of query positions and a row of key positions."""
    return torch.arange(kv_len - q_len, kv_len, device=device)[:, None], torch.arange(kv_len, device=device)


def causal(q: Tensor, k: Tensor) -> Tensor:
    p, j = positions(q.shape[2], k.shape[2], q.device)
    return j <= p


def assert_accurate(got: Tensor, exact: Tensor, plain: Tensor, what: str, slack: float = 0.0) -> None:
    """`got` may err twice as much as `plain` (a gradient, three times), plus two roundings at the largest magnitude."""
    assert got.shape == exact.shape, f"{what}: shape {tuple(got.shape)}, expected {tuple(exact.shape)}"
    assert got.isfinite().all(), f"{what} is not finite"
    if exact.numel():
        rounding = max(torch.finfo(got.dtype).eps, 1e-5) * exact.abs().max() + 1e-4 + slack
        allowed = (2 if what == "output" else 3) * (plain.double() - exact).abs().nan_to_num(0, 0, 0).max() + rounding
        error = (got.double() - exact).abs().max()
        assert error <= allowed, f"{what}: error {error:.3g}, allowed {allowed:.3g}"


def check(fused, q, k, v, visible=None, *, backward=False, **options) -> None:
    """Holds `fused(q, k, v, **options)` to the float64 result, with gradients on request."""
    names = ["q", "k", "v", *(name for name in ("bias", "relative_bias", "sinks") if name in options)]
    given = {"q": q, "k": k, "v": v} | options
    d_out = torch.randn(*q.shape[:3], v.shape[-1], device=q.device).to(q.dtype)

    def results(function, cast):
        leaves = {name: cast(given[name]).detach().requires_grad_(backward) for name in names}
        arguments = given | leaves
        qkv = [arguments.pop(name) for name in "qkv"]
        out = function(*qkv, **arguments)
        return [out, *(torch.autograd.grad(out, list(leaves.values()), d_out.to(out.dtype)) if backward else ())]

    def unfused(*qkv, **rest):
        return attend(*qkv, visible, **rest)[0]

    runs = results(fused, lambda x: x), results(unfused, Tensor.double), results(unfused, lambda x: x)
    slack = [0.0] * len(runs[0])
    if backward and q.numel() and k.numel():
        # A fused backward pass takes each row's d_out·out from the rounded output. This is the effect of that.
        drift = ((runs[2][0] - runs[1][0]).detach().nan_to_num(0, 0, 0) * d_out).sum(-1)
        leaves = {name: given[name].double().detach().requires_grad_() for name in names}
        lse = attend(**(given | leaves), visible=visible)[1]
        effects = torch.autograd.grad(lse, list(leaves.values()), drift, materialize_grads=True)
        slack[1:] = [3 * float(x.detach().abs().max()) for x in effects]
    for what, extra, *triple in zip(["output", *(f"d{name}" for name in names if backward)], slack, *runs, strict=True):
        assert_accurate(*(x.detach() for x in triple), what, extra)
