"""Outputs and gradients against float64, on every back end."""

import pytest
import torch
from random_masks import RandomMasks

import anymask
import oracle
from anymask import masks


@pytest.mark.parametrize("seed", range(20))
def test_random_masks_shapes_and_options(t, seed):
    draw = RandomMasks(seed, t.device)
    rng = draw.rng
    q_len, kv_len = (rng.choice([1, 50, 128, 200, 333]) for _ in range(2))
    dim, value_dim = rng.choice([(3, 5), (64, 64), (40, 64), (128, 128), (80, 80), (192, 128), (256, 256), (16, 200)])
    q, k, v = t.qkv(2, 4, q_len, kv_len, dim, 2, value_dim)
    mask, visible = draw.draw(q_len, kv_len)
    bias_shape = [*(rng.choice([1, n]) for n in (2, 4, q_len)), kv_len]
    options = {
        "softcap": 2.0,
        "scale": rng.choice([-0.1, 0.0, 0.3]),
        "alibi_slopes": torch.rand(rng.choice([(4,), (2, 4)]), device=t.device),
        "sinks": torch.randn(4, device=t.device),
        "bias": t.randn(*bias_shape).to(rng.choice([t.dtype, torch.float32])),
    }
    options = {name: value for name, value in options.items() if seed % 2 and rng.random() < 0.5}
    t.check(q, k, v, mask, visible.to(t.device), deterministic=rng.random() < 0.5, **options)


@pytest.mark.parametrize("q_len, kv_len", [(1, 1), (1, 777), (200, 70), (129, 257), (700, 700), (0, 9), (9, 0)])
def test_any_lengths(t, q_len, kv_len):
    q, k, v = t.qkv(1, 6, q_len, kv_len, kv_heads=2)
    t.check(q, k, v)
    t.check(q, k, v, masks.causal(), oracle.causal(q, k), sinks=torch.randn(6, device=t.device))


@pytest.mark.parametrize("batch, heads", [(0, 2), (66000, 1), (1, 66000)])
def test_any_number_of_heads(one, batch, heads):
    one.check(*one.qkv(batch, heads, 2, dim=8))


def test_float16_on_the_cpu():
    q, k, v = (torch.randn(1, 2, 150, 24).half() for _ in range(3))
    oracle.check(lambda *qkv: anymask.attention(*qkv, masks.causal()), q, k, v, oracle.causal(q, k), backward=True)


def test_results_depend_on_values_only(t):
    q, k, v = t.qkv()
    k, v = k[:1].expand_as(k), v[:, :1].expand_as(v)
    expected = t.attention(q, k.contiguous(), v.contiguous(), masks.causal())
    shifted = torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q)
    for layout in (shifted, q.mT.contiguous().mT, q.transpose(1, 2).contiguous().transpose(1, 2)):
        out = t.attention(layout, k, v, masks.causal())
        assert torch.equal(out, expected) and out.stride() == layout.stride()
    t.check(shifted, k, v, masks.causal(), oracle.causal(q, k))


def test_out_is_written_whole_and_nothing_else_is(t):
    q, k, v = t.qkv(q_len=300, kv_len=90, dim=24)
    room = torch.full((2, 4, 302, 32), torch.nan, device=t.device, dtype=t.dtype)
    out = room[:, :, 1:-1, :24]
    assert t.attention(q, k, v, masks.causal(), out=out) is out
    assert torch.equal(out, t.attention(q, k, v, masks.causal())) and room.isfinite().sum() == out.numel()


def test_each_entry_of_a_cache_is_masked_as_if_alone(t):
    q, k, v = t.qkv(3, 4, 5, 300)
    lengths, slopes = t.ints([141, 3, 300]), torch.rand(4, device=t.device)
    dead = (torch.arange(300, device=t.device) >= lengths[:, None])[:, None, :, None]
    k, v = (x.masked_fill(dead, torch.nan) for x in (k, v))
    for mask in (masks.sliding_window(100), masks.causal() & masks.chunked(64)):
        out = t.attention(q, k, v, mask, kv_lengths=lengths, alibi_slopes=slopes)
        assert torch.equal(out, t.attention(q, k, v, anymask.plan(mask, q, k, kv_lengths=lengths), alibi_slopes=slopes))
        for b, n in enumerate(lengths.tolist()):
            alone = q[b, None], k[b, None, :, :n], v[b, None, :, :n]
            visible = mask.to_dense(1, 1, 5, n, device=t.device)
            oracle.check(lambda *_, got=out[b, None], **__: got, *alone, visible, alibi_slopes=slopes)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_nan_outside_the_extent_is_ignored(t, dim):
    clean, d_out = t.qkv(2, 2, 300, dim=dim), t.randn(2, 2, 300, dim)
    index = torch.arange(300, device=t.device)
    live = (index >= t.ints([[70], [5]])) & (index < t.ints([[260], [20]]))
    mask = masks.causal() & masks.keys(live) & masks.padding(t.ints([260, 20]), t.ints([260, 20]))

    def results(fill):
        *qkv, gradient = (x.masked_fill(~live[:, None, :, None], fill).requires_grad_() for x in (*clean, d_out))
        out = t.attention(*qkv, mask, deterministic=True, sinks=torch.ones(2, device=t.device))
        return [out, *torch.autograd.grad(out, qkv, gradient)]

    assert all(map(torch.equal, results(torch.nan), results(0)))


def test_cells_that_do_not_fit_the_pool(one):
    length = 8512  # 133 x 133 cells, all mixed
    ids = torch.arange(length, device=one.device) % 7
    grid = torch.rand(length // 16, length // 16, device=one.device) < 0.9
    mask = masks.documents(ids) & masks.blocks(grid, 16)
    q, k, v = qkv = [x.requires_grad_() for x in one.qkv(1, 1, length, dim=8)]
    plan, whole = anymask.plan(mask, q, k), anymask.plan(mask.to_dense(1, 1, length, length), q, k)
    ids.zero_(), grid.zero_()

    def results(given):
        out = one.attention(q, k, v, given, deterministic=True)
        return [out, *torch.autograd.grad(out.square().sum(), qkv)]

    assert all(map(torch.equal, results(plan), results(whole)))


@pytest.mark.parametrize(
    "level, slope, scale", [(-6e4, 0, 1), (0, 0.5, 1), (0, -0.5, 1), (6e4, 0, 1e6), (-6e4, 0, 1e30)]
)
def test_extreme_and_climbing_scores(t, level, slope, scale):
    q, k, v = t.qkv(1, 2, 88, 704)
    q[..., :2], q[..., 2:], k[..., 0], k[..., 1] = 1, 0, level, slope * torch.arange(704, device=t.device)
    exact = oracle.attend(q.double(), k.double(), v.double(), oracle.causal(q, k), scale=scale)[0]
    torch.testing.assert_close(t.attention(q, k, v, masks.causal(), scale=scale).double(), exact, atol=0.03, rtol=0.02)


@pytest.mark.parametrize("dim", [64, 128])
def test_peaked_rows_and_calm_ones_after_them(gpu, dim):
    q, k, v = gpu.qkv(1, 4, 300, 6000, dim)
    k[:, :, :1500] *= torch.linspace(1, 10, 1500, device="cuda")[:, None].to(k)
    k[:, :, -100:] *= 16
    gpu.check(q, k, v)


def test_a_row_does_not_depend_on_its_neighbours(t):
    q, k, v = t.qkv(1, 2, 128, 900)
    wild = q.clone()
    wild[:, :, 1::4] *= 300
    wild[:, :, 3::4] = torch.nan
    assert torch.equal(t.attention(wild, k, v)[:, :, ::2], t.attention(q, k, v)[:, :, ::2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_lowest_bias_hides_and_a_low_one_does_not(one, dtype):
    q, k, v = one.qkv()
    visible = (torch.rand(200, 200, device=one.device) < 0.5).index_fill(0, one.ints([7]), False)
    for hidden in (torch.finfo(dtype).min, -torch.inf):
        bias = torch.zeros((), dtype=dtype, device=one.device).where(visible, hidden)
        oracle.check(lambda *qkv, bias=bias: one.attention(*qkv, bias=bias), q, k, v, visible, backward=True)
    low = torch.full((1,), -1e4, dtype=dtype, device=one.device)
    torch.testing.assert_close(one.attention(q, k, v, bias=low), one.attention(q, k, v), atol=5e-3, rtol=0)


@pytest.mark.parametrize("parts", [2, 19])
def test_merged_parts_are_the_whole_with_its_gradients(t, parts):
    q, k, v = t.qkv(q_len=200, kv_len=150)
    edges = [150 * n // parts for n in range(parts + 1)]

    def in_parts(*qkv):
        shares = [masks.causal() & masks.prefix(edges[n + 1]) & ~masks.prefix(edges[n]) for n in range(parts)]
        outs, lses = zip(*(t.attention(*qkv, share, return_lse=True) for share in shares), strict=True)
        out, lse = anymask.merge([outs[0].float(), *outs[1:]], lses)
        assert out.dtype == torch.float32 and lse[:, :, :50].isneginf().all() and not out[:, :, :50].any()
        return out.to(t.dtype)

    oracle.check(in_parts, q, k, v, oracle.causal(q, k), backward=True)


def test_offsets_past_32_bits(gpu):
    room = torch.empty(3 << 31, dtype=gpu.dtype, device="cuda").view(3, -1)
    q, k, v = (room[:, n << 20 :][:, : x[0].numel()].view_as(x).copy_(x) for n, x in enumerate(gpu.qkv(batch=3)))
    gpu.check(q, k, v, masks.causal(), oracle.causal(q, k))


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
def test_more_tiles_than_the_gpu_has_blocks(gpu, dim):
    lengths = torch.randint(0, 700, (24,), device="cuda")
    q, k, v = gpu.qkv(24, 4, 700, dim=dim, kv_heads=2, value_dim=128 if dim == 192 else dim)
    mask = masks.causal() & masks.chunked(300) & masks.padding(lengths, lengths)
    gpu.check(q, k, v, mask, mask.to_dense(24, 1, 700, 700), deterministic=gpu.dtype == torch.float16)


def test_far_apart_cells_at_half_a_million_tokens(gpu):
    n = 1 << 19
    q, k, v = qkv = [x.requires_grad_() for x in gpu.qkv(1, 1, n, dim=8)]
    out = gpu.attention(q, k, v, masks.sliding_window(1) | masks.prefix(1))
    scores = torch.stack([(q.double() * k).sum(-1), (q.double() * k[:, :, :1]).sum(-1)], -1) / 8**0.5
    weights = scores.softmax(-1)
    exact = weights[..., :1] * v + weights[..., 1:] * v[:, :, :1].double()
    d_out = gpu.randn(*out.shape)
    both = [[x, *torch.autograd.grad(x, qkv, d_out.to(x.dtype))] for x in (out, exact)]
    for got, expected in zip(*both, strict=True):
        assert (got.double() - expected).norm() < 0.02 * expected.double().norm()
