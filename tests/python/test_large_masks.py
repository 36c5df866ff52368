"""Mask expressions that are long, deep, or use one part twice."""

import copy
import pickle

import pytest
import torch
from torch.utils import _pytree

import anymask
import oracle
from anymask import masks


def chain(links, length=70, device="cpu"):
    p, j = oracle.positions(length, length, device)
    mask, visible = masks.causal(), j <= p
    for n in range(links):
        mask = ~(~(mask & masks.window(n % 50 + 5, None)) & ~masks.prefix(n % 7)) | masks.sliding_window(2)
        visible = (visible & (j >= p - n % 50 - 5)) | (j < n % 7) | ((j <= p) & (j > p - 2))
    return mask, visible


def test_a_long_chain_runs(one):
    one.check(*one.qkv(1, 1, 70), *chain(500, device=one.device))


def test_a_long_chain_prints_pickles_and_maps():
    mask, visible = chain(3000)
    mask &= masks.keys(torch.ones(70, dtype=torch.bool))
    for same in (pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask), _pytree.tree_map(torch.clone, mask)):
        assert repr(same) == repr(mask)
        assert torch.equal(same.to_dense(1, 1, 70, 70)[0, 0], visible)


def test_a_hundred_thousand_links():
    mask, narrow, wide = masks.causal(), masks.prefix(1), masks.window(2, None)
    for _ in range(50_000):
        mask = (mask & wide) | narrow
    planned = anymask.plan(mask, *torch.empty(2, 1, 1, 6, 8))
    assert planned.stats().visible_pairs == 18


def test_a_balanced_tree_of_one_operator():
    parts = [masks.window(n % 3, 0) for n in range(1024)]
    while len(parts) > 1:
        parts = [a | b for a, b in zip(parts[::2], parts[1::2], strict=True)]
    assert torch.equal(parts[0].to_dense(1, 1, 9, 9), masks.window(2, 0).to_dense(1, 1, 9, 9))


def test_a_mask_that_doubles_is_refused():
    mask = masks.causal()
    with pytest.raises(ValueError, match="the most is 262144"):
        for _ in range(100):
            mask = mask | ~mask


def test_a_tree_that_is_used_twice_survives_a_pytree_map(device):
    tree = masks.tree(torch.tensor([-1, 0, 0], device=device))
    mask = (tree & masks.sliding_window(9)) | (tree & masks.prefix(4))
    assert torch.equal(_pytree.tree_map(torch.clone, mask).to_dense(1, 1, 20, 20), mask.to_dense(1, 1, 20, 20))


@pytest.mark.parametrize("join", [lambda a, f: a & f, lambda a, f: a | ~f, lambda a, f: ~(f & a)])
def test_a_selection_asks_a_function_only_about_the_kept_tokens(device, join):
    calls = []
    even = masks.from_function(lambda b, h, i, j: calls.append(0) or (i + 2 * j + b) % 3 == 0)
    first = torch.stack([torch.randperm(10**6, device=device)[:100] for _ in range(2)])
    second = torch.arange(0, 100, 3, device=device)
    mask = join(masks.causal(), even).select(first, 10**6).select(second, 100)
    kept, b = first[:, second], torch.arange(2, device=device)[:, None, None]
    i, j = kept[:, :, None], kept[:, None]
    assert torch.equal(mask.to_dense(2, 1, 34, 34)[:, 0], join(j <= i, (i + 2 * j + b) % 3 == 0))
    assert len(calls) <= 2


def test_tiles_that_overflow_the_pool(one):
    """The call has room to store only some of them, and its kernels compute the rest. Every 97th query is checked."""
    ids = torch.randint(40, (6400,), device=one.device)
    q, k, v = (x.requires_grad_() for x in one.qkv(1, 2, 6400, dim=32))
    plan, rows = anymask.plan(masks.documents(ids), q, k), torch.arange(0, 6400, 97, device=one.device)
    assert plan.stats().unstored > 3000

    def some_rows(few, k, v):
        return one.attention(q.detach().index_copy(2, rows, few), k, v, plan)[:, :, rows]

    oracle.check(some_rows, q[:, :, rows], k, v, ids[rows, None] == ids, backward=True)
