import pytest
import torch

import anymask
from anymask import formats, masks


def up(x, multiple):
    return -(-x // multiple) * multiple


def place(name, b, r, c, q_lengths, kv_lengths, side, warps):
    """The word and bit of a pair, as docs/formats.md gives them."""
    if name == "flashinfer":
        n = r * kv_lengths[b] + c
        return sum(up(x * y, 8) // 8 for x, y in zip(q_lengths[:b], kv_lengths[:b], strict=True)) + n // 8, n % 8
    if name == "trtllm":
        row = sum(up(x, 128) for x in q_lengths[:b]) + r
        word = 128 * (row // 64 * (up(max(kv_lengths), 256) // 64) + c // 64) + 32 * (r // 16 % 4) + 4 * (r % 8)
        return word + c % 8 // 2, 4 * (c // 8 % 8) + 2 * (r // 8 % 2) + c % 2
    m, n = warps
    word = (b * side // (16 * m) + r // (16 * m)) * 32 * m * n + 32 * (r // 16 % m + m * (c // 16 % n))
    bit = 8 * (c // (16 * n)) + 4 * (c // 8 % 2)
    if name == "fmha_v1":
        return word + 4 * (r % 8) + c % 8 // 2, bit + 2 * (r // 8 % 2) + c % 2
    return word + 16 * (r // 8 % 2) + 8 * (c // 4 % 2) + r % 8, bit + c % 4


LAYOUTS = [("fmha_v1", 128, (2, 2)), ("fmha_v1", 384, (1, 8)), ("fmha_v1_volta", 96, (2, 2)),
           ("fmha_v1_volta", 256, (1, 4)), ("trtllm", 300, None), ("flashinfer", 131, None)]  # fmt: skip


@pytest.mark.parametrize("name, side, warps", LAYOUTS)
def test_both_ways_against_the_formulas(device, name, side, warps):
    q_lengths, kv_lengths = [side // 3, 0, side], [side, 5, side - 7]
    layout = {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "warps": warps}
    visible = torch.rand(3, side, side) < 0.5
    words = formats.pack(visible.to(device), name, **layout)
    expected, inside = torch.zeros(len(words), dtype=torch.int64), torch.zeros_like(visible)
    for b in range(3):
        inside[b, : q_lengths[b], : kv_lengths[b]] = True
        word, bit = place(name, b, *(visible & inside)[b].nonzero().T, q_lengths, kv_lengths, side, warps)
        expected.index_add_(0, word, 1 << bit)
    assert torch.equal(words.cpu(), expected.to(words.dtype))

    padding_bits = ~formats.pack(inside.to(device), name, **layout)
    mask = masks.packed(words | padding_bits, name, **layout)
    assert torch.equal(mask.to_dense(3, 1, side, side)[:, 0].cpu(), visible & inside)


def test_published_examples():
    visible = torch.zeros(2, 200, 300, dtype=torch.bool)
    visible[1, 199, 257] = True
    words = formats.pack(visible, "trtllm", q_lengths=[100, 200])
    assert len(words) == 6144 and words.nonzero().item() == 5660 and words[5660] == 2


def test_empty_tiles_are_skipped(one):
    q, k, v = one.qkv(1, 2, 512)
    visible = masks.chunked(128).to_dense(1, 1, 512, 512, device=one.device)
    mask = masks.packed(formats.pack(visible[0], "trtllm"), "trtllm", q_lengths=[512], kv_lengths=[512])
    assert anymask.plan(mask, q, k).stats()[:3] == (48, 0, 16)
    one.check(q, k, v, mask & masks.causal(), visible.tril())


@pytest.mark.parametrize("name, side, warps", LAYOUTS)
def test_a_wrong_size_is_refused_with_the_right_one(device, name, side, warps):
    layout = {"q_lengths": [side] * 2, "kv_lengths": [side] * 2, "warps": warps}
    words = formats.pack(torch.ones(2, side, side, dtype=torch.bool, device=device), name, **layout)
    for wrong in (words[:-1], torch.cat([words, words[:1]])):
        with pytest.raises(ValueError, match=f"takes {len(words)} "):
            masks.packed(wrong, name, **layout)


def test_lengths_edited_past_the_words_hide_their_entry(device):
    lengths = torch.tensor([8, 8], device=device)
    words = torch.full((16,), 255, dtype=torch.uint8, device=device)
    mask = masks.packed(words, "flashinfer", q_lengths=lengths, kv_lengths=lengths)
    lengths[1] = 20
    assert mask.to_dense(2, 1, 20, 20).sum((1, 2, 3)).tolist() == [64, 0]


@pytest.mark.parametrize("words, arguments", [
    ("format is 'onnx'", ("onnx", None, None)), ("warps must be given", ("fmha_v1", None, None)),
    ("warps has no meaning", ("trtllm", None, (2, 2))), ("multiple of 48", ("fmha_v1", None, (3, 1))),
    ("reach 65", ("flashinfer", [65], None)), ("negative", ("flashinfer", [-1], None)),
])  # fmt: skip
def test_bad_layouts(words, arguments):
    name, q_lengths, warps = arguments
    with pytest.raises(ValueError, match=words):
        formats.pack(torch.ones(1, 64, 64, dtype=torch.bool), name, q_lengths=q_lengths, warps=warps)


@pytest.mark.parametrize("columns", [200, 300, 600])
def test_trtllm_rows_are_as_wide_as_the_tensor(device, columns):
    """Words with the narrowest rows, which 0.1.0 always packed, read as the wider ones do."""
    lengths = {"q_lengths": [100, 200], "kv_lengths": [150, 200]}
    visible = torch.zeros(2, 200, columns, dtype=torch.bool, device=device)
    visible[1, 199, 1] = True
    words, width = formats.pack(visible, "trtllm", **lengths), up(columns, 256)
    assert len(words) == 384 * width // 32 and words.nonzero().item() == 10 * width + 28
    assert torch.equal(masks.packed(words, "trtllm", **lengths).to_dense(2, 1, 200, columns)[:, 0], visible)
