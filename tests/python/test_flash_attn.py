"""The stand-ins for FlashAttention 2 and 3."""

import inspect
import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import anymask
import oracle
from anymask import flash_attn, flash_attn_interface
from anymask.flash_attn import bert_padding
from anymask.flash_attn.layers import rotary


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(shape).to(device, torch.float32 if device == "cpu" else torch.float16)


def assert_close(got, exact):
    tolerance = 1e-4 if got.device.type == "cpu" else 1e-2
    torch.testing.assert_close(got.double(), exact.double(), atol=tolerance, rtol=tolerance)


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
    half, result = angles.shape[-1], x.double().clone()
    a, b = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    product = (
        torch.complex(x[..., a].double(), x[..., b].double()) * torch.polar(torch.ones_like(angles), angles)[:, None]
    )
    result[..., a], result[..., b] = product.real, product.imag
    return result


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


def offsets_of(device, *lengths):
    return F.pad(torch.tensor(lengths, device=device).cumsum(0), (1, 0)).int()


def each_sequence(q, k, v, rows, columns, slopes=None, **options):
    """The packed `out` and `lse`."""
    parts = zip(q.split(rows.diff().tolist()), *(x.split(columns.diff().tolist()) for x in (k, v)), strict=True)
    results = [
        flash_reference(*qkv, alibi_slopes=None if slopes is None else slopes[b], **options)
        for b, qkv in enumerate(parts)
    ]
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], 1)


def test_hints_change_nothing(randn, device):
    q, k, v, lengths = (
        randn(2, 3, 4, 16),
        randn(2, 90, 2, 16),
        randn(2, 90, 2, 16),
        torch.tensor([90, 90], device=device),
    )
    metadata = flash_attn_interface.get_scheduler_metadata(2, 3, 90, 4, 2, 16, lengths, causal=True)
    hints = {
        "num_splits": 3,
        "pack_gqa": True,
        "sm_margin": 8,
        "k_descale": torch.ones(7),
        "scheduler_metadata": metadata,
    }
    window = torch.tensor([20, 1])
    out, lse, _, _ = flash_attn_interface.flash_attn_with_kvcache(
        q, k, v, window_size=window, return_softmax_lse=True, **hints
    )
    assert_close(out[1], flash_reference(q[1], k[1], v[1], 20, 1)[0])
    assert_close(lse[1], flash_reference(q[1], k[1], v[1], 20, 1)[1])


def test_packed_inputs(randn, device):
    qkv, offsets = randn(2, 40, 3, 2, 16), offsets_of(device, 40, 40)
    q, kv, tokens = qkv[:, :, 0], qkv[:, :, 1:], qkv.flatten(0, 1)
    for out in (
        flash_attn.flash_attn_qkvpacked_func(qkv, causal=True),
        flash_attn.flash_attn_kvpacked_func(q, kv, causal=True),
        flash_attn.flash_attn_varlen_qkvpacked_func(tokens, offsets, 40, causal=True),
        flash_attn.flash_attn_varlen_kvpacked_func(tokens[:, 0], tokens[:, 1:], offsets, offsets, 40, 40, causal=True),
        flash_attn_interface.flash_attn_qkvpacked_func(qkv, causal=True),
        flash_attn_interface.flash_attn_qkvpacked_func(qkv.flatten(2, 3), causal=True, num_heads_q=2),
    ):
        assert_close(out.view(80, 2, 16), each_sequence(*tokens.unbind(1), offsets, offsets, right=0)[0])


@pytest.mark.parametrize("alibi", [False, True])
@pytest.mark.parametrize("paged", [False, True])
def test_varlen_gradients_with_alibi_and_pages(randn, device, alibi, paged):
    rows, columns = offsets_of(device, 30, 0, 70), offsets_of(device, 50, 5, 20)
    q, k, v = (randn(n, heads, 16).requires_grad_() for n, heads in ((100, 4), (192, 2), (192, 2)))
    slopes, table = randn(3, 4).float().abs() if alibi else None, torch.arange(12, device=device).view(3, 4)
    used = [x.view(3, 64, 2, 16)[torch.arange(64, device=device) < columns.diff()[:, None]] for x in (k, v)]
    given = [x.view(12, 16, 2, 16) for x in (k, v)] if paged else used
    more = {"alibi_slopes": slopes, "block_table": table if paged else None, "return_attn_probs": True}
    out, lse, _ = flash_attn.flash_attn_varlen_func(q, *given, rows, columns, 70, 50, causal=True, **more)
    exact, exact_lse = each_sequence(q, *used, rows, columns, slopes, right=0)
    assert_close(out, exact), assert_close(lse, exact_lse)
    for got, expected in zip(
        *(torch.autograd.grad(x.sum(), (q, k, v), retain_graph=True) for x in (out, exact)), strict=True
    ):
        assert_close(got, expected)


@pytest.mark.parametrize("form", ["batched", "packed", "padded"])
def test_the_weights_show_what_dropout_dropped(randn, device, form):
    q, k, v = (randn(2, 150, 2, 16) for _ in range(3))
    options = {"dropout_p": 0.25, "causal": True, "return_attn_probs": True}
    if form == "batched":
        out, _, weights = flash_attn.flash_attn_func(q, k, v, **options)
    else:
        offsets, slopes = (
            offsets_of(device, 150, 150),
            torch.ones(2, 2, device=device) / 9 if form == "padded" else None,
        )
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        out, _, weights = flash_attn.flash_attn_varlen_func(
            *tokens, offsets, offsets, 150, 150, alibi_slopes=slopes, **options
        )
    assert weights.shape == (2, 2, 256, 256) and 0.2 < (weights < 0).sum() / (weights != 0).sum() < 0.3
    assert_close(
        out.view(q.shape).transpose(1, 2), weights[..., :150, :150].relu().float() @ v.float().transpose(1, 2) / 0.75
    )


@pytest.mark.parametrize("form", ["2", "2-dropout", "2-varlen", "2-alibi", "3", "3-seqused"])
def test_the_two_passes_apart(randn, device, form):
    packed = form in ("2-varlen", "2-alibi")
    qkv = [(randn(100, n, 16) if packed else randn(2, 50, n, 16)).requires_grad_() for n in (4, 2, 2)]
    d_out, gradients = torch.randn_like(qkv[0]), [torch.full_like(x, torch.nan) for x in qkv]
    slopes = randn(2, 4).float().abs() if form == "2-alibi" else None
    options = 0.3 * (form == "2-dropout"), 0.2, True, 20, -1, 0.0, slopes
    lengths = (offsets_of(device, 30, 70), offsets_of(device, 45, 55), 70, 55) if packed else ()
    torch.manual_seed(1)
    if form[0] == "2":
        name = "_flash_attn_varlen_" if packed else "_flash_attn_"
        out, lse, _, state = getattr(flash_attn, name + "forward")(*qkv, *lengths, *options, False)
        getattr(flash_attn, name + "backward")(d_out, *qkv, out, lse, *gradients, *lengths, *options, False, state)
        torch.manual_seed(1)
        whole = flash_attn.flash_attn_varlen_func if packed else flash_attn.flash_attn_func
        expected = whole(*qkv, *lengths, *options[:3], (20, -1), 0.0, slopes)
    else:
        used = torch.tensor([50, 31], device=device) if form == "3-seqused" else None
        out, lse, _, _ = flash_attn_interface._flash_attn_forward(*qkv, seqused_k=used, causal=True)
        flash_attn_interface._flash_attn_backward(
            d_out, *qkv, out, lse, None, None, None, used, 50, 50, *gradients, None, True
        )
        heads_first = (x.transpose(1, 2) for x in qkv)
        expected = anymask.attention(*heads_first, anymask.masks.causal(), kv_lengths=used).transpose(1, 2)
    for got, exact in zip((out, *gradients), (expected, *torch.autograd.grad(expected, qkv, d_out)), strict=True):
        assert_close(got, exact)


def test_combining_partial_results(randn):
    q, k, v = randn(2, 30, 4, 16), randn(2, 90, 4, 16), randn(2, 90, 4, 16)
    parts = [
        flash_attn_interface.flash_attn_func(q, *kv, return_attn_probs=True)
        for kv in zip(k.chunk(3, 1), v.chunk(3, 1), strict=True)
    ]
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    out, lse = flash_attn_interface.flash_attn_combine(outs.float(), lses.mT, out_dtype=q.dtype)
    assert_close(out[1], flash_reference(q[1], k[1], v[1])[0])
    assert_close(lse[1].T, flash_reference(q[1], k[1], v[1])[1])


@pytest.mark.parametrize(
    "words, change",
    [
        ("heads", {"q": torch.zeros(2, 1, 3, 16)}),
        ("softcap", {"softcap": float("inf")}),
        ("alibi_slopes", {"alibi_slopes": torch.ones(3)}),
        ("cache_seqlens", {"cache_seqlens": torch.ones(3, dtype=torch.int32)}),
        ("cache_batch_idx", {"cache_batch_idx": torch.ones(3, dtype=torch.int32)}),
        ("cos", {"rotary_cos": torch.ones(64, 9), "rotary_sin": torch.ones(64, 9)}),
        ("head dim", {"q": torch.zeros(2, 1, 2, 8)}),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(randn, device, words, change):
    q, k, v = (randn(2, 1, 2, 16) for _ in range(3))
    caches = torch.zeros(2, 2, 64, 2, 16).to(q)
    given = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "k": k, "v": v, "cache_seqlens": 5}
    for name, x in change.items():
        given[name] = x.to(device, q.dtype if name == "q" else x.dtype) if isinstance(x, torch.Tensor) else x
    with pytest.raises(ValueError, match=words):
        flash_attn.flash_attn_with_kvcache(**given)
    assert not caches.any()


def test_bad_indices_leave_the_gpu_usable(hopper):
    q, far = hopper.randn(100, 2, 64).to(torch.float8_e4m3fn), hopper.ints([10**6, -(10**6)])
    offsets = hopper.ints([0, 30, 100])
    with pytest.raises(ValueError, match="q_descale"):
        flash_attn_interface.flash_attn_varlen_func(
            q, q, q, offsets, offsets, 70, 70, q_descale=torch.ones(3, 2).cuda()
        )
    q, cache, table = hopper.randn(2, 1, 2, 64), hopper.randn(2, 16, 2, 64), hopper.randn(16, 8)
    more = {"rotary_seqlens": far, "cache_batch_idx": far, "page_table": hopper.ints([[0], [1]]), "cache_seqlens": 3}
    flash_attn_interface.flash_attn_with_kvcache(q, cache, cache, q, q, None, table, table, **more)
    assert bert_padding.pad_input(q[:, 0], far, 2, 2).isfinite().all()


def test_unpadding_and_padding(randn, device):
    x, valid = (
        randn(2, 7, 3).requires_grad_(),
        torch.arange(7, device=device) >= torch.tensor([[0], [4]], device=device),
    )
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, valid.long())
    assert torch.equal(tokens, x[valid]) and (offsets.tolist(), longest, used.tolist()) == ([0, 7, 10], 7, [7, 3])
    again = bert_padding.pad_input(tokens, indices, 2, 7)
    assert torch.equal(again, x * valid[..., None])
    assert torch.equal(torch.autograd.grad(again.sum(), x)[0] != 0, valid[..., None].expand_as(x))
    lengths = torch.tensor([[2, 3, 0, 0, 0, 0, 0], [7, 0, 0, 0, 0, 0, 0]], device=device)
    assert bert_padding.unpad_input_for_concatenated_sequences(x, lengths)[2].tolist() == [0, 2, 5, 12]


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_layers(randn, device, interleaved):
    qkv = randn(2, 9, 3, 2, 32).requires_grad_()
    angles = torch.arange(20.0, device=device).double()[:, None] * 10000 ** (torch.arange(8, device=device) / -8)
    expected = torch.stack(
        [
            turned(qkv[:, :, 0], angles[5:14], interleaved),
            turned(qkv[:, :, 1], angles[5:14], interleaved),
            qkv[:, :, 2],
        ],
        2,
    )
    given = qkv.clone()
    out = rotary.RotaryEmbedding(16, interleaved=interleaved)(given, seqlen_offset=5)
    assert_close(out, expected), assert_close(given, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), qkv)[0] for x in (out, expected)))
    more = {"seqlen_offsets": torch.tensor([5, 5], device=device), "cu_seqlens": offsets_of(device, 9, 9)}
    packed = rotary.apply_rotary_emb(qkv[:, :, 0].flatten(0, 1), angles.cos(), angles.sin(), interleaved, **more)
    assert_close(packed, expected[:, :, 0].flatten(0, 1))


def test_install():
    program = """
import importlib.metadata, importlib.util, sys, types
import anymask.flash_attn
sys.modules["flash_attn"] = types.ModuleType("flash_attn")
try:
    anymask.flash_attn.install()
except RuntimeError:
    print("refused")
del sys.modules["flash_attn"]
anymask.flash_attn.install(), anymask.flash_attn.install()
import flash_attn, flash_attn_interface
from flash_attn.bert_padding import pad_input
from flash_attn.layers.rotary import apply_rotary_emb
print(flash_attn is anymask.flash_attn, importlib.util.find_spec("flash_attn") is not None)
print(importlib.metadata.version("flash-attn") == flash_attn.__version__)
print(importlib.metadata.packages_distributions()["flash_attn"])
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["refused", "True", "True", "True", "['flash_attn']"]
