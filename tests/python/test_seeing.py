import struct
import zlib

import pytest
import torch
from random_masks import RandomMasks

import anymask
from anymask import masks


@pytest.mark.parametrize("seed", range(12))
def test_stats_and_pictures_count_the_pairs(device, seed):
    mask, visible = RandomMasks(seed, device).draw(192, 320)
    whole = mask & masks.dense(torch.ones(2, 4, 1, 1, dtype=torch.bool, device=device))
    stats = anymask.plan(whole, *(torch.empty(2, h, n, 1, device=device) for h, n in ((4, 192), (2, 320)))).stats()
    tiles = visible.reshape(2, 4, 3, 64, 5, 64).sum((3, 5))
    assert (stats.empty, stats.full, stats.visible_pairs) == ((tiles == 0).sum(), (tiles == 4096).sum(), visible.sum())
    assert stats.visible_share == pytest.approx(tiles[tiles > 0].double().mean().nan_to_num(4096).item() / 4096)
    expected = visible[1, 3].reshape(48, 4, 80, 4).float().mean((1, 3))
    torch.testing.assert_close(whole.plot(192, 320, batch=1, head=3, size=80).density, expected)


def test_show(capsys):
    masks.causal().show(3, 4)
    assert capsys.readouterr().out.splitlines() == [
        "causal(): 3 queries down, 4 keys across",
        "████····",
        "██████··",
        "████████",
    ]


def test_a_million_tokens(device):
    n = 1 << 20
    ids = torch.arange(n, device=device, dtype=torch.int32) // (n // 4)
    density = (masks.sliding_window(5) | (masks.causal() & masks.documents(ids))).plot(n, n, size=8).density
    assert density[1, 0] == 1 and density[3, 0] == 0 and 0 < density[2, 1] < 1e-8


def test_a_long_function_is_drawn_from_samples():
    density = masks.from_function(lambda b, h, i, j: j <= i).plot(1 << 17, 1 << 17, size=8).density
    torch.testing.assert_close(density, torch.ones(8, 8).tril() - torch.eye(8) / 2, atol=0.01, rtol=0)


def test_pictures_are_png_files(tmp_path):
    masks.causal().plot(256, 512).save(tmp_path / "mask.png")
    data = (tmp_path / "mask.png").read_bytes()
    pixels = zlib.decompress(data[data.index(b"IDAT") + 4 :])
    assert struct.unpack(">2I", data[16:24]) == (512, 256) and list(pixels[257:259]) == [15, 0]


def test_a_notebook_finds_lengths_that_fit():
    ids, visible = torch.zeros(2, 300, dtype=torch.int64), torch.ones(300, 700, dtype=torch.bool)
    for mask, size in ((masks.causal() & masks.documents(ids), (256, 256)), (masks.dense(visible), (256, 110))):
        assert struct.unpack(">2I", mask._repr_png_()[16:24]) == size
