"""Each score option alone, which has kernels of its own on Hopper, and in mixtures, which share one."""

import random

import pytest
import torch

import anymask
import oracle
from anymask import masks


def alone(t, name, q_len, kv_len, batch=2, heads=4):
    return {
        "softcap": lambda: {"softcap": 3.0},
        "alibi": lambda: {"alibi_slopes": torch.tensor([0.5, 0.01, 0.0, -0.002], device=t.device)},
        "key-bias": lambda: {"bias": t.randn(batch, heads, 1, kv_len).float()},
        "shared-key-bias": lambda: {"bias": t.randn(kv_len)},
        "relative": lambda: {"relative_bias": t.randn(heads, 1, 41)},
        "wide-relative": lambda: {"relative_bias": t.randn(batch, 1, 1, 700).float(), "relative_origin": 500},
        "relative-per-query": lambda: {"relative_bias": t.randn(batch, heads, q_len, 9), "relative_origin": -3},
        "bias": lambda: {"bias": t.randn(batch, heads, q_len, kv_len)},
        "shared-bias": lambda: {"bias": t.randn(1, heads, q_len, kv_len)},
        "query-bias": lambda: {"bias": t.randn(batch, 1, q_len, 1)},
    }[name]()


ALONE = ["softcap", "alibi", "key-bias", "shared-key-bias", "relative", "wide-relative", "relative-per-query"]
ALONE += ["bias", "shared-bias", "query-bias"]


@pytest.mark.parametrize("name", ALONE)
@pytest.mark.parametrize("dim, q_len, kv_len", [(64, 300, 712), (128, 333, 650), (32, 49, 49)])
def test_each_option_alone(t, name, dim, q_len, kv_len):
    q, k, v = t.qkv(2, 4, q_len, kv_len, dim, 2)
    options = alone(t, name, q_len, kv_len)
    t.check(q, k, v, **options)
    t.check(q, k, v, masks.causal(), oracle.causal(q, k), **options)


@pytest.mark.parametrize("seed", range(8))
def test_mixtures_under_any_mask(one, seed):
    rng = random.Random(seed)
    q_len, kv_len = rng.choice([(3, 600), (130, 200), (200, 70)])
    q, k, v = one.qkv(2, 4, q_len, kv_len, rng.choice([40, 128, 320]), 2)
    options = {}
    for name in rng.sample(ALONE, 3):
        options |= {"relative_origin": None} if "relative" in name else {}
        options |= alone(one, name, q_len, kv_len)
    chosen = torch.randint(kv_len, (2, q_len, 30), device=one.device)
    mask = rng.choice([masks.indices(chosen), masks.sliding_window(50) | masks.prefix(3)])
    one.check(q, k, v, mask, mask.to_dense(2, 4, q_len, kv_len, device=one.device), seed % 2 == 0, **options)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", ["key-bias", "relative", "shared-bias"])
def test_the_lowest_value_hides_a_pair(t, name, dim):
    q, k, v = t.qkv(2, 4, 200, 600, dim)
    ((option, bias),) = alone(t, name, 200, 600).items()
    bias = bias.to(t.dtype)
    bias[(slice(None), 0) if bias.dim() == 4 else 0] = torch.finfo(t.dtype).min
    out, lse = t.attention(q, k, v, return_lse=True, **{option: bias})
    assert not out[:, 0].any() and lse[:, 0].isneginf().all() and lse[:, 1:].isfinite().all()


@pytest.mark.parametrize("name", ["key-bias", "relative", "shared-bias"])
def test_a_huge_bias_is_an_ordinary_number(t, name):
    q, k, v = t.qkv(2, 4, 200, 600, 128)
    ((option, bias),) = alone(t, name, 200, 600).items()
    t.check(q, k, v, **{option: torch.full_like(bias, -8192)})


@pytest.mark.parametrize("name", ["shared-key-bias", "relative", "shared-bias", "query-bias"])
def test_a_deterministic_sum_repeats_and_is_right(one, name):
    q, k, v = one.qkv(2, 4, 300, 500)
    ((option, bias),) = alone(one, name, 300, 500).items()
    one.check(q, k, v, deterministic=True, **{option: bias})
    out = one.attention(q, k, v, deterministic=True, **{option: bias.requires_grad_()})
    first, *again = (torch.autograd.grad(out, bias, out, retain_graph=True)[0] for _ in range(3))
    assert all(torch.equal(first, x) for x in again)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("option, shape", [("relative_bias", (4, 1, 65)), ("bias", (4, 1, 8192))])
def test_the_gradient_of_a_small_bias_takes_little_memory(cuda, option, shape, deterministic):
    q = torch.randn(1, 4, 8192, 64, device=cuda, dtype=torch.float16, requires_grad=True)
    options = {option: torch.randn(shape, device=cuda, requires_grad=True), "deterministic": deterministic}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    anymask.attention(q, q, q, **options).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 32 * q.nbytes  # all pairs in float32 are 256


@pytest.mark.parametrize("dim", [64, 128])
def test_dropout_drops_the_same_pairs_in_every_kernel(t, dim):
    """The weights are read out through one-hot values, a part of the keys at a time."""
    q, k, v = (x.requires_grad_() for x in t.qkv(1, 2, 200, 5 * 128, dim))
    options = {"dropout_p": 0.3, "dropout_seed": torch.tensor(5, device=t.device)}
    probes = torch.eye(k.shape[2]).split(dim, 1)
    zeros, on_cpu = torch.zeros(1, 2, k.shape[2], 1), options | {"dropout_seed": torch.tensor(5)}
    parts = [anymask.attention(zeros[:, :, :200], zeros, x.expand(1, 2, -1, -1), **on_cpu) for x in probes]
    kept = (torch.cat(parts, 3) > 0).to(t.device)
    assert abs(kept.float().mean() - 0.7) < 0.01

    exact = [x.detach().double().requires_grad_() for x in (q, k, v)]
    expected = ((exact[0] @ exact[1].mT / dim**0.5).softmax(3) * kept / 0.7) @ exact[2]
    expected = [expected, *torch.autograd.grad(expected, exact, expected.detach())]
    for more in ({}, {"softcap": 1e5}):
        out = t.attention(q, k, v, **options, **more)
        for got, wanted in zip([out, *torch.autograd.grad(out, (q, k, v), out.detach())], expected, strict=True):
            assert (got - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("kind", ["plain", "few queries", "options", "lists", "wide"])
def test_the_largest_score_of_each_row(t, kind):
    q_len = 2 if kind == "few queries" else 700
    q, k, v = t.qkv(2, 4, q_len, 600, 320 if kind == "wide" else 128, 2)
    k[:, :, 100] *= 5
    mask = masks.indices(torch.randint(600, (2, q_len, 9), device=t.device)) if kind == "lists" else masks.causal()
    options = {"softcap": 4.0, "bias": t.randn(600)} if kind == "options" else {}
    _, lse, largest = t.attention(q.requires_grad_(), k, v, mask, return_lse=True, return_max_score=True, **options)
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT * q.shape[3] ** -0.5
    scores = 4 * (scores / 4).tanh() + options["bias"] if options else scores
    exact = scores.where(mask.to_dense(2, 4, q_len, 600, device=t.device), -torch.inf).amax(3)
    torch.testing.assert_close(largest.double(), exact, atol=5e-3, rtol=0)
    assert lse.requires_grad and not largest.requires_grad
    with torch.no_grad():
        assert torch.equal(t.attention(q, k, v, mask, return_max_score=True, **options)[1], largest)


def test_the_later_options_compile_and_map(cpu):
    q, k, v = cpu.qkv(2, 4, 70, 90, 16)
    table = cpu.randn(4, 1, 21).requires_grad_()

    def step(q, table):
        out, largest = anymask.attention(q, k, v, masks.causal(), relative_bias=table, return_max_score=True)
        return out.square().sum(), largest

    expected, largest = step(q, table)
    got, got_largest = torch.compile(step, fullgraph=True, backend="aot_eager")(q, table)
    (d_table,) = torch.autograd.grad(expected, table)
    torch.testing.assert_close((got, got_largest, *torch.autograd.grad(got, table)), (expected, largest, d_table))
    torch.testing.assert_close(torch.func.grad(step, 1, has_aux=True)(q, table)[0], d_table)
    torch.testing.assert_close(torch.vmap(step, (0, None))(torch.stack([q, q]), table)[1][1], largest)


@pytest.mark.parametrize(
    "options, match",
    [
        ({"relative_origin": 3}, "relative_origin is given without"),
        ({"relative_bias": torch.zeros(4, 1, 0)}, "relative_bias has shape"),
        ({"relative_bias": torch.zeros(3, 1, 9)}, "relative_bias has shape"),
        ({"relative_bias": torch.zeros(9, dtype=torch.int32)}, "relative_bias has type"),
        ({"relative_bias": torch.zeros(9), "relative_origin": 1 << 40}, "relative_origin is"),
        ({"relative_bias": torch.zeros(9), "relative_origin": 1.5}, "relative_origin is"),
        ({"fp8_probs": True}, "fp8_probs is for 8-bit"),
    ],
)
def test_a_bad_option_is_named(cpu, options, match):
    with pytest.raises((ValueError, TypeError), match=match):
        cpu.attention(*cpu.qkv(), **options)
