"""PyTorch's transforms, tensor subclasses and modes."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import anymask
import oracle
from anymask import masks, token_drop
from anymask import scaled_dot_product_attention as sdpa


def draw(device, *shape):
    return [torch.randn(shape).to(device, torch.float32 if device == "cpu" else torch.float16) for _ in "qkv"]


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=0.02, rtol=0.02, check_dtype=False)


@pytest.mark.parametrize("budget", [0.1, 0.9])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_dropout_keeps_its_seed(device, budget, checkpointed):
    q, k, _ = draw(device, 1, 2, 64, 64)
    v = torch.eye(64).to(q).repeat(1, 2, 1, 1).requires_grad_()  # so the output is the weights that were kept
    attend = partial(sdpa, dropout_p=0.5)

    def twice(*qkv):
        return attend(*qkv), checkpoint(attend, *qkv, use_reentrant=False) if checkpointed else attend(*qkv)

    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        outs = torch.compile(twice, fullgraph=True)(q, k, v)
        d_out = torch.randn_like(v)
        (dv,) = torch.autograd.grad(outs, v, [d_out, d_out])
    assert not torch.equal(*outs)
    assert_close(dv, (outs[0] + outs[1]).float().mT @ d_out.float())


def test_compiled_token_dropping_keeps_its_seed():
    def dropped(x):
        return token_drop.gather(x, token_drop.sample(1, 2, 50, 9, device="cpu")[0]).square()

    x = torch.randn(2, 50, 4, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.01):
        out = torch.compile(dropped, fullgraph=True)(x)
        (dx,) = torch.autograd.grad(out.sum(), x)
    torch.testing.assert_close((dx * x).sum(), 2 * out.sum())


def test_a_given_dropout_seed(one):
    leaves = [x.requires_grad_() for x in one.qkv()]
    options = {"dropout_p": 0.3, "dropout_seed": one.ints(5), "deterministic": True, "backend": one.backend}
    out, lse = anymask.attention(*leaves, return_lse=True, **options)
    assert torch.equal(out, anymask.attention(*leaves, **options))
    apart = anymask.attention_backward(out.detach(), *leaves, out, lse, **options)
    torch.testing.assert_close(apart, torch.autograd.grad(out, leaves, out.detach()))


@pytest.mark.parametrize("bias, shift", [(causal_upper_left, 0), (causal_lower_right, 70)])
@pytest.mark.parametrize("call", [sdpa, anymask.attention])
def test_a_causal_bias(device, bias, shift, call):
    q, (_, k, v) = draw(device, 2, 2, 30, 16)[0], draw(device, 2, 2, 100, 16)
    visible = torch.ones(30, 100, dtype=torch.bool, device=device).tril(shift)
    oracle.check(lambda *qkv: call(*qkv, bias(30, 100)), q, k, v, visible)
    with pytest.raises(TypeError, match="bias is a CausalBias"):
        anymask.attention(q, k, v, bias=bias(30, 100))


def test_flops(device):
    qkv, gemm = [x.requires_grad_() for x in draw(device, 2, 4, 100, 64)], 2 * 2 * 4 * 100 * 100 * 64
    with FlopCounterMode(display=False) as counter:
        anymask.attention(*qkv).sum().backward()
    assert counter.get_total_flops() == 7 * gemm
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        anymask.paged_attention(*qkv, torch.arange(2, device=device)[:, None], torch.tensor([9, 9], device=device))
    assert counter.get_total_flops() == 2 * gemm


@pytest.mark.parametrize("mapped", ["qkv", "q", "kv", "qb", "qkvi", "i"])
@pytest.mark.parametrize("order", ["vmap(grad)", "grad(vmap)"])
def test_vmap_and_grad(device, mapped, order):
    """The letters are for q, k, v, a bias and document ids."""
    more = torch.randn(3, 4, 40, 40, device=device), torch.randint(2, (3, 2, 40), device=device).sort().values
    given = [
        x if name in mapped else x[0] for name, x in zip("qkvbi", (*draw(device, 3, 2, 4, 40, 16), *more), strict=True)
    ]
    axes = tuple(0 if name in mapped else None for name in "qkvbi")
    wanted = (0, 1, 2, 3) if "b" in mapped else (0, 1, 2)

    def fused(q, k, v, bias, ids):
        return anymask.attention(q, k, v, masks.documents(ids) if "i" in mapped else None, bias=bias)

    def unfused(q, k, v, bias, ids):
        visible = (ids[:, :, None] == ids[:, None])[:, None] if "i" in mapped else None
        return oracle.attend(q.float(), k.float(), v.float(), visible, bias=bias)[0]

    def gradients(f):
        if order == "vmap(grad)":
            return torch.vmap(torch.func.grad(lambda *x: f(*x).sin().sum(), wanted), axes)(*given)
        return torch.func.grad(lambda *x: torch.vmap(f, axes)(*x).sin().sum(), wanted)(*given)

    assert_close(gradients(fused), gradients(unfused))


def test_jacrev_of_a_merge_of_gathered_tokens():
    x, kept = torch.randn(1, 6, 4), torch.tensor([[0, 2, 5]])

    def merged(x):
        parts = [anymask.attention(x[None], y[None], y[None], return_lse=True) for y in (x, token_drop.gather(x, kept))]
        return anymask.merge(*zip(*parts, strict=True))[0]

    torch.testing.assert_close(torch.func.jacrev(merged)(x), torch.autograd.functional.jacobian(merged, x))


def test_export_with_a_dynamic_length(device):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            additive = torch.where(oracle.causal(q, k), 0.0, -torch.inf).to(q.dtype)
            return (sdpa(q, k, v, additive) + anymask.attention(q, k, v, masks.causal() | masks.prefix(1))) / 2

    length = {2: torch.export.Dim("length", min=2, max=4096)}
    program = torch.export.export(Layer(), tuple(draw(device, 2, 4, 70, 64)), dynamic_shapes=[length] * 3).module()
    for n in (9, 200):
        q, k, v = draw(device, 2, 4, n, 64)
        oracle.check(program, q, k, v, oracle.causal(q, k))


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
@pytest.mark.parametrize("mask", [masks.causal(), masks.from_function(lambda b, h, i, j: j <= i)], ids=str)
def test_selective_checkpointing(device, policy, mask):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    attend = partial(checkpoint, partial(anymask.attention, mask=mask), use_reentrant=False, context_fn=contexts)
    q, k, v = draw(device, 2, 2, 70, 16)
    oracle.check(attend, q, k, v, oracle.causal(q, k), backward=True)


def test_meta_tensors():
    q, k, v = (torch.empty(2, 4, 70, dim, device="meta", requires_grad=True) for dim in (64, 64, 32))
    ids = torch.empty(2, 70, dtype=torch.int64, device="meta")
    for mask in (None, masks.documents(ids), masks.from_function(lambda b, h, i, j: j <= i)):
        out = anymask.attention(q, k, v, anymask.plan(mask, q, k), dropout_p=0.1)
        assert [x.shape for x in (out, *torch.autograd.grad(out.sum(), (q, v)))] == [v.shape, q.shape, v.shape]
    with torch.no_grad():
        assert sdpa(q, k, v, q[..., :1]).is_meta and anymask.paged_attention(q, k, v, ids, ids[:, 0]).is_meta


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors(device, is_causal):
    rows, columns = (torch.tensor(x, device=device) for x in ([0, 5, 75, 76], [0, 9, 20, 90]))
    leaves = [x[:n].requires_grad_() for x, n in zip(draw(device, 90, 4, 16), (76, 90, 90), strict=True)]
    given = list(zip(leaves, (rows, columns, columns), strict=True))
    out = sdpa(*(torch.nested.nested_tensor_from_jagged(*x).transpose(1, 2) for x in given), is_causal=is_causal)
    parts = zip(*(x.float().transpose(0, 1).split(offsets.diff().tolist(), 1) for x, offsets in given), strict=True)
    exact = torch.cat([F.scaled_dot_product_attention(*qkv, is_causal=is_causal) for qkv in parts], 1)
    assert_close(*((x, *torch.autograd.grad(x.sin().sum(), leaves)) for x in (out.values(), exact)))


def test_a_scale_that_is_learned(device):
    q, k, v = draw(device, 1, 2, 70, 16)
    scale = torch.tensor(0.3, device=device, requires_grad=True)
    outs = anymask.attention(q, k, v, scale=scale), oracle.attend(q.float(), k.float(), v.float(), scale=scale)[0]
    assert_close(*((x, *torch.autograd.grad(x.sin().mean(), scale)) for x in outs))


def test_a_default_device_and_device_zero(cuda):
    with torch.device(cuda):
        assert anymask.distributed.deal(masks.causal(), 1024, 2).share_sent > 0
        assert masks.causal().plot(64, 64)._repr_png_() and masks.causal().to_dense(1, 1, 4, 4).is_cuda
        assert sdpa(*torch.ones(3, 1, 8, 8, device="cpu"), dropout_p=0.5).is_cpu
    assert masks.causal().to_dense(1, 1, 4, 4, device=0).is_cuda


def run_on_shards(rank, path):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for placement, kv_heads in ((Shard(0), 2), (Shard(1), 2), (Shard(1), 1), (Shard(1), 3), (Shard(2), 2)):
        shapes = (4, 6, 40, 8), (4, kv_heads, 40, 8), (4, kv_heads, 40, 8), (6, 40, 40), (6,)
        whole = [torch.randn(shape, requires_grad=True) for shape in shapes]
        placements = [placement] * 3 + [Replicate()] * 2
        shards = [
            distribute_tensor(x.detach(), mesh, [own]).requires_grad_()
            for x, own in zip(whole, placements, strict=True)
        ]
        mask = masks.documents(torch.randint(2, (4, 40))) | masks.from_function(lambda b, h, i, j: j < b + 2 * h)
        outs = [anymask.attention(*x[:3], mask, bias=x[3], sinks=x[4]) for x in (whole, shards)]
        assert outs[1].placements == (placement if placement != Shard(2) and kv_heads != 3 else Replicate(),)
        expected = outs[0], *torch.autograd.grad(outs[0].sin().sum(), whole)
        got = outs[1], *torch.autograd.grad(outs[1].full_tensor().sin().sum(), shards)
        torch.testing.assert_close([x.full_tensor() for x in got], list(expected), atol=1e-4, rtol=1e-4)
    ones = distribute_tensor(torch.ones(2, 1, 40, 8), mesh, [Shard(0)])
    assert not torch.equal(*sdpa(ones, ones, ones, dropout_p=0.5).full_tensor())
    compiled = torch.compile(partial(sdpa, is_causal=True), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(ones, ones, ones).full_tensor(), torch.ones(2, 1, 40, 8))
    dist.destroy_process_group()


def test_dtensors(tmp_path):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_on_shards, (tmp_path / "store",), 2)
