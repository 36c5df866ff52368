"""`append_to_cache` and `key_weights`."""

import contextlib

import pytest
import torch
from paged import Paged
from random_masks import RandomMasks

import anymask
import oracle
from anymask import masks


@pytest.mark.parametrize("q_lens, dim", [(3, 64), ([1, 0, 40, 2], 20), (2, 576)])
def test_append_writes_the_new_tokens_and_nothing_else(one, q_lens, dim):
    paged = Paged(one, q_lens, [30, 7, 40, 0], page_size=5, dim=dim)
    k, v = (one.randn(len(paged.q), 2, paged.q.shape[2], dim) for _ in range(2))
    expected = [paged.k_cache.clone(), paged.v_cache.clone()]
    for b in range(3):
        pages, slots = (x[len(x) - paged.q_lens[b] :] for x in paged.places(b))
        for cache, new in zip(expected, (k, k[..., :512] if dim == 576 else v), strict=True):
            cache[pages, :, slots] = paged.rows(new, b)[0].transpose(0, 1)
    v, v_cache = (None, None) if dim == 576 else (v, paged.v_cache)
    anymask.append_to_cache(k, v, paged.k_cache, v_cache, paged.table, paged.lengths, q_offsets=paged.offsets)
    torch.testing.assert_close([paged.k_cache, paged.v_cache], expected, rtol=0, atol=0, equal_nan=True)


def test_append_by_slots_skips_minus_one(one):
    k, v = one.randn(2, 1, 2, 4, 24)
    caches = one.randn(2, 3, 2, 5, 24)
    expected = caches.clone()
    for token, slot in (0, 14), (2, 0), (3, 6):
        expected[:, slot // 5, :, slot % 5] = torch.stack([k, v])[:, 0, :, token]
    anymask.append_to_cache(k, v, *caches, slots=one.ints([14, -1, 0, 6]))
    assert torch.equal(caches, expected)


def test_a_bad_slot_raises_on_the_cpu_and_is_skipped_on_a_gpu(one):
    k, caches = one.randn(1, 2, 3, 8), one.randn(2, 3, 2, 5, 8)
    before = caches.clone()
    with pytest.raises(ValueError, match="slots holds 15") if one.device == "cpu" else contextlib.nullcontext():
        anymask.append_to_cache(k, k, *caches, slots=one.ints([15, -2, 2**40]))
    assert torch.equal(caches, before)


def test_append_rounds_and_saturates_into_8_bits(device):
    every = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16).float().view(1, 1, 256, 256)
    caches = torch.zeros(2, 1, 1, 256, 256, device=device).to(torch.float8_e4m3fn)
    table, lengths = torch.tensor([[0]], device=device), torch.tensor([256], device=device)
    anymask.append_to_cache(every, every, *caches, table, lengths, v_scale=torch.tensor(3.0, device=device))
    expected = torch.stack([every.cpu(), every.cpu() / 3]).clamp(-448, 448).to(torch.float8_e4m3fn)
    torch.testing.assert_close(caches.float().cpu(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "words, change",
    [
        ("must count them too", {"kv_lengths": torch.tensor([30, 2])}),
        ("page_table holds -1", {"kv_lengths": torch.tensor([30, 18])}),
        ("v is missing", {"v": None}),
        ("v has shape", {"v": torch.zeros(2, 2, 4, 64)}),
        ("k_scale is for rounding", {"k_scale": torch.ones(1)}),
    ],
)
def test_a_refused_append_writes_nothing(cpu, words, change):
    paged = Paged(cpu, 3, [30, 7])
    before = paged.k_cache.clone()
    given = {"k": torch.zeros(2, 2, 3, 64), "v": torch.zeros(2, 2, 3, 64), "kv_lengths": paged.lengths} | change
    with pytest.raises(ValueError, match=words):
        anymask.append_to_cache(k_cache=paged.k_cache, v_cache=paged.v_cache, page_table=paged.table, **given)
    torch.testing.assert_close(paged.k_cache, before, equal_nan=True)


def check_key_weights(t, q, k, mask, visible, **options):
    lse = t.attention(q, k, k, mask, return_lse=True, **options)[1]
    identity = torch.eye(k.shape[2], dtype=torch.double, device=t.device).expand(*k.shape[:2], -1, -1)
    exact = oracle.attend(q.double(), k.double(), identity, visible, **options)[0].sum(2)
    totals = anymask.key_weights(q, k, lse, mask, backend=t.backend, **options)
    torch.testing.assert_close(totals.double(), exact, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("seed, dim", list(enumerate([8, 64, 100, 128, 192, 256])))
def test_key_weights_under_any_mask(t, seed, dim):
    mask, visible = RandomMasks(seed, t.device).draw(150, 333)
    check_key_weights(t, *t.qkv(2, 4, 150, 333, dim, 2)[:2], mask, visible.to(t.device))


def test_key_weights_with_every_option(t):
    q, k, _ = t.qkv(2, 4, 70, 200)
    options = {"scale": -0.3, "softcap": 2.0, "bias": t.randn(2, 1, 70, 200), "sinks": t.randn(4)}
    check_key_weights(t, q, k, masks.causal(), oracle.causal(q, k), alibi_slopes=t.randn(4).abs() / 20, **options)


def test_key_weights_ignore_padding(t):
    q, k, v = t.qkv(2, 4, 100)
    q[0, :, 70:], k[0, :, 70:], v[0, :, 70:] = torch.nan, torch.nan, torch.nan
    mask = masks.padding(*[t.ints([70, 100])] * 2)
    totals = anymask.key_weights(q, k, t.attention(q, k, v, mask, return_lse=True)[1], mask, backend=t.backend)
    assert not totals[0, :, 70:].any()
    torch.testing.assert_close(totals.sum(2).cpu(), torch.tensor([[70.0], [100.0]]).expand(2, 4), atol=0.1, rtol=0)
