"""Masks whose grain is finer than a tile: skipped cells, grids read in patches, and dQ kept up by the kernel."""

import math

import pytest
import torch

import anymask
import oracle
from anymask import masks


def dense(t, mask, length, batch=1):
    return mask.to_dense(batch, 1, length, length, device=t.device)


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize("share", [0.15, 0.5])
def test_scattered_cells(t, dim, share):
    length = 11 * 64 - 9
    grid = (torch.rand(2, 2, 11, 11) < share).to(t.device)
    mask = masks.blocks(grid, 64) & ~masks.chunked(40)
    visible = mask.to_dense(2, 2, length, length, device=t.device)
    t.check(*t.qkv(2, 2, length, dim=dim), mask, visible, deterministic=share == 0.5)


def test_scattered_cells_with_options(one):
    grid = (torch.rand(9, 9) < 0.3).to(one.device)
    mask, slopes = masks.blocks(grid, 64), torch.rand(4, device=one.device) / 50
    bias = one.randn(4, 576, 576)
    one.check(*one.qkv(1, 4, 576), mask, dense(one, mask, 576), bias=bias, alibi_slopes=slopes, softcap=20.0)


def test_a_row_that_first_sees_a_key_in_a_late_step(t):
    q, k, v = t.qkv(1, 2, 640)
    mask = masks.dense((torch.rand(640, 640) < 0.002).to(t.device))
    t.check(q * 4, k, v, mask, dense(t, mask, 640))


@pytest.mark.parametrize("dim", [32, 64, 128])
def test_a_long_run_of_partial_tiles_whose_scores_keep_growing(gpu, dim):
    """Keys are visited from last to first, so P outgrows its range within the run, and hidden scores do more so."""
    q, k, v = gpu.qkv(1, 2, 200, 1500, dim)
    visible = torch.rand(200, 1500, device=gpu.device) < 0.5
    visible[:, 700:960], visible[:, 333] = True, False
    q[..., 0], k[..., 0], k[:, :, 333, 0] = 16, (1500 - torch.arange(1500, device=gpu.device)) // 400 * 32, 1000
    gpu.check(q, k, v, masks.dense(visible), visible, scale=0.125)


def test_short_rows_are_batch_invariant_on_request(t):
    q, k, v = t.qkv(2, 2, 100, 900)
    together = t.attention(q, k, v, kv_lengths=t.ints([300, 900]), batch_invariant=True)
    assert torch.equal(t.attention(q[:1], k[:1, :, :300], v[:1, :, :300], batch_invariant=True), together[:1])


GRIDS = [((24, 40), (3, 5)), ((8, 136), (2, 1)), ((3, 8, 72), (1, 2, 8)), ((2, 12, 80), (0, 4, 2))]


@pytest.mark.parametrize(("shape", "radius"), GRIDS)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_neighbourhood_is_the_same_in_patches(t, shape, radius, dim):
    length, mask = math.prod(shape), masks.neighborhood(shape, radius)
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in t.qkv(1, 2, length, dim=dim, kv_heads=1))
    visible = dense(t, mask, length)
    t.check(q, k, v, anymask.plan(mask, q, k), visible, sinks=torch.randn(2, device=t.device))
    _, lse = t.attention(q, k, v, mask, return_lse=True)
    torch.testing.assert_close(lse, oracle.attend(q.float(), k.float(), v.float(), visible)[1], atol=2e-3, rtol=1e-3)


def test_float8_reads_patches_too(hopper):
    mask = masks.neighborhood((8, 136), (2, 1))
    qkv = [x.to(torch.float8_e4m3fn) for x in hopper.qkv(1, 2, 1088, dim=128)]
    exact, _ = oracle.attend(*(x.float() for x in qkv), dense(hopper, mask, 1088))
    assert (hopper.attention(*qkv, mask) - exact).norm() < 0.01 * exact.norm()


def test_options_that_depend_on_position_keep_a_grid_in_its_order(one):
    mask = masks.neighborhood((8, 136), (2, 1))
    q, k, v = one.qkv(1, 2, 1088)
    plan, visible = anymask.plan(mask, q, k), dense(one, mask, 1088)
    one.check(q, k, v, plan, visible, bias=one.randn(1088, 1088))
    one.check(q, k, v, plan, visible, alibi_slopes=torch.rand(2, device=one.device) / 50)
    one.check(q, k, v, plan, visible, softcap=3.0)


@pytest.mark.parametrize("dim", [40, 128, 256])
@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients_of_many_heads_owe_nothing_to_stale_memory(gpu, dim, deterministic):
    batch, length = 32, 700
    lengths = torch.randint(0, length + 1, (batch,), device="cuda")
    mask = masks.causal() & masks.padding(lengths, lengths)
    qkv, visible = gpu.qkv(batch, 8, length, dim=dim, kv_heads=4), dense(gpu, mask, length, batch)

    def spoil_free_memory(_):
        torch.full((1 << 26,), torch.nan, device="cuda")

    def fused(*inputs):
        out = gpu.attention(*inputs, mask, deterministic=deterministic)
        out.register_hook(spoil_free_memory)
        return out

    oracle.check(fused, *qkv, visible, backward=True)
