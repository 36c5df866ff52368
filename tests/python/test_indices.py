"""Keys that the model chooses: `masks.indices`, `index_weights`, and the wide heads that run on the same kernels."""

import functools
import pickle

import pytest
import torch
from paged import Paged, tree_rule
from random_masks import RandomMasks, listed

import anymask
import oracle
from anymask import masks


def draw(q, k, count, size=(1, 1), heads=1, batch=None):
    """Lists in no order, with repeats, gaps of -1, entries past the end and an empty row; and what they show."""
    rows, columns = -(-q.shape[2] // size[0]), -(-k.shape[2] // size[1])
    chosen = torch.randint(-1, columns + 2, (batch or len(q), heads, rows, count))
    chosen[:, :, rows // 2] = -1 if rows > 2 else chosen[:, :, rows // 2]
    chosen = chosen.to(q.device)
    return chosen, listed(chosen, size, q.shape[1], q.shape[2], k.shape[2])


@pytest.mark.parametrize("size, count", [((1, 1), 90), ((1, 4), 20), ((1, 64), 3), ((64, 128), 2), ((24, 50), 4)])
@pytest.mark.parametrize("heads, kv_heads, lists, dims", [
    (16, 1, 1, (128, 128)), (6, 2, 2, (64, 40)), (2, 2, 1, (192, 128)), (4, 2, 4, (256, 256)), (130, 1, 1, (72, 72)),
])  # fmt: skip
def test_lists_are_sets(one, size, count, heads, kv_heads, lists, dims):
    q, k, v = one.qkv(2, heads, 131 if heads < 100 else 5, 500, dims[0], kv_heads, dims[1])
    chosen, visible = draw(q, k, count, size, lists)
    one.check(q, k, v, masks.causal() & masks.indices(chosen, size), visible & oracle.causal(q, k))


@pytest.mark.parametrize("seed", range(6))
def test_lists_join_any_mask(one, seed):
    for trial in range(6):
        random = RandomMasks(100 * seed + trial, one.device)
        q_len, kv_len = (random.rng.choice([1, 63, 130, 257]) for _ in range(2))
        mask, visible = random.lists(None, None, q_len, kv_len)
        for _ in range(random.rng.randint(1, 3)):
            other, seen = random.draw(q_len, kv_len, random.rng.randint(0, 1), random.rng.random() < 0.5)
            mask, visible = (
                (other & mask, seen & visible) if random.rng.random() < 0.5 else (mask | other, visible | seen)
            )
        q, k, v = one.qkv(2, 4, q_len, kv_len, 32, kv_heads=2)
        visible, sinks = visible.to(one.device), torch.randn(4, device=one.device)
        one.check(q, k, v, mask, visible)
        oracle.check(functools.partial(one.attention, mask=mask), q, k, v, visible, sinks=sinks)
        plan = anymask.plan(mask, q, k)
        assert torch.equal(one.attention(q, k, v, plan), one.attention(q, k, v, mask)), mask
        assert plan.stats().visible_pairs == anymask.plan(~~mask, q, k).stats().visible_pairs, mask


@pytest.mark.parametrize("size", [(1, 1), (1, 64)])
def test_score_options(t, size):
    q, k, v = t.qkv(2, 6, 70, 300, kv_heads=2)
    chosen, visible = draw(q, k, 3 if size[1] > 1 else 80, size)
    options = {"bias": torch.randn(6, 70, 300), "alibi_slopes": torch.rand(6) / 8, "sinks": torch.randn(6)}
    options = {name: x.to(t.device) for name, x in options.items()}
    t.check(q, k, v, masks.indices(chosen, size), visible, softcap=3.0, scale=-0.2, **options)


def test_dropout_is_that_of_the_same_dense_mask(one):
    qkv = [x.requires_grad_() for x in one.qkv(2, 4, 90, 200, kv_heads=1)]
    (chosen, visible), seed = draw(*qkv[:2], 60), torch.tensor(7, device=one.device)

    def results(mask):
        out = one.attention(*qkv, mask, dropout_p=0.3, dropout_seed=seed)
        return out, *torch.autograd.grad(out.float().square().sum(), qkv)

    for got, expected in zip(results(masks.indices(chosen)), results(visible), strict=True):
        assert (got - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "heads, dim, size", [(16, 576, (1, 1)), (128, 576, (1, 1)), (20, 512, (1, 64)), (3, 320, (1, 1))]
)
def test_latent_keys_are_also_the_values(t, heads, dim, size, deterministic):
    q, k, _ = t.qkv(1, heads, 21, 400, dim, 1)
    chosen, visible = draw(q, k, 150 // size[1], size)
    d_out = t.randn(1, heads, 21, min(dim, 512))
    wide = [x.double().requires_grad_() for x in (q, k, k[..., :512])]
    exact = oracle.attend(*wide, visible)[0]
    dq, dk, dv = torch.autograd.grad(exact, wide, d_out.double())

    def check(v, inputs, expected):
        out = t.attention(q, k, v, masks.indices(chosen, size), deterministic=deterministic)
        for got, wanted in zip((out, *torch.autograd.grad(out, inputs, d_out)), (exact, *expected), strict=True):
            assert (got - wanted).norm() < 0.01 * wanted.norm()

    q.requires_grad_(), k.requires_grad_()
    check(k[..., :512], (q, k), (dq, dk + torch.nn.functional.pad(dv, (0, dim - dv.shape[3]))))
    v = k.detach()[..., :512].requires_grad_()  # the same memory, but another variable
    check(v, (q, k, v), (dq, dk, dv))


@pytest.mark.parametrize("dims", [(576, 512), (264, 64), (64, 320)])
def test_wide_heads_take_any_mask(one, dims):
    q, k, v = one.qkv(2, 2, 70, 150, dims[0], 1, dims[1])
    ids = torch.arange(150, device=one.device) // 40
    one.check(q, k, v)
    one.check(q, k, v, masks.causal(), oracle.causal(q, k))
    one.check(q, k, v, masks.documents(ids), ids[80:, None] == ids)


def test_gradients_repeat_when_every_query_chooses_one_key(t):
    qkv = [x.requires_grad_() for x in t.qkv(1, 8, 600, kv_heads=1)]
    chosen = draw(*qkv[:2], 30)[0].index_fill(3, t.ints([7]), 0)
    mask = masks.indices(chosen)
    t.check(*qkv, mask, listed(chosen, (1, 1), 8, 600, 600), deterministic=True)
    runs = [torch.autograd.grad(t.attention(*qkv, mask, deterministic=True).square().sum(), qkv) for _ in range(3)]
    assert all(all(map(torch.equal, runs[0], run)) for run in runs)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("size", [(1, 1), (1, 64), (64, 64)])
def test_padding_may_hold_nan(one, size, deterministic):
    q, k, v = one.qkv(2, 8, 100, 300, kv_heads=2)
    chosen, _ = draw(q, k, 200 // size[1], size)
    mask = masks.padding(one.ints([300, 171]), one.ints([100, 37])) & (
        masks.indices(chosen, size) | masks.sliding_window(5)
    )
    d_out, sinks = torch.randn_like(q), torch.randn(8, device=one.device, requires_grad=True)

    def results():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = one.attention(*leaves, mask, sinks=sinks, deterministic=deterministic)
        return out, *torch.autograd.grad(out, [*leaves, sinks], d_out)

    clean = results()
    q[1, :, 37:] = d_out[1, :, 37:] = k[1, :, 171:] = v[1, :, 171:] = torch.nan
    torch.testing.assert_close(results(), clean, **dict.fromkeys(("atol", "rtol"), 0 if deterministic else 0.01))


@pytest.mark.parametrize("size, dim", [((1, 1), 64), ((1, 64), 64), ((1, 64), 128), ((64, 64), 128)])
def test_huge_scores_that_tie(one, size, dim):
    q, k, v = one.qkv(1, 4, 40, 200, dim, kv_heads=1)
    chosen, visible = draw(q, k, 50 if size[1] == 1 else 4, size)
    q, k, v = torch.full_like(q, 200), torch.full_like(k, 200), v.requires_grad_()
    (dv,) = torch.autograd.grad(one.attention(q, k, v, masks.indices(chosen, size), scale=512.0).sum(), v)
    weights = visible / visible.sum(-1, keepdim=True).clamp(min=1)
    torch.testing.assert_close(dv[0, 0, :, 0].float(), weights.sum((0, 1, 2)), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("kv_len, size", [(200_000, (1, 1)), (5_000_000, (1, 64))])
def test_keys_beyond_one_bitmap(one, kv_len, size):
    q, k = one.randn(1, 4, 5, 8), one.randn(1, 1, 100_000, 8).repeat(1, 1, kv_len // 100_000, 1)
    chosen = torch.randint(kv_len // size[1], (1, 5, 300 // size[1]), device=one.device)
    out = one.attention(q, k, k, masks.indices(chosen, size))
    for i in range(5):
        keys = k[:, :, (chosen[0, i].unique()[:, None] * size[1] + torch.arange(size[1], device=one.device)).flatten()]
        oracle.check(lambda *_, i=i: out[:, :, i, None], q[:, :, i, None], keys, keys)


@pytest.mark.parametrize("heads, kv_heads, lists, dim", [(32, 2, 2, 128), (4, 4, 1, 64), (10, 2, 2, 96)])
def test_many_tokens_choose_a_few_blocks(gpu, heads, kv_heads, lists, dim):
    q, k, v = gpu.qkv(2, heads, 2500, 2600, dim, kv_heads)
    chosen = draw(q, k, 5, (1, 64), lists)[0].index_fill(3, gpu.ints([2]), 0)
    p, j = oracle.positions(2500, 2600, gpu.device)
    visible = (listed(chosen, (1, 64), heads, 2500, 2600) | (j > p - 100)) & (j <= p)
    gpu.check(q, k, v, masks.causal() & (masks.indices(chosen, (1, 64)) | masks.sliding_window(100)), visible)


def test_blocks_of_a_long_video_go_by_ranges(hopper):
    qkv = [x.requires_grad_() for x in hopper.qkv(1, 2, 70_000, dim=128)]
    chosen = torch.randint(-1, 1096, (1, 2, 1094, 20), device="cuda")
    mask = masks.indices(chosen.index_fill(3, hopper.ints([2]), 0), 64)
    any_order, in_order = (
        torch.autograd.grad(hopper.attention(*qkv, mask, deterministic=own).square().sum(), qkv)
        for own in (False, True)
    )
    for got, expected in zip(any_order, in_order, strict=True):
        assert (got - expected).float().norm() < 0.002 * expected.float().norm()


def test_lists_of_blocks_that_go_in_parts(hopper):
    qkv = [x.requires_grad_() for x in hopper.qkv(3, 4, 40_000, 80_000, 16, kv_heads=2)]
    chosen = torch.randint(-20_000, 1250, (3, 2, 40_000, 700), device=hopper.device, dtype=torch.int32)
    mask = masks.indices(chosen, (1, 64))
    inverted, united = (
        torch.autograd.grad(hopper.attention(*qkv, mask, deterministic=own).square().sum(), qkv)
        for own in (False, True)
    )
    for got, expected in zip(inverted, united, strict=True):
        assert (got - expected).float().norm() < 0.01 * expected.float().norm()


def test_a_call_that_goes_in_parts(gpu):
    q, k, v = gpu.qkv(1, 64, 3000, 70_000, 32, kv_heads=1)
    chosen = torch.randint(70_000, (1, 3000, 20), device=gpu.device)
    ids = torch.arange(70_000, device=gpu.device) // 50  # the host cannot bound these, so it allows for every key
    qkv, mask = [x.requires_grad_() for x in (q, k, v)], masks.indices(chosen) | masks.documents(ids)

    def results(mask):
        out = gpu.attention(*qkv, mask, deterministic=True)
        return out, *torch.autograd.grad(out.float().square().sum(), qkv)

    for got, expected in zip(results(mask), results(~~mask), strict=True):
        assert (got - expected).float().norm() < 0.01 * expected.float().norm()


@pytest.mark.parametrize("size, heads, lists, batch", [
    ((1, 1), 16, 2, 2), ((1, 1), 2, 1, 1), ((1, 32), 6, 2, 2), ((1, 128), 32, 1, 2), ((24, 50), 4, 4, 1),
    ((64, 64), 2, 2, 2),
])  # fmt: skip
def test_index_weights(one, size, heads, lists, batch):
    q, k, v = one.qkv(2, heads, 100, 384, 128, kv_heads=2)
    chosen, visible = draw(q, k, 4 if size[1] > 1 else 90, size, lists, batch)
    p, j = oracle.positions(100, 384, one.device)
    mask = masks.causal() & (masks.indices(chosen, size) | masks.sliding_window(3))
    lse = one.attention(q, k, v, mask, return_lse=True)[1]
    got = anymask.index_weights(q, k, lse, mask, backend=one.backend)

    identity = torch.eye(384, dtype=torch.double, device=one.device).expand(2, 2, 384, 384)
    weights = oracle.attend(q.double(), k.double(), identity, (j <= p) & (visible | (j > p - 3)))[0]
    weights = weights.view(2 // batch, batch, lists, -1, 100, 384).sum((0, 3))
    columns = -(-384 // size[1])
    rows = weights.new_zeros(batch, lists, chosen.shape[2], 384).index_add(2, (p[:, 0] - 284) // size[0], weights)
    blocks = rows.new_zeros(*rows.shape[:3], columns + 2).index_add(3, j // size[1], rows)
    is_repeat = (chosen[..., :, None] == chosen[..., None, :]).tril(-1).any(-1)
    expected = blocks.gather(3, chosen % (columns + 2)) * ~is_repeat
    torch.testing.assert_close(got.double(), expected, atol=2e-3, rtol=0.01)


@pytest.mark.parametrize("size, entries", [((1, 1), 9000), ((1, 3), 5000)])
def test_the_weights_of_long_lists_add_up_to_one(one, size, entries):
    q, k, v = one.qkv(1, 16, 9, 60_000, 32, kv_heads=1)
    chosen = torch.rand(1, 9, 60_000 // size[1], device=one.device).topk(entries).indices
    mask = masks.indices(chosen, size)
    lse = one.attention(q, k, v, mask, return_lse=True)[1]
    weights = (q.double() @ k.double().mT * 32**-0.5 - lse[..., None]).exp().sum(1).unflatten(2, (-1, size[1])).sum(3)
    got = anymask.index_weights(q, k, lse, mask, backend=one.backend)
    torch.testing.assert_close(got.double(), weights.gather(2, chosen), atol=0, rtol=0.01)
    torch.testing.assert_close(got.sum(2), torch.full_like(got[..., 0], 16))


def test_the_other_tools_read_lists(cpu, capsys):
    q, k, v = cpu.qkv(1, 4, 128, 256, kv_heads=1)
    chosen, visible = draw(q, k, 20)
    mask = masks.causal() & masks.indices(chosen[:, 0])
    visible &= oracle.causal(q, k)
    lse = anymask.attention(q, k, v, mask, return_lse=True)[1]
    torch.testing.assert_close(anymask.key_weights(q, k, lse, mask), anymask.key_weights(q, k, lse, visible))
    assert anymask.index_weights(q, k, lse, mask).shape == (1, 128, 20)
    assert torch.equal(mask.plot(128, 256).density, visible[0, 0].float())
    assert torch.equal(pickle.loads(pickle.dumps(mask)).to_dense(1, 4, 128, 256), visible)
    report = anymask.explain(q, k, v, mask)
    assert "gather" in report.variant and "gather" in report.backward_variant
    assert round(report.visible_share * report.tiles_visited * 64 * 64) == visible.sum()
    mask.show(128, 256)
    assert capsys.readouterr().out.startswith("causal() & indices(int64[1, 128, 20], 1)")


def test_a_plan_is_a_snapshot_of_linear_size(device):
    q, k = torch.randn(1, 2, 50, 8, device=device).half(), torch.randn(1, 1, 90, 8, device=device).half()
    chosen = draw(q, k, 9)[0].int()
    plan, expected = anymask.plan(masks.indices(chosen), q, k), anymask.attention(q, k, k, masks.indices(chosen))
    chosen.fill_(3)
    assert torch.equal(anymask.attention(q, k, k, plan), expected) and plan.nbytes == 4 * chosen.numel()


def test_compiled_calls_give_the_eager_results(cpu):
    q, k, v = (x.requires_grad_() for x in cpu.qkv(1, 4, 40, 100, kv_heads=2))
    chosen = draw(q, k, 12)[0]

    def step(q, k, v, chosen):
        mask = masks.causal() & masks.indices(chosen)
        out, lse = anymask.attention(q, k, v, mask, return_lse=True)
        return out, anymask.index_weights(q, k, lse, mask)

    eager, compiled = (f(q, k, v, chosen) for f in (step, torch.compile(step, fullgraph=True, backend="aot_eager")))
    torch.testing.assert_close(compiled, eager)
    torch.testing.assert_close(*(torch.autograd.grad(x[0].sum(), (q, k, v)) for x in (compiled, eager)))


@pytest.mark.parametrize("q_lens", [2, [1, 0, 70, 3]], ids=["batched", "packed"])
@pytest.mark.parametrize("size, dim, kv_heads", [(1, 576, 1), (1, 64, 2), (64, 128, 2)])
def test_lists_in_a_paged_cache(one, q_lens, size, dim, kv_heads):
    cache = Paged(one, q_lens, [1300, 0, 145, 64], heads=16, kv_heads=kv_heads, dim=dim)
    chosen = torch.randint(-1, 1400 // size, (len(cache.q), kv_heads, cache.q.shape[2], 640 // size), device=one.device)

    def seen(b, p, j):
        return listed(cache.rows(chosen, b).cpu(), (1, size), 16, len(p), len(j))

    lists = masks.indices(chosen, (1, size))
    cache.check(lists, seen)
    cache.check(
        masks.causal() & (lists | masks.sliding_window(9)), lambda b, p, j: (j <= p) & (seen(b, p, j) | (j > p - 9))
    )
    cache.check(
        lists & masks.causal() | masks.chunked(50), lambda b, p, j: seen(b, p, j) & (j <= p) | (j // 50 == p // 50)
    )


@pytest.mark.parametrize("q_lens", [1, 40])
@pytest.mark.parametrize("size", [1, 64])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_values_past_a_request_s_end_are_not_read_beside_whole_tiles(gpu, q_lens, size, dim):
    """V is loaded an iteration after its K, by which time the next tile has been looked up."""
    cache = Paged(gpu, q_lens, [1300, 145], heads=16, dim=dim)
    everything = torch.arange(-(-1300 // size), device=gpu.device).expand(2, 1, q_lens, -1)
    cache.check(masks.indices(everything, (1, size)))


def test_a_tree_of_drafts_follows_its_lists(one):
    parents, cache = [-1, 0, 0, 1, 2], Paged(one, 5, [300, 77])
    chosen = torch.randint(300, (2, 1, 5, 200), device=one.device)

    def rule(b, p, j):
        return tree_rule(parents, p, j)[0] & listed(chosen[b, None].cpu(), (1, 1), 4, 5, len(j))

    cache.check(masks.tree(one.ints(parents)) & masks.indices(chosen), rule)


def test_lists_in_an_8_bit_cache(hopper):
    cache = Paged(hopper, 2, [700, 90], heads=16, kv_heads=1, dim=576)
    mask = masks.indices(torch.randint(700, (2, 2, 300), device=hopper.device))
    narrow, scale = (cache.k_cache * 4).to(torch.float8_e4m3fn), torch.tensor(0.25, device=hopper.device)
    got = cache.attend(mask, k_cache=narrow, v_cache=narrow[..., :512], k_scale=scale, v_scale=scale)
    wide = narrow.to(hopper.dtype) / 4
    torch.testing.assert_close(got, cache.attend(mask, k_cache=wide, v_cache=wide[..., :512]), atol=0.01, rtol=0.02)


def test_a_request_does_not_depend_on_its_batch(one):
    cache = Paged(one, 1, [900] * 40, heads=8)
    chosen = torch.randint(900, (40, 1, 500), device=one.device)
    alone = {"q": cache.q[:1], "page_table": cache.table[:1], "kv_lengths": cache.lengths[:1]}
    together = cache.attend(masks.indices(chosen), batch_invariant=True)
    assert torch.equal(cache.attend(masks.indices(chosen[:1]), batch_invariant=True, **alone), together[:1])


def test_a_graph_reads_the_current_lists(gpu):
    q, k, v = gpu.qkv(1, 16, 300, 2000, 128, 1)
    chosen, graph = draw(q, k, 4, (1, 64))[0], torch.cuda.CUDAGraph()
    gpu.attention(q, k, v, masks.indices(chosen, (1, 64)))
    with torch.cuda.graph(graph):
        out = gpu.attention(q, k, v, masks.indices(chosen, (1, 64)))
    later, visible = draw(q, k, 4, (1, 64))
    chosen.copy_(later)
    graph.replay()
    oracle.check(lambda *_: out, q, k, v, visible)


@pytest.mark.parametrize("chosen, error", [
    (torch.zeros(2, 1, 200, 8), TypeError),
    (torch.zeros(200, 8).int(), ValueError),
    (torch.zeros(2, 199, 8).int(), ValueError),
    (torch.zeros(2, 3, 200, 8).int(), ValueError),
    (torch.zeros(3, 1, 200, 8).int(), ValueError),
    ([[[0]]], TypeError),
])  # fmt: skip
def test_bad_lists_are_named(cpu, chosen, error):
    with pytest.raises(error, match="chosen"):
        cpu.attention(*cpu.qkv(), masks.indices(chosen))


def test_calls_that_need_one_indices_say_so(cpu):
    q, k, _ = cpu.qkv(1, 2, 8)
    lists, lse = masks.indices(draw(q, k, 3)[0]), torch.zeros(1, 2, 8)
    for mask in (masks.causal(), ~lists, lists | lists):
        with pytest.raises(ValueError, match=r"mask.* indices"):
            anymask.index_weights(q, k, lse, mask)
