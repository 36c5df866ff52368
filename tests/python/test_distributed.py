"""Context parallelism, on processes that share the CPU or one GPU."""

import datetime
import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from random_masks import RandomMasks, listed

import anymask
import oracle
from anymask import distributed, masks
from anymask._bench.workloads import masked, plain

LENGTH = 512


def check_one(mask, visible, device, chosen=None, chosen_size=1, **options):
    """Each rank checks the whole result."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    q, k, v = (torch.randn(2, heads, LENGTH, dim).to(device, dtype) for heads, dim in ((4, 16), (2, 16), (2, 24)))
    shard = distributed.shard(mask, LENGTH, batch=2, heads=4, kv_heads=2, device=device)

    lists = {} if chosen is None else {"chosen": shard.split(chosen.to(device), 2), "chosen_size": chosen_size}

    learned = [name for name in ("bias", "sinks", "relative_bias") if name in options]

    class Whole(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *given):
            ctx.own = [(shard.split(x, 2) if n < 3 else x).detach().requires_grad_() for n, x in enumerate(given)]
            with torch.enable_grad():
                ctx.out = distributed.attention(
                    *ctx.own[:3], shard, **(options | lists | dict(zip(learned, ctx.own[3:], strict=True)))
                )
            return shard.gather(ctx.out, 2)

        @staticmethod
        def backward(ctx, d_out):
            gradients = torch.autograd.grad(ctx.out, ctx.own, shard.split(d_out, 2))
            for share in gradients[3:]:
                dist.all_reduce(share)
            return *(shard.gather(x, 2) for x in gradients[:3]), *gradients[3:]

    def fused(*qkv, **given):
        return Whole.apply(*qkv, *(given[name] for name in learned))

    oracle.check(fused, q, k, v, None if visible is None else visible.to(device), backward=True, **options)


def check_dropout(device):
    """The output is linear in v, so the gradient of v says whether the backward pass drops the same pairs."""
    shard = distributed.shard(masks.causal(), LENGTH, device=device)
    dtype = torch.float32 if device == "cpu" else torch.float16
    q, k, v, d_out = torch.randn(4, 1, 2, shard.tokens.shape[1], 16).to(device, dtype)
    out = distributed.attention(q, k, v.requires_grad_(), shard, dropout_p=0.5)
    products = out.float() * d_out, v.float() * torch.autograd.grad(out, v, d_out)[0]
    forward, backward = (shard.gather(x, 2).sum() for x in products)
    assert abs(forward - backward) < 0.2


def check_model(device):
    """A model on a shard gives the same hidden states as on the whole sequence."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.2, attn_implementation="anymask", **sizes)
    model = transformers.LlamaModel(config).to(device, torch.float32 if device == "cpu" else torch.float16)
    tokens, ids = torch.randint(50, (1, LENGTH)).to(device), torch.arange(LENGTH, device=device) // 200
    mask = masks.causal() & masks.documents(ids)
    shard = distributed.shard(mask, LENGTH)
    got = model(shard.split(tokens), attention_mask=shard, position_ids=shard.tokens, use_cache=False)[0]
    expected = model(tokens, attention_mask=mask)[0]
    assert (shard.gather(got) - expected).norm() < (1e-5 if device == "cpu" else 1e-2) * expected.norm()


def check_relative_bias_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    model = transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=50, attn_implementation="anymask", **sizes)
    ).eval()
    tokens, mask = torch.randint(50, (1, LENGTH)), masks.window(300, 40)
    shard = distributed.shard(mask, LENGTH)
    got = model(shard.split(tokens), attention_mask=shard)[0]
    torch.testing.assert_close(shard.gather(got), model(tokens, attention_mask=mask)[0], atol=1e-4, rtol=1e-4)


def run_rank(rank, ranks, store, device):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # NCCL lets ranks share a GPU only if it takes them for different hosts.
    os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    has_models = ranks == 2 and importlib.util.find_spec("transformers")
    if has_models:  # some of what it imports would otherwise keep the process group alive for ever
        anymask.transformers.register()
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(minutes=2), ranks, rank)
    for seed in range(8):
        check_one(*RandomMasks(seed, device).draw(LENGTH, LENGTH), device)
    check_one(None, None, device, softcap=2.0, sinks=torch.randn(4).to(device))
    causal = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
    check_one(masks.causal(), causal, device, alibi_slopes=torch.rand(4).to(device) / 20)
    check_one(None, None, device, relative_bias=torch.randn(4, 1, 301).to(device), relative_origin=100)
    for shape in (LENGTH,), (2, 4, 1, LENGTH):
        check_one(masks.causal(), causal, device, bias=torch.randn(shape).to(device))
    with pytest.raises(ValueError, match=r"bias has shape \[512, 512\]"):
        check_one(None, None, device, bias=torch.randn(LENGTH, LENGTH).to(device))
    nothing = torch.zeros(LENGTH, LENGTH, dtype=torch.bool)
    check_one(masks.prefix(0), nothing, device)
    check_one(masks.prefix(3), nothing | (torch.arange(LENGTH) < 3), device)
    grid = masks.natten((16, 32), 5)
    check_one(grid, grid.to_dense(1, 1, LENGTH, LENGTH), device)
    for size in 1, 16:
        chosen = torch.randint(-2, LENGTH // size + 70, (2, 2, LENGTH, 9))
        visible = listed(chosen, (1, size), 4, LENGTH, LENGTH).tril()
        check_one(masks.causal(), visible, device, chosen, size)
    check_dropout(device)
    if has_models:
        check_model(device)
        if device == "cpu":
            check_relative_bias_model()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_agree_with_the_definition(tmp_path, device, ranks):
    if (device, ranks) == ("cuda", 4):
        pytest.skip("two processes show that a GPU can be shared")
    torch.multiprocessing.spawn(run_rank, (ranks, tmp_path / "store", device), ranks)


def test_work_is_balanced_and_counted_from_the_plan():
    for w in (w for w in (*plain("cpu", 0), *masked("cpu", 0)) if w.batch == 1 or w.flash in ({}, {"causal": True})):
        dealt, like = distributed.deal(w.mask(), w.length, 8), torch.empty(1, 1, w.length, 1)
        stats = anymask.plan(w.mask(), like, like).stats()
        assert dealt.imbalance <= 1.1 and dealt.work.sum() == stats.mixed + stats.full
        assert dealt.owners[0].bincount().unique().numel() == 1


def test_a_rank_is_sent_only_what_it_needs():
    assert distributed.deal(masks.chunked(1024), 8192, 8).share_sent == 0
    assert distributed.deal(None, 8192, 8).share_sent == 1
    window = distributed.deal(masks.sliding_window(128), 1 << 16, 8)
    assert window.share_sent == pytest.approx(7 * 128 / (7 << 16))


def test_a_length_that_cannot_be_shared_is_refused():
    with pytest.raises(ValueError, match="length is 1000"):
        distributed.deal(None, 1000, 2)
