import copy
import pickle

import pytest
import torch
from random_masks import RandomMasks
from torch.utils import _pytree

import anymask
from anymask import masks


@pytest.mark.parametrize("seed", range(8))
def test_random_expressions_match_their_definitions(device, seed):
    for trial in range(25):
        draw = RandomMasks(100 * seed + trial, device)
        q_len, kv_len = (draw.rng.choice([1, 63, 64, 130, 257]) for _ in range(2))
        mask, visible = draw.draw(q_len, kv_len, depth=3)
        assert torch.equal(mask.to_dense(2, 4, q_len, kv_len, device=device).cpu(), visible), f"{trial}: {mask}"


@pytest.mark.parametrize("shape, radius", [((200,), 3), ((12, 20), (1, 4)), ((5, 6, 7), (1, 0, 2))])
def test_neighborhood(device, shape, radius):
    places = torch.cartesian_prod(*map(torch.arange, shape)).view(-1, len(shape))
    visible = ((places[:, None] - places).abs() <= torch.tensor(radius)).all(-1)
    got = masks.neighborhood(shape, radius).to_dense(1, 1, len(places), len(places), device=device)
    assert torch.equal(got[0, 0].cpu(), visible)


def test_ids_are_compared_whole(device):
    ids = torch.tensor([5, 5 + 2**32, 5 + 2**32 - 1, 2**63 - 1, 2**32 - 1, 0, -1, -1], device=device)
    assert torch.equal(masks.documents(ids).to_dense(1, 1, 8, 8)[0, 0], torch.diag(ids >= 0))


def test_many_wide_rows(device):
    live = (torch.rand(9000, 44, device=device) < 0.5).repeat_interleave(100, 1)
    assert torch.equal(masks.keys(live).to_dense(9000, 1, 1, 4400)[:, 0, 0], live)


def test_long_chains(device):
    mask = masks.prefix(0)
    for n in range(0, 400, 2):
        mask = mask | (masks.prefix(n + 1) & ~masks.prefix(n))
    assert mask.to_dense(1, 1, 2, 400, device=device)[0, 0, 1].tolist() == [True, False] * 200


def test_a_function_may_index_tensors_and_heads(device):
    limits = torch.tensor([[3, 70], [0, 9]], device=device)
    mask = masks.from_function(lambda b, h, i, j: j < limits[b, h])
    assert torch.equal(mask.to_dense(2, 2, 5, 100).sum(-1)[..., 0], limits)


def test_a_function_within_segments_counts_from_their_starts(device):
    mask = masks.ragged(torch.tensor([0, 2, 5], device=device), each=masks.from_function(lambda b, h, i, j: j == 0))
    assert mask.to_dense(1, 1, 5, 5)[0, 0].int().argmax(-1).tolist() == [0, 0, 2, 2, 2]


def test_masks_travel():
    ids = torch.tensor([[0, 0, 1, 1, 1]])
    mask = (masks.causal() & masks.documents(ids) | masks.neighborhood((5,), 1)).select(torch.tensor([4, 0, 3]), 5)
    leaves, tree = _pytree.tree_flatten({"mask": mask})
    assert len(leaves) == 2 and leaves[0] is ids
    for moved in (
        pickle.loads(pickle.dumps(mask)),
        copy.deepcopy(mask),
        mask.to("cpu"),
        tree.unflatten(leaves)["mask"],
    ):
        assert torch.equal(moved.to_dense(1, 1, 3, 3), mask.to_dense(1, 1, 3, 3))


def test_a_stored_pickle_still_opens():
    stored = b"canymask\nMask\np0\n(Vany_of\ng0\n(Vsliding_window\nI4\ntRg0\n(Vcausal\nI1\ntRtR."
    mask = masks.sliding_window(4) | masks.causal("top_left")
    assert str(pickle.loads(stored)) == str(mask) and b"canymask\nMask\n" in pickle.dumps(mask, 0)


def test_masks_and_plans_move_to_a_gpu(cuda):
    mask = masks.causal() & masks.documents(torch.arange(300) // 70)
    q = torch.randn(1, 2, 300, 64).half()
    expected = anymask.attention(*[q.to(cuda)] * 3, mask.pin_memory().to(cuda, non_blocking=True))
    assert torch.equal(anymask.attention(*[q.to(cuda)] * 3, anymask.plan(mask, q, q).to(cuda)), expected)
    with pytest.raises(ValueError, match="ids is on device cpu"):
        anymask.attention(*[q.to(cuda)] * 3, mask)


def test_a_mask_prints_its_expression():
    mask = masks.causal() & (masks.prefix(4) | ~masks.documents(torch.zeros(2, 9, dtype=torch.int32)))
    assert str(mask) == "causal() & (prefix(4) | ~documents(int32[2, 9]))"


def test_bad_indices_on_a_gpu_see_nothing_or_are_clamped(cuda):
    kept = torch.tensor([0, -1, 2, 10**12], device=cuda)
    seen = (~masks.prefix(0)).select(kept, 3).to_dense(1, 1, 4, 4)[0, 0]
    assert seen.nonzero().tolist() == [[0, 0], [0, 2], [2, 0], [2, 2]]
    assert masks.ragged(torch.tensor([-5, 10**12], device=cuda), each=masks.causal()).to_dense(1, 1, 4, 4).sum() == 10
    assert masks.padding(torch.tensor([-3, 99], device=cuda)).to_dense(2, 1, 4, 4).sum((1, 2, 3)).tolist() == [0, 16]


def test_a_plan_from_shapes(device):
    mask, q, k = masks.documents(torch.arange(90, device=device) // 40), (2, 4, 70), torch.Size((2, 2, 90, 16))
    tensors = torch.empty(*q, 16, device=device), torch.empty(k, device=device)
    assert anymask.plan(mask, q, k).stats() == anymask.plan(mask, *tensors).stats()
    assert anymask.plan(masks.chunked(9), q, k, device=device).device == tensors[0].device
    assert anymask.plan(masks.chunked(9), q, tensors[1]).device == tensors[0].device


@pytest.mark.parametrize("q", [(70,), (1, 1, -1), (1, 1, 2.5), "shape"])
def test_a_bad_shape_for_a_plan_is_named(q):
    with pytest.raises((TypeError, ValueError), match="q is"):
        anymask.plan(masks.causal(), q, (1, 1, 70))
