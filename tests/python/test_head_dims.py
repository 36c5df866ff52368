"""The head dims of real models, which have kernels of their own on Hopper; and the plain kernel, which takes all."""

import pytest
import torch

import anymask
import oracle
from anymask import masks

DIMS = [(32, 32), (40, 40), (72, 72), (96, 96), (80, 48), (192, 128), (160, 96), (320, 320), (512, 512), (576, 512)]


@pytest.mark.parametrize("dim, value_dim", DIMS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_size_forward_and_backward(t, dim, value_dim, deterministic):
    q, k, v = t.qkv(1, 4, 330, 700, dim, 2, value_dim)
    mask = masks.causal() & ~masks.window(300, 0) | masks.sliding_window(90) if deterministic else masks.causal()
    t.check(q, k, v, mask, mask.to_dense(1, 1, 330, 700, device=t.device), deterministic)


@pytest.mark.parametrize("dim, value_dim", [(32, 32), (96, 96), (192, 128)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_huge_lse_moves_to_a_kernel_of_another_size(gpu, dim, value_dim, deterministic):
    q, k, v = gpu.qkv(1, 2, 200, 600, dim, None, value_dim)
    q[..., 0], k[..., 0] = 128, 128  # their product fits float16, as plain attention needs
    gpu.check(q, k, v, deterministic=deterministic, scale=0.5)


@pytest.mark.parametrize("dim, kv_len", [(32, 49), (80, 77), (128, 128)])
@pytest.mark.parametrize("kind", ["none", "causal", "padding", "documents"])
def test_one_cta_has_all_the_keys(gpu, dim, kv_len, kind):
    """It writes dQ with no accumulator, so the queries that see nothing must still get zeros."""
    q, k, v = gpu.qkv(3, 4, 2100, kv_len, dim, 2)
    ids, kv_ids = (torch.arange(n, device=gpu.device) // size for n, size in ((2100, 300), (kv_len, 20)))
    mask = {
        "none": masks.prefix(kv_len),
        "causal": masks.causal(),
        "padding": masks.padding(gpu.ints([kv_len, 0, 30]), gpu.ints([2100, 500, 70])),
        "documents": masks.documents(ids, kv_ids),
    }[kind]
    gpu.check(q, k, v, mask, mask.to_dense(3, 1, 2100, kv_len, device=gpu.device), deterministic=dim == 80)


@pytest.mark.parametrize("dim", [64, 320])
def test_key_weights(one, dim):
    q, k, v = one.qkv(2, 4, 150, 200, dim, 2)
    _, lse = one.attention(q, k, v, masks.causal(), return_lse=True)
    identity = torch.eye(200, dtype=torch.double, device=one.device).expand(2, 2, 200, 200)
    exact = oracle.attend(q.double(), k.double(), identity, oracle.causal(q, k))[0].sum(2)
    got = anymask.key_weights(q, k, lse, masks.causal(), backend=one.backend)
    torch.testing.assert_close(got.double(), exact, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("gpu_like", ["", "sm_75"])
def test_the_plain_kernel_takes_what_no_other_does(cuda, monkeypatch, dtype, gpu_like):
    monkeypatch.setenv("ANYMASK_PORTABLE_AS", gpu_like)
    q, k, v = (torch.randn(2, 2, n, 200, device=cuda, dtype=dtype) for n in (150, 333, 333))
    backend = None if dtype is torch.float32 else "generic"
    assert anymask.explain(q, k, v, backend=backend).variant == "generic_forward_fma_float32"

    def fused(*qkv):
        return anymask.attention(*qkv, masks.causal(), backend=backend)

    oracle.check(fused, q, k, v, oracle.causal(q, k), backward=True)


def test_tensor_cores_only_where_pytorch_allows_tf32(cuda):
    q, k, v = (torch.randn(1, 2, 300, 64, device=cuda, requires_grad=True) for _ in range(3))

    def results():
        out = anymask.attention(q, k, v, masks.causal())
        return torch.stack([out, *torch.autograd.grad(out, (q, k, v), out.detach())])

    exact = results()
    torch.set_float32_matmul_precision("high")
    try:
        assert anymask.explain(q, k, v).variant == "generic_forward_tf32_float32"
        assert 1e-5 < (results() - exact).norm() / exact.norm() < 2e-3
    finally:
        torch.set_float32_matmul_precision("highest")
