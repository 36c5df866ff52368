"""The calls that stand in for PyTorch's and FlashAttention's."""

import inspect
import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import anymask
import oracle
from anymask import flash_attn, flash_attn_interface


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(shape).to(device, torch.float32 if device == "cpu" else torch.float16)


def assert_close(got, exact):
    tolerance = 1e-4 if got.device.type == "cpu" else 1e-2
    torch.testing.assert_close(got.double(), exact.double(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("seed", range(40))
def test_sdpa_agrees_with_pytorch(randn, seed):
    rng = random.Random(seed)
    leading = [rng.choice([1, 2, 4]) for _ in range(rng.randint(0, 3))]
    grouped = bool(leading) and leading[-1] == 4 and rng.random() < 0.5
    lengths = rng.choice([1, 70, 150]), rng.choice([5, 70, 130])

    def some(sizes):
        return [n if rng.random() < 0.7 else 1 for n in sizes]

    keys = [*some(leading[:-1]), 2] if grouped else some(leading)
    inputs = [randn(*leading, lengths[0], 16), randn(*keys, lengths[1], 16), randn(*keys, lengths[1], 24)]
    shape = some([*leading, *lengths])[rng.randint(0, len(leading)) :]
    visible, kind = randn(*shape) > -0.5, rng.choice(["none", "causal", "boolean", "hiding", "additive", "learned"])
    if kind in ("hiding", "additive", "learned"):
        inputs.append((randn(*shape) * (kind != "hiding")).where(visible, -torch.inf))

    def results(function, cast):
        given = [cast(x).detach().requires_grad_(n < 3 or kind == "learned") for n, x in enumerate(inputs)]
        options = {"is_causal": kind == "causal", "scale": 0.2, "enable_gqa": grouped}
        out = function(*given, *([visible] if kind == "boolean" else []), **options)
        return out, *torch.autograd.grad(out.square().sum() / 16, [x for x in given if x.requires_grad])

    ours, theirs = (
        results(anymask.scaled_dot_product_attention, lambda x: x),
        results(F.scaled_dot_product_attention, torch.Tensor.double),
    )
    for got, exact in zip(ours, theirs, strict=True):
        assert_close(got, exact)


@pytest.mark.parametrize("lowest", [False, True])
def test_an_additive_mask_skips_tiles(randn, lowest):
    """A tile that was computed would let its NaN through."""
    q, k, v = (randn(1, 2, 384, 16) for _ in range(3))
    v[:, :, 128:256] = torch.nan
    mask = torch.zeros_like(randn(384, 384))
    mask[:, 128:256] = torch.finfo(mask.dtype).min if lowest else -torch.inf
    assert torch.equal(*(anymask.scaled_dot_product_attention(q, k, v, m) for m in (mask, mask == 0)))


@pytest.mark.parametrize(
    "error, words, change",
    [
        (ValueError, "enable_gqa", {"key": torch.zeros(2, 5, 8), "value": torch.zeros(2, 5, 8)}),
        (ValueError, "attn_mask has shape", {"attn_mask": torch.zeros(3, 4)}),
        (TypeError, "attn_mask has type", {"attn_mask": torch.zeros(3, 5).long()}),
        (ValueError, "query has shape", {"query": torch.zeros(8)}),
    ],
)
def test_sdpa_names_bad_arguments(error, words, change):
    given = {"query": torch.zeros(4, 3, 8), "key": torch.zeros(4, 5, 8), "value": torch.zeros(4, 5, 8)}
    with pytest.raises(error, match=words):
        anymask.scaled_dot_product_attention(**given | change)


def flash_reference(q, k, v, left=None, right=None, **options):
    """One sequence, as `[length, heads, dim]`."""
    p, j = oracle.positions(len(q), len(k), q.device)
    visible = (j >= (0 if left is None else p - left)) & (j <= p + (10**6 if right is None else right))
    out, lse = oracle.attend(*(x.transpose(0, 1)[None].double() for x in (q, k, v)), visible, **options)
    return out[0].transpose(0, 1), lse[0]


def test_the_versions_order_their_arguments_differently(randn):
    q, k, v = randn(2, 50, 4, 16), randn(2, 80, 2, 16), randn(2, 80, 2, 16)
    slopes = randn(2, 4).float().abs()
    second = flash_attn.flash_attn_func(q, k, v, 0.0, 0.3, False, (7, 2), 2.0, slopes, False, True)
    third = flash_attn_interface.flash_attn_func(q, k, v, 0.3, True, window_size=(7, 2), return_attn_probs=True)
    assert (len(second), len(third)) == (3, 2) and second[0].is_contiguous()
    for b, n in itertools.product(range(2), range(2)):
        assert_close(
            second[n][b], flash_reference(q[b], k[b], v[b], 7, 2, scale=0.3, softcap=2.0, alibi_slopes=slopes[b])[n]
        )
        assert_close(third[n][b], flash_reference(q[b], k[b], v[b], 7, 0, scale=0.3)[n])
    assert list(inspect.signature(flash_attn_interface.flash_attn_with_kvcache).parameters)[5] == "qv"


@pytest.mark.parametrize(
    "module, used", [(flash_attn, False), (flash_attn_interface, False), (flash_attn_interface, True)]
)
def test_varlen(randn, device, module, used):
    rows, columns = (
        torch.tensor(x, device=device, dtype=torch.int32) for x in ([0, 70, 70, 75, 200], [0, 90, 95, 98, 260])
    )
    counts = (rows.diff() * 3 // 4, columns.diff() * 2 // 3) if used else (rows.diff(), columns.diff())
    q, k, v = randn(200, 4, 16).requires_grad_(), randn(260, 2, 16), randn(260, 2, 16)
    if used:
        k[89], v[89] = torch.nan, torch.nan
    more = {"seqused_q": counts[0], "seqused_k": counts[1]} if used else {}
    out = module.flash_attn_varlen_func(q, k, v, rows, columns, 125, 162, causal=True, window_size=(40, -1), **more)
    exact = torch.zeros_like(out, dtype=torch.double)
    for i, j, q_len, kv_len in zip(rows, columns, *counts, strict=False):
        exact[i : i + q_len] = flash_reference(q[i : i + q_len], k[j : j + kv_len], v[j : j + kv_len], 40, 0)[0]
    assert_close(out, exact)
    assert_close(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, exact)))


def turned(x, angles, interleaved):
    """Rotary embedding by complex numbers."""
    half, x = angles.shape[-1], x.double().clone()
    a, b = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    product = torch.complex(x[..., a], x[..., b]) * torch.polar(torch.ones_like(angles), angles)[:, None]
    x[..., a], x[..., b] = product.real, product.imag
    return x


@pytest.mark.parametrize("module", [flash_attn, flash_attn_interface])
@pytest.mark.parametrize("layout", ["plain", "indexed", "left-padded", "paged"])
@pytest.mark.parametrize("causal, interleaved", [(True, True), (False, False)])
def test_kvcache_turns_appends_and_attends(randn, device, module, layout, causal, interleaved):
    q, k, v = randn(2, 3, 4, 32), randn(2, 3, 2, 32), randn(2, 3, 2, 32)
    caches = [randn(3, 128, 2, 32) for _ in range(2)]
    angles, ints = randn(128, 8).double(), lambda x: torch.tensor(x, device=device, dtype=torch.int32)
    lengths, entries, starts = (
        [100, 15],
        [2, 0] if layout in ("indexed", "paged") else [0, 1],
        [9, 4] if layout == "left-padded" else [0, 0],
    )
    table = "block_table" if module is flash_attn else "page_table"
    more = {
        "plain": {},
        "indexed": {"cache_batch_idx": ints(entries)},
        "left-padded": {"cache_leftpad": ints(starts)},
        table: {table: ints(entries)[:, None] * 8 + ints(range(8))},
    }[table if layout == "paged" else layout]
    expected = [x.double().clone() for x in caches]
    given = [x.view(24, 16, 2, 32) if layout == "paged" else x for x in caches]
    rotary = {"rotary_cos": angles.cos().to(q), "rotary_sin": angles.sin().to(q), "rotary_interleaved": interleaved}
    out = module.flash_attn_with_kvcache(q, *given, k, v, cache_seqlens=ints(lengths), causal=causal, **rotary, **more)
    for b, (entry, start, n) in enumerate(zip(entries, starts, lengths, strict=True)):
        expected[0][entry, n : n + 3], expected[1][entry, n : n + 3] = (
            turned(k[b], angles[n : n + 3], interleaved),
            v[b],
        )
        own = turned(q[b], angles[n : n + (3 if causal else 1)], interleaved)
        assert_close(
            out[b], flash_reference(own, *(x[entry, start : n + 3] for x in expected), right=0 if causal else None)[0]
        )
    assert_close(torch.stack(caches), torch.stack(expected))


def test_packed_queries_over_a_paged_cache(randn, device):
    offsets, lengths = torch.tensor([0, 1, 40], device=device), torch.tensor([70, 40], device=device)
    q, cache, table = randn(40, 4, 16), randn(12, 16, 2, 16), torch.arange(12, device=device).view(2, 6)
    second = flash_attn.flash_attn_varlen_func(
        q, cache, cache, offsets, F.pad(lengths.cumsum(0), (1, 0)), 39, 70, causal=True, block_table=table
    )
    new = torch.cat([cache.view(2, 96, 2, 16)[0, 69:70], cache.view(2, 96, 2, 16)[1, 1:40]])
    before = cache.clone()
    before.view(2, 96, 2, 16)[0, 69:], before.view(2, 96, 2, 16)[1, 1:] = torch.nan, torch.nan
    more = {"page_table": table, "cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "causal": True}
    third = flash_attn_interface.flash_attn_with_kvcache(
        q, before, before.clone(), new, new, cache_seqlens=lengths - offsets.diff(), **more
    )
    exact = torch.cat(
        [
            flash_reference(q[offsets[b] : offsets[b + 1]], *[cache.view(2, 96, 2, 16)[b, : lengths[b]]] * 2, right=0)[
                0
            ]
            for b in range(2)
        ]
    )
    assert_close(second, exact), assert_close(third, exact)


@pytest.mark.parametrize("adjacent", [False, True])
def test_latent_attention_by_qv(randn, adjacent):
    q, cache = randn(2, 1, 16, 576), randn(2, 100, 1, 576)
    k, v = (x if adjacent else x.clone() for x in (cache[..., 512:], cache[..., :512]))
    out = flash_attn_interface.flash_attn_with_kvcache(q[..., 512:], k, v, qv=q[..., :512], cache_seqlens=90)
    assert_close(out[1], flash_reference(q[1], cache[1, :90], v[1, :90])[0])


def test_descales(hopper):
    q, k, v = (hopper.randn(2, 100, heads, 64).to(torch.float8_e4m3fn) for heads in (4, 2, 2))
    scales, offsets = torch.rand(3, 2, 2, device="cuda") + 0.5, hopper.ints([0, 100, 200])
    given = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    batched = flash_attn_interface.flash_attn_func(q, k, v, **given)
    packed = flash_attn_interface.flash_attn_varlen_func(
        *(x.flatten(0, 1) for x in (q, k, v)), offsets, offsets, 100, 100, **given
    )
    exact = flash_reference(
        *(
            x[1].double() * s[1].repeat_interleave(x.shape[2] // 2)[:, None]
            for x, s in zip((q, k, v), scales, strict=True)
        )
    )[0]
    for out in batched[1], packed[100:]:
        assert (out - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize(
    "call, options",
    [
        (flash_attn.flash_attn_func, {"return_attn_probs": True, "dropout_p": 0.1}),
        (flash_attn.flash_attn_with_kvcache, {"num_splits": 4}),
        (flash_attn.flash_attn_with_kvcache, {"rotary_cos": torch.ones(8, 2), "rotary_sin": torch.ones(8, 2)}),
        (flash_attn_interface.flash_attn_func, {"sm_margin": 8}),
        (flash_attn_interface.flash_attn_func, {"pack_gqa": True}),
        (flash_attn_interface.flash_attn_with_kvcache, {"scheduler_metadata": torch.ones(1)}),
    ],
)
def test_what_is_not_honoured_raises(call, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        call(*torch.zeros(3, 1, 8, 2, 16), **options)
