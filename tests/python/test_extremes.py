"""Huge scores, long sums, and memory that is not what it seems."""

import random

import pytest
import torch

import anymask
import oracle
from anymask import masks


def results(t, q, k, v, mask=None, **options):
    """The output, and the gradients of its sum."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = t.attention(*leaves, mask, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, torch.ones_like(out))


def assert_near(got, exact, share=0.02):
    assert (got.double() - exact).norm() <= share * exact.norm()


@pytest.mark.parametrize("low", [-1e9, -1e30, -1e4])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_padding_by_a_low_bias(t, low, dim):
    q, k, v = t.qkv(2, 4, 150, 200, dim, kv_heads=2)
    bias = torch.zeros(150, 1, device=t.device)
    bias[100:] = low
    scores = (q.float() @ k.float().repeat_interleave(2, 1).mT) * dim**-0.5 + bias  # the rounding is the point
    weights = scores.double().where(oracle.causal(q, k), -torch.inf).softmax(-1).sum(2)
    dv = results(t, q, k, v, masks.causal(), bias=bias)[3]
    assert_near(dv[..., 0], weights.unflatten(1, (2, 2)).sum(2))
    lse = t.attention(q, k, v, masks.causal(), bias=bias, return_lse=True)[1]
    assert_near(anymask.key_weights(q, k, lse, masks.causal(), bias=bias, backend=t.backend), weights)


@pytest.mark.parametrize("gain", [1e2, 1e4, 1e7, 1e12])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("mask", [None, masks.neighborhood((16, 24), (3, 3))], ids=["plain", "patches"])
def test_huge_scores(t, gain, dim, mask):
    q, k, v = t.qkv(1, 2, 384, dim=dim)
    visible = None if mask is None else mask.to_dense(1, 1, 384, 384, device=t.device)
    leaf = v.double().requires_grad_()
    exact = oracle.attend(q.double(), k.double(), leaf, visible, scale=gain)[0]
    for deterministic in (False, True):
        out, dq, dk, dv = results(t, q, k, v, mask, scale=gain, deterministic=deterministic)
        assert_near(out, exact)
        assert_near(dv, torch.autograd.grad(exact.sum(), leaf, retain_graph=True)[0])
        assert t.dtype == torch.float16 or (dq.isfinite().all() and dk.isfinite().all())


def test_one_huge_row_leaves_the_others_right(t):
    q, k, v = t.qkv(2, 2, 300)
    clean = results(t, q, k, v, masks.causal())
    q[1, 1, 170] *= 1e4
    got = results(t, q, k, v, masks.causal())
    for x, expected in zip(got, clean, strict=True):
        assert_near(x[0], expected[0].double())
    assert_near(got[3].float().sum(2), torch.full((2, 2, 64), 300.0, device=t.device))


def test_a_sink_beside_huge_scores(t):
    q, k, v = t.qkv(1, 1, 64)
    sinks = torch.full((1,), -1e9, device=t.device, requires_grad=True)
    out = t.attention(q, k, torch.ones_like(v), bias=sinks.detach(), sinks=sinks)
    assert_near(torch.autograd.grad(out.float().sum(), sinks)[0], torch.tensor([-64 * 64 * 64 / 65**2]).to(sinks))


def test_merging_parts_with_a_huge_lse(device):
    outs = [torch.randn(1, 1, 4, 8, device=device, requires_grad=True) for _ in range(2)]
    out, _ = anymask.merge(outs, [torch.full((1, 1, 4), -1e9, device=device)] * 2)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), outs[0])[0], torch.full_like(out, 0.5))


def assert_is_one(x):
    assert (x.float() - 1).abs().max() <= torch.finfo(x.dtype).eps


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("q_len", [40, 130])
@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}], ids=["plain", "softcap"])
def test_a_constant_comes_through_a_long_row(gpu, dim, q_len, options):
    """Large scores in the middle move the row max when earlier parts of the sum have been put aside."""
    length = 2**21 + 77
    q, k = (torch.randn(1, 1, n, dim, device="cuda", dtype=gpu.dtype) for n in (q_len, length))
    q[..., 0], k[..., 0] = dim**0.5, 0
    k[:, :, length // 3 : -length // 3, 0] = 50
    assert_is_one(gpu.attention(q, k, torch.ones_like(k), batch_invariant=True, **options))


def test_a_constant_comes_through_a_long_row_of_fine_blocks(gpu):
    q, k = (torch.randn(1, 1, n, 128, device="cuda", dtype=gpu.dtype) for n in (256, 2**22))
    grid = torch.rand(4, 2**16, device="cuda") < 0.5
    assert_is_one(gpu.attention(q, k, torch.ones_like(k), masks.blocks(grid, 64)))


def test_a_constant_comes_through_a_long_latent_row(gpu):
    q, cache = (torch.randn(1, n, m, 576, device="cuda", dtype=gpu.dtype) / 2 for n, m in ((64, 1), (1, 4096)))
    cache[..., :512] = 1
    table, lengths = torch.zeros(1, 512, dtype=torch.int32, device="cuda"), gpu.ints([2**21])
    options = {"batch_invariant": True, "backend": gpu.backend}
    assert_is_one(anymask.paged_attention(q, cache, cache[..., :512], table, lengths, **options))


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_gradients_of_keys_that_many_queries_see(gpu, dim):
    """There are enough keys that their queries are not split, and all weights are equal."""
    queries, keys = 2**21, 2**17
    q, k = (torch.zeros(1, 1, n, dim, device="cuda", dtype=gpu.dtype) for n in (queries, keys))
    out, lse = torch.zeros_like(q), torch.full((1, 1, queries), 3.0, device="cuda")
    d_out = torch.full_like(q, 0.3)
    dv = anymask.attention_backward(d_out, q, k, k, out, lse, masks.prefix(128), backend=gpu.backend)[2]
    weight, gradient = (float(torch.tensor(x, dtype=gpu.dtype)) for x in (torch.e**-3, 0.3))
    assert (dv[:, :, :128].double() / (weight * gradient * queries) - 1).abs().max() <= torch.finfo(dv.dtype).eps


@pytest.mark.parametrize("seed", range(12))
def test_nan_outside_a_band(one, seed):
    rng = random.Random(seed)
    q_len, kv_len = rng.choice([1, 70, 200]), rng.choice([50, 300, 700])
    mask = rng.choice([masks.causal("top_left"), masks.causal(), masks.sliding_window(20), masks.window(5, 9)])
    visible = mask.to_dense(1, 1, q_len, kv_len, device=one.device)[0, 0]
    q, k, v = one.qkv(1, 2, q_len, kv_len)
    clean = results(one, q, k, v, mask, deterministic=True)
    q[:, :, ~visible.any(1)] = k[:, :, ~visible.any(0)] = v[:, :, ~visible.any(0)] = torch.nan
    torch.testing.assert_close(results(one, q, k, v, mask, deterministic=True), clean, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(30))
def test_a_paged_tree_with_more_queries_than_keys(one, seed):
    rng = random.Random(seed)
    q_len, kv_len = rng.randint(3, 9), rng.randint(1, 5)
    tree = masks.tree(one.ints([rng.randint(-1, n - 1) for n in range(rng.randint(1, kv_len))]))
    other = rng.choice([masks.window(rng.randint(0, 3), rng.randint(0, 6)), masks.window(1, None), masks.chunked(2)])
    mask = rng.choice([tree | other, tree & other, tree | ~other])
    q, k, v = one.qkv(1, 1, q_len, kv_len)
    out = anymask.paged_attention(q, k, v, one.ints([[0]]), one.ints([kv_len]), mask, backend=one.backend)
    torch.testing.assert_close(out, one.attention(q, k, v, mask), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("softcap", [1e10, 1e20, 1e30, 1e36, torch.finfo(torch.float32).max])
def test_a_huge_softcap_changes_nothing(t, softcap):
    t.check(*t.qkv(1, 2, 130), softcap=softcap)


@pytest.mark.parametrize("overlapped", range(3))
def test_out_may_overlap_an_input(t, overlapped):
    memory, inputs = t.randn(1, 1, 1001, 8), list(t.qkv(1, 1, 1000, dim=8))
    inputs[overlapped] = memory[:, :, :-1]
    expected = t.attention(*inputs)
    assert torch.equal(t.attention(*inputs, out=memory[:, :, 1:]), expected)


@pytest.mark.parametrize("kept_bytes", [0, 100])
def test_a_view_whose_storage_was_resized(one, kept_bytes):
    q, k, v = one.qkv()
    k, ids = one.randn(3, 4, 200, 64)[1:], torch.zeros(2, 200, dtype=torch.int32, device=one.device)[1]
    for x in (k, ids):
        x.untyped_storage().resize_(kept_bytes)
    with pytest.raises(ValueError, match=r"k has shape .* no data"):
        one.attention(q, k, v)
    with pytest.raises(ValueError, match=r"ids has shape .* no data"):
        one.attention(q, v, v, masks.documents(ids))


def test_tokens_that_do_not_fit_the_cache_are_left_out(cuda):
    new, cache = torch.randn(2, 1, 3, 8, device=cuda).half(), torch.zeros(2, 1, 16, 8, device=cuda).half()
    table, lengths = torch.tensor([[0], [1]], device=cuda), torch.tensor([17, 2**40], device=cuda)
    anymask.append_to_cache(new, None, cache, None, table, lengths)
    assert torch.equal(cache[0, :, 14:], new[0, :, :2]) and not cache[0, :, :14].any() and not cache[1].any()
