import pytest
import torch
from random_masks import RandomMasks

import anymask
from anymask import masks


def explain(t, *arguments, **options):
    return anymask.explain(*arguments, backend=t.backend, **options)


@pytest.mark.parametrize("seed", range(6))
def test_counts_are_those_of_the_dense_mask(one, seed):
    mask, visible = RandomMasks(seed, one.device).draw(257, 300)
    in_tiles = ~~mask if "indices" in str(mask) else mask
    report = explain(one, *one.qkv(2, 4, 257, 300, dim=128, kv_heads=2), in_tiles)
    rows = 64 if one.backend == "cpu" or "fine" in report.variant else 128
    padded = torch.nn.functional.pad(visible, (0, 20, 0, -257 % rows))
    visited = padded.unflatten(3, (-1, 64)).unflatten(2, (-1, rows)).any(5).any(3)
    if one.backend != "generic":  # whose tiles have the rows of several heads
        assert (report.tiles_visited, report.tiles) == (visited.sum() * rows // 64, visited.numel() * rows // 64)
    assert report.visible_share * report.tiles_visited * 64 * 64 == pytest.approx(int(visible.sum()))


def test_it_prints_every_field_and_takes_a_plan(one):
    q, k, v = one.qkv(q_len=1024)
    mask = masks.causal() & masks.documents(torch.arange(1024, device=one.device) // 300)
    plan = anymask.plan(mask, q, k)
    of_mask, of_plan = explain(one, q, k, v, mask), explain(one, q, k, v, plan)
    assert of_mask.backend == one.backend and of_mask.plan_bytes == of_plan.plan_bytes == plan.nbytes
    assert "plan it once" in str(of_mask) and "plan it once" not in str(of_plan)
    for field in (of_mask.backend, of_mask.variant, of_mask.backward_variant, of_mask.tiles_visited, plan.nbytes):
        assert str(field) in str(of_mask)


def test_it_names_the_decode_kernel_for_few_queries(one):
    if one.backend == "generic":
        pytest.skip("it has one kernel for all")
    report = explain(one, *one.qkv(q_len=1, kv_len=1024), masks.sliding_window(64))
    assert "decode" in report.variant and (report.tiles_visited, report.visible_share) == (8, 1)


def test_it_draws_no_random_numbers(one):
    qkv = one.qkv()
    torch.manual_seed(1)
    expected = torch.rand(3, device=one.device)
    torch.manual_seed(1)
    explain(one, *qkv, dropout_p=0.5)
    assert torch.equal(torch.rand(3, device=one.device), expected)


def test_no_pairs_need_no_kernel(one):
    report = explain(one, *one.qkv(kv_len=0))
    assert (report.variant, report.tiles_visited) == ("", 0)


def test_it_refuses_what_attention_does(cpu):
    with pytest.raises(ValueError, match="softcap"):
        anymask.explain(*cpu.qkv(), softcap=-1.0)


def test_autocast_counts_as_a_copy(cpu):
    q, k, v = cpu.qkv()
    with torch.autocast("cpu"):
        assert anymask.explain(q.bfloat16(), k, v).copied == ["k", "v"]


def test_it_says_why_a_gpu_call_is_slow(gpu):
    q, k, v = gpu.qkv(q_len=1024, dim=80)
    report = explain(gpu, q, k.mT.contiguous().mT, v, softcap=5.0, dropout_p=0.1)
    assert report.copied == ["k"] and "d128_score_mod" in report.variant
    assert all(words in str(report) for words in ("k's rows", "mixture", "padded to 128"))
    assert ("Leave backend out" in str(report)) == (gpu.backend != anymask.explain(q, k, v).backend)


def test_float8_copies(hopper):
    qkv = [x.to(torch.float8_e4m3fn) for x in hopper.qkv()]
    assert (anymask.explain(*qkv).copied, anymask.explain(*qkv, softcap=5.0).copied) == (["v"], ["q", "k", "v"])
