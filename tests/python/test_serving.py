"""`paged_attention`, and `attention` with few queries."""

import random

import pytest
import torch
from paged import Paged, causal, tree_rule
from random_masks import RandomMasks

import anymask
import oracle
from anymask import masks


@pytest.mark.parametrize("page_size, heads_first", [(1, False), (7, True), (16, False), (96, True), (128, False)])
def test_any_page_size_and_layout(t, page_size, heads_first):
    Paged(t, 2, [1, 0, 2300, 64, 700], page_size, heads=6, dim=128, heads_first=heads_first).check(
        masks.causal(), causal
    )


@pytest.mark.parametrize("dim, value_dim", [(1, 3), (40, 64), (64, 64), (100, 100), (192, 128), (256, 256)])
def test_head_dims(one, dim, value_dim):
    Paged(one, [1, 40, 5], [2100, 90, 300], dim=dim, value_dim=value_dim).check(masks.causal(), causal)


@pytest.mark.parametrize("heads, tokens, page_size", [(16, 1, 64), (128, 2, 64), (24, 3, 5)])
def test_latent_attention(t, heads, tokens, page_size):
    paged = Paged(t, tokens, [2200, 3, 130], page_size, heads, 1, 576)
    paged.check(masks.causal(), causal)
    paged.check(None, result=paged.attend(v_cache=paged.v_cache.clone(), return_lse=True))


def test_prefill_decode_and_idle_rows_share_a_batch(t):
    paged = Paged(t, [1, 300, 0, 130, 9, 17], [900, 300, 40, 1500, 4, 2100], heads=8, dim=128)
    paged.check(masks.causal(), causal)
    padded = torch.nn.functional.pad(paged.q, (0, 0, 3, 70), value=torch.nan)
    out, lse = paged.attend(masks.causal(), q=padded, q_offsets=paged.offsets + 3, return_lse=True)
    paged.check(None, causal, result=(out[:, :, 3:], lse[:, :, 3:]))
    for idle in (slice(3), slice(-70, None)):
        assert not out[:, :, idle].any() and lse[:, :, idle].isneginf().all()


@pytest.mark.parametrize("dim, page_size", [(64, 16), (128, 64), (128, 256), (256, 32)])
def test_long_prefill_beside_decode_steps(gpu, dim, page_size):
    """It is long enough to give every SM a Q tile."""
    paged = Paged(gpu, [1, 700, 0, 3, 1100, 641], [900, 700, 40, 1500, 1333, 641], page_size, 32, 8, dim)
    paged.check(masks.causal(), causal)
    paged.check(masks.sliding_window(300), lambda b, p, j: (p - 300 < j) & (j <= p))
    Paged(gpu, 400, [400, 1000, 77], page_size, 32, 8, dim).check(masks.causal(), causal)


@pytest.mark.parametrize("window", [None, 300])
def test_a_large_tree(t, window):
    """On a GPU it gives every SM a Q tile."""
    paged = Paged(t, 270, [700, 333], 16, 4 if t.backend == "cpu" else 32, 2)
    parents = t.ints([-1, *(random.Random(node).randrange(node) for node in range(1, 270))])
    mask = masks.tree(parents) if window is None else masks.tree(parents) & masks.sliding_window(window)
    for given in mask, anymask.plan_paged(mask, paged.q, paged.k_cache, paged.table, paged.lengths):
        paged.check(given, lambda b, p, j: mask.to_dense(1, 1, len(p), len(j))[0, 0].cpu())


@pytest.mark.parametrize("seed", range(16))
def test_any_mask_in_a_cache(one, seed):
    rng = random.Random(seed)
    q_len, page_size = rng.choice([1, 3, 70]), rng.choice([5, 16, 64])
    kv_len = page_size * rng.randint(20, 40) // (1 + page_size // 64 * 3)
    paged = Paged(one, q_len, [kv_len] * 2, page_size, dim=32)
    paged.table = paged.table[:, : -(-kv_len // page_size)]
    kv_len = paged.table.shape[1] * page_size
    paged.lengths.fill_(kv_len), paged.k_cache.nan_to_num_(), paged.v_cache.nan_to_num_()
    mask, visible = RandomMasks(seed, one.device).draw(q_len, kv_len)
    paged.check(mask, lambda b, *_: visible[b])
    plan = anymask.plan_paged(mask, paged.q, paged.k_cache, paged.table, paged.lengths)
    paged.check(plan, lambda b, *_: visible[b])


def test_hidden_pages_and_evicted_keys_are_not_read(t):
    paged = Paged(t, [1, 4, 2], [900, 333, 2100], dim=128)
    kept = torch.rand(3, paged.table.shape[1], device=t.device) < 0.3
    valid = kept.repeat_interleave(16, 1) & (torch.rand(3, kept.shape[1] * 16, device=t.device) < 0.9)
    result = paged.attend(masks.causal() & masks.keys(valid), page_table=paged.table.where(kept, -1), return_lse=True)
    paged.check(None, lambda b, p, j: (j <= p) & valid[b, : len(j)].cpu(), result=result)


@pytest.mark.parametrize("mask_heads, size", [(1, (1, 16)), (2, (2, 5)), (4, (3, 200))])
def test_blocks_chosen_for_a_few_tokens(one, mask_heads, size):
    paged = Paged(one, 3, [900, 333, 61])
    room = paged.table.shape[1] * paged.page_size
    grid = torch.rand(3, mask_heads, -(-3 // size[0]), -(-room // size[1]), device=one.device) < 0.4
    mask = masks.causal() & masks.blocks(grid, size)
    plan = anymask.plan_paged(mask, paged.q, paged.k_cache, paged.table, paged.lengths)
    assert torch.equal(paged.attend(mask), paged.attend(plan))
    assert not torch.equal(paged.attend(mask), paged.attend(masks.causal()))


def test_a_table_in_csr_form(one):
    paged = Paged(one, [1, 0, 40, 2], [32, 0, 41, 700])
    for mask in masks.causal(), masks.causal() & ~masks.chunked(7) & masks.window(90, 0) | masks.prefix(3):
        listed = paged.attend(mask, page_table=paged.csr(), kv_lengths=None, batch_invariant=True)
        assert torch.equal(listed, paged.attend(mask, batch_invariant=True))


@pytest.mark.parametrize("q_lens, shared", [(1, 512), ([2, 0, 5, 1], 100)])
def test_a_shared_prefix(t, q_lens, shared):
    paged = Paged(t, q_lens, [shared + n for n in (9, 5, 300, 40)], page_size=4, dim=128)
    paged.table[:, : shared // 4] = paged.table[0, : shared // 4].clone()
    sinks = t.randn(4) + 3
    result = paged.attend(masks.causal(), shared_prefix=shared, sinks=sinks, return_lse=True)
    paged.check(None, causal, result=result, sinks=sinks)


def test_a_prepared_call_follows_its_tensors(one):
    paged = Paged(one, 1, [300, 50])
    given = paged.q, paged.k_cache, paged.v_cache, paged.table, paged.lengths, masks.causal()
    step = anymask.prepare(anymask.paged_attention, *given, return_lse=True, backend=one.backend)
    for lengths in [300, 50], [17, 49]:
        paged.lengths.copy_(one.ints(lengths)), paged.q.normal_()
        paged.check(None, causal, result=step())


def test_many_requests(one):
    Paged(one, 1, [n * 7 % 40 for n in range(300)], dim=16).check()


class RandomRules:
    """Expressions over the kinds that a paged call takes, each with its definition."""

    def __init__(self, seed, t, batch):
        self.rng, self.t = random.Random(seed), t
        nodes = self.rng.choice([1, 5, 32, 70])
        self.parents = [[self.rng.randint(max(-1, n - 4), n - 1) for n in range(nodes)] for _ in range(batch)]
        self.sizes = [self.rng.choice([nodes, self.rng.randint(0, nodes)]) for _ in range(batch)]
        self.prefixes = [self.rng.randint(0, 200) for _ in range(batch)]
        self.tree, self.has_tree = masks.tree(t.ints(self.parents), t.ints(self.sizes)), False

    def by_tree(self, b, p, j):
        return tree_rule(self.parents[b][: self.sizes[b]], p, j) if self.has_tree else (None, p, j)

    def draw(self, depth=2):
        form = self.rng.choice(["and", "and", "or", "or", "not", "leaf"]) if depth else "leaf"
        if form == "not":
            mask, rule = self.draw(depth - 1)
            return ~mask, lambda *at: ~rule(*at)
        if form != "leaf":
            (a, x), (b, y) = self.draw(depth - 1), self.draw(depth - 1)
            return (a & b, lambda *at: x(*at) & y(*at)) if form == "and" else (a | b, lambda *at: x(*at) | y(*at))
        if self.rng.random() < 0.3:
            self.has_tree = True
            return self.tree, lambda *at: self.by_tree(*at)[0]
        size = self.rng.choice([2, 30, 200])

        def by_depth(rule):
            return lambda *at: rule(*self.by_tree(*at)[1:])

        return self.rng.choice([
            (masks.causal(), causal),
            (masks.causal("top_left"), lambda b, p, j: j <= p - p[:1]),
            (masks.sliding_window(size), by_depth(lambda p, j: (p - size < j) & (j <= p))),
            (masks.window(size, 3), by_depth(lambda p, j: (p - size <= j) & (j <= p + 3))),
            (masks.chunked(size), by_depth(lambda p, j: j // size == p // size)),
            (masks.prefix(size), lambda b, p, j: (j < size).expand(len(p), -1)),
            (masks.prefix(self.t.ints(self.prefixes)), lambda b, p, j: (j < self.prefixes[b]).expand(len(p), -1)),
        ])  # fmt: skip


@pytest.mark.parametrize("seed", range(40))
def test_random_combinations(one, seed):
    rules = RandomRules(seed, one, 3)
    q_lens = rules.rng.choice([len(rules.parents[0]), rules.sizes, [1, 90, 4]])
    kv_lens = [size + rules.rng.randint(0, most) for size, most in zip(rules.sizes, (2500, 400, 5), strict=True)]
    Paged(one, q_lens, kv_lens, rules.rng.choice([3, 16, 64]), dim=32).check(*rules.draw())


@pytest.mark.parametrize("seed", range(20))
def test_trees_in_a_plan(device, cpu, seed):
    rules = RandomRules(seed, cpu, 2)
    mask, rule = rules.draw()
    rules.has_tree = True
    q_len, kv_len = rules.rng.randint(1, 100), rules.rng.randint(70, 300)
    at = oracle.positions(q_len, kv_len, "cpu")
    expected = torch.stack([rule(b, *at) ^ rules.by_tree(b, *at)[0] for b in range(2)])
    either = ((mask & ~rules.tree) | (~mask & rules.tree)).to(device)
    assert torch.equal(either.to_dense(2, 1, q_len, kv_len)[:, 0].cpu(), expected)


@pytest.mark.parametrize("nodes", [4096, 4097])
def test_a_large_tree_shows_each_node_its_ancestors(device, nodes):
    """The larger one is not numbered in shared memory."""
    rng = random.Random(nodes)
    parents = [rng.randint(max(-1, n - rng.choice([3, nodes])), n - 1) for n in range(nodes)]
    expected = torch.eye(nodes, dtype=torch.bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            expected[node] |= expected[parent]
    found = masks.tree(torch.tensor(parents, device=device)).to_dense(1, 1, nodes, nodes)
    assert torch.equal(found[0, 0].cpu(), expected)


def test_a_tree_too_long_for_the_pool(one):
    """Its tiles are then worked out by the kernel, from the plan's own numbering of the nodes."""
    length, parents = 12000, [-1, 0, 0, 1, -1]
    ids = torch.randint(3, (length,), device=one.device)
    mask = masks.tree(one.ints(parents)) & masks.documents(ids)
    q, k, v = one.qkv(1, 1, length, dim=8)
    plan = anymask.plan(mask, q, k)
    assert plan.stats().unstored > 0
    visible = tree_rule(parents, *oracle.positions(8, length, "cpu"))[0].to(one.device) & (ids[-8:, None] == ids)
    oracle.check(lambda *_: one.attention(q, k, v, plan)[:, :, -8:], q[:, :, -8:], k, v, visible)


@pytest.mark.parametrize("name", ["softcap", "alibi_slopes", "sinks", "bias", "scale"])
def test_score_options(t, name):
    paged = Paged(t, [3, 70, 1], [2100, 100, 0])
    bias = t.randn(1, 4, 74, paged.table.shape[1] * 16).where(torch.rand(74, 1, device=t.device) < 0.9, -torch.inf)
    values = {"softcap": 1.5, "alibi_slopes": torch.rand(4, device=t.device) / 50, "sinks": t.randn(4) + 5}
    paged.check(masks.causal(), causal, **{name: (values | {"bias": bias, "scale": -0.2})[name]})


def test_parts_with_huge_scores_are_joined_by_their_counts(one):
    paged = Paged(one, 1, [3000], dim=8)
    paged.q.fill_(1), paged.k_cache.fill_(1)
    values = paged.keys_and_values(0)[1].float().mean(2, keepdim=True).repeat_interleave(2, 1)
    torch.testing.assert_close(paged.attend(scale=1e20).float(), values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("sinks", [0, 16])
def test_freed_pages_are_never_followed(t, sinks):
    paged = Paged(t, 3, [1000, 2555])
    mask = masks.sliding_window(100) | masks.prefix(sinks) if sinks else masks.sliding_window(100)
    table, expected = paged.table.clone(), paged.attend(mask)
    for b, length in enumerate([1000, 2555]):
        table[b, sinks // 16 : (length - 102) // 16] = len(paged.k_cache) - 1 if b else -1
    assert torch.equal(paged.attend(mask, page_table=table), expected)


@pytest.mark.parametrize("page_size", [4, 64])
def test_bad_indices_on_a_gpu_stay_in_bounds(gpu, page_size):
    paged = Paged(gpu, [2, 2], [700, 300], page_size, dim=128)
    table = paged.table.long()
    table[0, :4] = gpu.ints([-7, len(paged.k_cache), 2**31 - 1, 2**40])
    out = paged.attend(page_table=table)
    paged.k_cache[paged.table[0, :4]] = paged.v_cache[paged.table[0, :4]] = 0
    assert torch.equal(out, paged.attend())
    wild = {"kv_lengths": gpu.ints([10**12, -5]), "q_offsets": gpu.ints([3, -9, 10**10])}
    assert not paged.attend(masks.tree(gpu.ints([5, 1, -8]), gpu.ints([99, -1])), **wild).any()


def test_batch_invariance(t):
    paged = Paged(t, [2, 1, 200, 1], [5000, 300, 900, 2500], heads=8, dim=128)
    together = paged.attend(masks.causal(), batch_invariant=True, return_lse=True)
    paged.check(None, causal, result=together)
    for b, pages in enumerate([313, 19, 57, 157]):
        own = {"q": paged.rows(paged.q, b), "page_table": paged.table[b, None, :pages], "q_offsets": None}
        alone = paged.attend(masks.causal(), kv_lengths=paged.lengths[b, None], batch_invariant=True, **own)
        assert torch.equal(alone, paged.rows(together[0], b))


def test_one_graph_serves_every_step(gpu):
    paged = Paged(gpu, [1, 1, 30], [3000, 50, 700], dim=128)
    paged.attend(masks.causal())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = paged.attend(masks.causal(), return_lse=True)
    for offsets, lengths in ([0, 10, 11, 32], [2000, 50, 21]), ([0, 0, 5, 6], [0, 7, 700]):
        paged.offsets.copy_(gpu.ints(offsets)), paged.lengths.copy_(gpu.ints(lengths))
        graph.replay()
        paged.check(None, causal, result=result)


@pytest.mark.parametrize("seed", range(12))
def test_few_queries_under_any_mask(t, seed):
    rng = random.Random(seed)
    q_len, kv_len = rng.choice([1, 5, 64]), rng.randint(512, 2300)
    mask, visible = RandomMasks(seed, t.device).draw(q_len, kv_len)
    t.check(*t.qkv(2, 4, q_len, kv_len, 32, 2), mask, visible.to(t.device))


def test_few_queries_are_batch_invariant_on_request(t):
    q, k, v = t.qkv(9, 4, 1, 4000, kv_heads=2)
    lengths = t.ints([300] + [4000] * 8)
    together = t.attention(q, k, v, kv_lengths=lengths, batch_invariant=True)
    for b, length in (0, 300), (1, 4000):
        alone = t.attention(q[b, None], k[b, None, :, :length], v[b, None, :, :length], batch_invariant=True)
        assert torch.equal(alone[0], together[b])


def test_autocast_narrows_the_queries(cpu):
    paged = Paged(cpu, 1, [40])
    caches = {"k_cache": paged.k_cache.bfloat16(), "v_cache": paged.v_cache.bfloat16()}
    expected = paged.attend(q=paged.q.bfloat16(), **caches)
    with torch.autocast("cpu"):
        assert torch.equal(paged.attend(**caches), expected)


def test_compiled_step_with_slots_csr_and_a_plan(cpu):
    paged = Paged(cpu, 1, [40, 70])
    csr, valid = paged.csr(), torch.rand(2, 80) < 0.5
    plan = anymask.plan_paged(masks.keys(valid), paged.q, paged.k_cache, csr, None)

    def step(k, v, slots):
        anymask.append_to_cache(k, v, paged.k_cache, paged.v_cache, slots=slots)
        return paged.attend(plan, page_table=csr, kv_lengths=None)

    arguments = cpu.randn(2, 2, 1, 64), cpu.randn(2, 2, 1, 64), paged.table[:, 0] * 16
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(*arguments), step(*arguments))


def test_compiled_step(one):
    paged = Paged(one, 3, [40, 700])

    def step(k, v, parents):
        anymask.append_to_cache(k, v, paged.k_cache, paged.v_cache, paged.table, paged.lengths)
        return paged.attend(masks.tree(parents) & masks.sliding_window(30), softcap=5.0)

    arguments = one.randn(2, 2, 3, 64), one.randn(2, 2, 3, 64), one.ints([-1, 0, 0])
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(*arguments), step(*arguments))


@pytest.mark.parametrize(
    "error, words, change",
    [
        (ValueError, "plan_paged", lambda p: {"mask": anymask.plan(None, p.q, p.q)}),
        (ValueError, "two different", lambda p: {"mask": masks.tree(p.t.ints([-1])) | masks.tree(-p.t.ints([1]))}),
        (ValueError, "request 0 has only 19", lambda p: {"shared_prefix": 20}),
        (ValueError, "shared_prefix is -1", lambda p: {"shared_prefix": -1}),
        (ValueError, "may hide some", lambda p: {"shared_prefix": 16, "mask": masks.sliding_window(4)}),
        (ValueError, "cannot be given with", lambda p: {"shared_prefix": 16, "alibi_slopes": torch.ones(4)}),
        (ValueError, "has the lengths already", lambda p: {"page_table": p.csr()}),
        (ValueError, "parents holds 1 for node 1", lambda p: {"mask": masks.tree(p.t.ints([-1, 1]))}),
        (ValueError, "page_table holds 99 for key 0", lambda p: {"page_table": torch.full_like(p.table, 99)}),
        (ValueError, "kv_lengths holds 100", lambda p: {"kv_lengths": p.t.ints([100, 1])}),
        (ValueError, "q_offsets falls", lambda p: {"q_offsets": p.t.ints([0, 3, 2])}),
        (ValueError, "q_offsets has shape", lambda p: {"q_offsets": p.t.ints([0, 3])}),
        (ValueError, "page_table has 2 requests", lambda p: {"q_offsets": None}),
        (ValueError, "other layout", lambda p: dict.fromkeys(["k_cache", "v_cache"], p.k_cache.transpose(1, 2))),
        (ValueError, "k_scale is for an 8-bit", lambda p: {"k_scale": torch.ones(1)}),
        (ValueError, "requires a gradient", lambda p: {"q": p.q.clone().requires_grad_()}),
        (TypeError, "page_table has type", lambda p: {"page_table": p.table.float()}),
        (TypeError, "k_cache has type", lambda p: {"q": p.q.half()}),
    ],
)  # fmt: skip
def test_bad_arguments_are_named(cpu, error, words, change):
    paged = Paged(cpu, [1, 2], [20, 30])
    with pytest.raises(error, match=words):
        paged.attend(**change(paged))
