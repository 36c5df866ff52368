"""8-bit inputs and caches. The reference is float64 on the values that the stored ones stand for."""

import pytest
import torch
from paged import Paged
from random_masks import RandomMasks

import anymask
import oracle
from anymask import masks

E4M3 = torch.float8_e4m3fn


def assert_near(got, exact, error=0.01):
    assert got.isfinite().all() and (got.double() - exact).norm() <= error * exact.norm()


def check(t, q, k, v, mask, visible, scales=None, **options):
    stored = [x.to(E4M3) for x in (q, k, v)]
    scales = torch.rand(3, *k.shape[:2], device="cuda") + 0.5 if scales is None else scales
    real = [
        x.double() * s.repeat_interleave(x.shape[1] // s.shape[1], 1)[..., None, None]
        for x, s in zip(stored, scales, strict=True)
    ]
    out = t.attention(*stored, mask, **dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True)), **options)
    assert out.dtype == torch.bfloat16
    assert_near(out, oracle.attend(*real, visible, **options)[0])


@pytest.mark.parametrize("q_len", [3, 300])
@pytest.mark.parametrize("seed, dims", list(enumerate([(64, 64), (128, 128), (24, 40), (192, 128), (256, 256)])))
def test_any_mask_and_head_dim(hopper, seed, dims, q_len):
    mask, visible = RandomMasks(seed, "cuda").draw(q_len, 700)
    check(hopper, *hopper.qkv(2, 4, q_len, 700, dims[0], 2, dims[1]), mask, visible.cuda())


@pytest.mark.parametrize("q_len", [3, 300])
def test_options_and_scales_of_any_sign(hopper, q_len):
    q, k, v = hopper.qkv(2, 4, q_len, 700, 128, 2)
    scales = torch.tensor([[[1, -1], [0, 2]], [[1, 1], [1, -0.5]], [[-2, 1], [1, 0]]], device="cuda")
    for options in {}, {"softcap": 3.0, "sinks": hopper.randn(4)}:
        check(hopper, q, k, v, masks.causal(), oracle.causal(q, k), scales, **options)


@pytest.mark.parametrize("q_len", [1, 128])
def test_accuracy_holds_at_128k_keys(hopper, q_len):
    """Values with a mean show an accumulator that drops small terms."""
    q, k, v = hopper.qkv(1, 2, q_len, 1 << 17, 128)
    for values in v, v + 2:
        check(hopper, q, k, values, None, None)


@pytest.mark.parametrize("dim, page_size, size", [(64, 16, 1), (128, 16, 1), (128, 5, 100), (256, 64, 1), (576, 64, 1)])
def test_cache_under_16_bit_queries(hopper, dim, page_size, size):
    paged = Paged(hopper, [1, 5, 12, 70], [3000, 700, 12, 200], page_size, dim=dim)
    size = size**4 if hopper.dtype == torch.bfloat16 else size  # past the range of float16
    k_cache = paged.k_cache.to(E4M3)
    v_cache = k_cache[..., :512] if dim == 576 else paged.v_cache.to(E4M3)
    k_scale, v_scale = torch.rand(2, 4, 2, device="cuda") + 0.5
    given = {"q": paged.q * size, "k_cache": k_cache, "v_cache": v_cache, "k_scale": k_scale / size, "v_scale": v_scale}
    out = paged.attend(masks.causal(), **given)
    paged.k_cache, paged.v_cache = k_cache.double(), v_cache.double()
    for b in range(4):
        q, (k, v) = paged.rows(given["q"], b).double() / size, paged.keys_and_values(b)
        exact = oracle.attend(q, k * k_scale[b, :, None, None], v * v_scale[b, :, None, None], oracle.causal(q, k))[0]
        assert_near(paged.rows(out, b), exact)


@pytest.mark.parametrize("seed, dims", list(enumerate([(64, 64), (128, 128), (24, 40), (192, 128), (256, 256)])))
def test_probabilities_in_8_bits(hopper, seed, dims):
    stored = [x.to(E4M3) for x in hopper.qkv(2, 4, 300, 700, dims[0], 2, dims[1])]
    mask, visible = RandomMasks(seed, "cuda").draw(300, 700)
    out = hopper.attention(*stored, mask, fp8_probs=True, v_scale=torch.tensor(3.0, device="cuda"))
    assert_near(out, 3 * oracle.attend(*(x.double() for x in stored), visible.cuda())[0], 0.04)


@pytest.mark.parametrize("fp8_probs", [False, True])
@pytest.mark.parametrize("heads, tokens, page_size", [(16, 1, 64), (128, 2, 64), (24, 3, 5)])
def test_latent_attention_with_8_bit_queries(hopper, heads, tokens, page_size, fp8_probs):
    paged = Paged(hopper, tokens, [2200, 3, 130], page_size, heads, 1, 576)
    q, cache = paged.q.to(E4M3), paged.k_cache.to(E4M3)
    out = paged.attend(masks.causal(), q=q, k_cache=cache, v_cache=cache[..., :512], fp8_probs=fp8_probs)
    paged.k_cache = cache.double()
    paged.v_cache = paged.k_cache[..., :512]
    for b in range(3):
        own, (k, v) = q[b, None].double(), paged.keys_and_values(b)
        assert_near(out[b, None], oracle.attend(own, k, v, oracle.causal(own, k))[0], 0.04 if fp8_probs else 0.01)


def test_only_hopper_takes_8_bits_and_only_forward():
    x = torch.zeros(1, 1, 4, 16).to(E4M3)
    with pytest.raises(TypeError, match="only backend 'hopper'"):
        anymask.attention(x, x, x)
    with pytest.raises(TypeError, match="k has type float32"):
        anymask.attention(x, x.float(), x)
    with pytest.raises(TypeError, match="no gradients"):
        anymask.attention(x.requires_grad_(), x, x)
