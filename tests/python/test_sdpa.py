"""The stand-in for PyTorch's `scaled_dot_product_attention`."""

import random

import pytest
import torch
import torch.nn.functional as F

import anymask


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(shape).to(device, torch.float32 if device == "cpu" else torch.float16)


def assert_close(got, exact):
    tolerance = 1e-4 if got.device.type == "cpu" else 1e-2
    torch.testing.assert_close(got.double(), exact.double(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("seed", range(40))
def test_sdpa_agrees_with_pytorch(randn, seed):
    rng = random.Random(seed)
    leading = [rng.choice([1, 2, 4]) for _ in range(rng.randint(0, 3))]
    grouped = bool(leading) and leading[-1] == 4 and rng.random() < 0.5
    lengths = rng.choice([1, 70, 150]), rng.choice([5, 70, 130])

    def some(sizes):
        return [n if rng.random() < 0.7 else 1 for n in sizes]

    keys = [*some(leading[:-1]), 2] if grouped else some(leading)
    inputs = [randn(*leading, lengths[0], 16), randn(*keys, lengths[1], 16), randn(*keys, lengths[1], 24)]
    shape = some([*leading, *lengths])[rng.randint(0, len(leading)) :]
    visible, kind = randn(*shape) > -0.5, rng.choice(["none", "causal", "boolean", "hiding", "additive", "learned"])
    if kind in ("hiding", "additive", "learned"):
        inputs.append((randn(*shape) * (kind != "hiding")).where(visible, -torch.inf))

    def results(function, cast):
        given = [cast(x).detach().requires_grad_(n < 3 or kind == "learned") for n, x in enumerate(inputs)]
        options = {"is_causal": kind == "causal", "scale": 0.2, "enable_gqa": grouped}
        out = function(*given, *([visible] if kind == "boolean" else []), **options)
        return out, *torch.autograd.grad(out.square().sum() / 16, [x for x in given if x.requires_grad])

    ours, theirs = (
        results(anymask.scaled_dot_product_attention, lambda x: x),
        results(F.scaled_dot_product_attention, torch.Tensor.double),
    )
    for got, exact in zip(ours, theirs, strict=True):
        assert_close(got, exact)


@pytest.mark.parametrize("lowest", [False, True])
def test_an_additive_mask_skips_tiles(randn, lowest):
    """A tile that was computed would let its NaN through."""
    q, k, v = (randn(1, 2, 384, 16) for _ in range(3))
    v[:, :, 128:256] = torch.nan
    mask = torch.zeros_like(randn(384, 384))
    mask[:, 128:256] = torch.finfo(mask.dtype).min if lowest else -torch.inf
    assert torch.equal(*(anymask.scaled_dot_product_attention(q, k, v, m) for m in (mask, mask == 0)))


@pytest.mark.parametrize(
    "error, words, change",
    [
        (ValueError, "enable_gqa", {"key": torch.zeros(2, 5, 8), "value": torch.zeros(2, 5, 8)}),
        (ValueError, "attn_mask has shape", {"attn_mask": torch.zeros(3, 4)}),
        (TypeError, "attn_mask has type", {"attn_mask": torch.zeros(3, 5).long()}),
        (ValueError, "query has shape", {"query": torch.zeros(8)}),
    ],
)
def test_sdpa_names_bad_arguments(error, words, change):
    given = {"query": torch.zeros(4, 3, 8), "key": torch.zeros(4, 5, 8), "value": torch.zeros(4, 5, 8)}
    with pytest.raises(error, match=words):
        anymask.scaled_dot_product_attention(**given | change)
