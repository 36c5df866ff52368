"""Sequences so long that a plan cannot keep the state of every tile."""

import pytest
import torch

import anymask
import oracle
from anymask import masks

SUPERTILE = 2048


def by_groups(target, ids, mask, causal, groups, **options):
    """Holds the results of some groups of tokens to those of each group alone."""
    q, k, v, d_out = (target.randn(1, 1, len(ids), 8).requires_grad_() for _ in range(4))
    out = target.attention(q, k, v, mask, **options)
    results = (out, *torch.autograd.grad(out, (q, k, v), d_out))
    for group in groups:
        own = (ids == group).nonzero()[:, 0]

        def alone(dtype, own=own):
            inputs = [x[:, :, own].detach().to(dtype).requires_grad_() for x in (q, k, v)]
            out = oracle.attend(*inputs, oracle.causal(*inputs[:2]) if causal else None)[0]
            return out, *torch.autograd.grad(out, inputs, d_out[:, :, own].to(out.dtype))

        names = ("output", "dq", "dk", "dv")
        for name, got, exact, plain in zip(names, results, alone(torch.float64), alone(q.dtype), strict=True):
            oracle.assert_accurate(got[:, :, own], exact, plain, name)
    assert not any(x[:, :, ids < 0].any() for x in results)


@pytest.mark.parametrize("deterministic", [False, True])
def test_documents(one, deterministic):
    ids = torch.arange(300_000, device=one.device) // 150
    mask = masks.causal() & masks.documents(ids.int())
    by_groups(one, ids, mask, True, [0, 13, 1000, 1999], deterministic=deterministic)


@pytest.mark.parametrize("deterministic", [False, True])
def test_more_partial_supertiles_than_a_plan_holds(one, deterministic):
    """A few tokens of every 2048 see one another, so each supertile has one partial tile."""
    token = torch.arange(135 * SUPERTILE - 9, device=one.device)
    ids = torch.where(token % SUPERTILE < 6, token % 2, -1)
    by_groups(one, ids, masks.documents(ids.int()), False, [0, 1], deterministic=deterministic)


def test_the_tiles_of_an_unstored_supertile_are_still_skipped(device):
    token = torch.arange(135 * SUPERTILE, device=device)
    shape = torch.empty(1, 1, len(token), 1, device=device)
    stats = anymask.plan(masks.documents(torch.where(token % SUPERTILE < 64, 0, -1)), shape, shape).stats()
    assert (stats.full, stats.mixed) == (135 * 135, 0)


def test_a_million_tokens_with_sinks(device):
    n, shape = 1_000_000, torch.empty(1, 1, 1_000_000, 1, device=device)
    plan = anymask.plan(masks.sliding_window(256) | (masks.causal() & masks.prefix(4)), shape, shape)
    in_window = 256 * n - 255 * 256 // 2
    assert plan.stats().visible_pairs == in_window + sum(n - 256 - sink for sink in range(4))
    assert plan.nbytes < 120 * n


def test_a_large_tree(device):
    nodes = torch.arange(20_000, device=device)
    shape = torch.empty(1, 1, len(nodes), 1, device=device)
    plan = anymask.plan(masks.tree((nodes - 1) // 2), shape, shape)
    assert plan.stats().visible_pairs == sum((node + 1).bit_length() for node in range(len(nodes)))
    assert plan.nbytes < 10_000_000
