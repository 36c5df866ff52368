import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anymask
from anymask import masks, token_drop
from anymask.token_drop import KeepSchedule, RandomTokenDrop


@pytest.mark.parametrize("length, keep", [(0, 0), (1, 1), (7, 0), (7, 7), (5000, 1), (5000, 4999), (100_003, 40_000)])
def test_samples_are_ascending_subsets(device, length, keep):
    kept = token_drop.sample(2, 3, length, keep, device=device)
    assert kept.shape == (2, 3, keep) and (kept.diff() > 0).all() and ((kept >= 0) & (kept < length)).all()


def test_every_subset_is_equally_likely(device):
    subsets = (1 << token_drop.sample(100, 200, 6, 3, device=device)).sum(-1).flatten().unique(return_counts=True)[1]
    assert len(subsets) == 20 and (subsets - 1000).square().sum() / 1000 < 45  # chi-squared, 19 degrees


def test_a_generator_gives_the_same_tokens_on_any_device(device):
    both = [
        token_drop.sample(2, 2, 999, 400, device=d, generator=torch.Generator().manual_seed(1)) for d in ("cpu", device)
    ]
    assert torch.equal(both[0], both[1].cpu())


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex64])
@pytest.mark.parametrize("width", [1, 37, 1030])
def test_gather_and_scatter_move_rows_of_any_layout(device, dtype, width):
    room = torch.randint(0, 2, (3, 20, 2 * width + 3), device=device).mul(7).to(dtype)
    kept, entry = token_drop.sample(1, 3, 20, 9, device=device)[0].flip(1), torch.arange(3, device=device)[:, None]
    for x in (room[..., :width], room[..., 3 : 3 + width], room[..., : 2 * width : 2]):
        assert torch.equal(token_drop.gather(x, kept), x[entry, kept])
        assert torch.equal(
            token_drop.gather(x.transpose(0, 1), kept.int(), batch_first=False), x[entry, kept].transpose(0, 1)
        )
        assert torch.equal(token_drop.scatter(x, x[:, :9], kept), x.index_put((entry, kept), x[:, :9]))


def test_gradients_are_true_with_repeats(device):
    x, part = (torch.randn(2, n, 3, 2, dtype=torch.double, device=device, requires_grad=True) for n in (6, 5))
    kept = torch.tensor([[4, 1, 4, 4, 0], [0, 1, 2, 3, 5]], device=device)
    assert torch.equal(token_drop.scatter(x, part, kept)[0, 4], part[0, 3])
    assert torch.autograd.gradcheck(lambda x: token_drop.gather(x, kept), x, nondet_tol=1e-12)
    assert torch.autograd.gradcheck(lambda x, part: token_drop.scatter(x, part, kept), (x, part))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.int64])
@pytest.mark.parametrize("keep", [0, 33, 601])
def test_dense_slices(device, dtype, keep):
    for mask in (
        torch.randint(0, 2, (2, 2, 700, 700), device=device).to(dtype),
        torch.randint(0, 2, (1, 1, 700, 700), device=device).to(dtype).mT,
    ):
        kept = token_drop.sample(3, 2, 700, keep, device=device)
        expected = [[mask[b % len(mask)][:, rows][:, :, rows] for b, rows in enumerate(layer)] for layer in kept]
        assert torch.equal(token_drop.slice_mask(mask, kept), torch.stack(list(map(torch.stack, expected))))
        assert torch.equal(token_drop.crop_mask(mask, keep), mask[..., :keep, :keep])


def test_slices_past_32_bits(cuda):
    mask = torch.randint(0, 2, (1, 1, 20000, 20000), device=cuda, dtype=torch.bool)
    kept = token_drop.sample(17, 1, 20000, 16384, device=cuda)
    slices = token_drop.slice_mask(mask, kept)
    assert slices.numel() > 1 << 32
    for layer in (8, 16):
        assert torch.equal(slices[layer, 0, 0], mask[0, 0][kept[layer, 0]][:, kept[layer, 0]])


def test_indices_out_of_range(device):
    x, kept = torch.ones(1, 4, 8, device=device), torch.tensor([[1, 4, -1]], device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match="kept holds 4"):
            token_drop.gather(x, kept)
    else:
        assert token_drop.gather(x, kept)[0, :, 0].tolist() == [1, 0, 0]
        assert token_drop.scatter(x, 2 * x[:, :3], kept)[0, :, 0].tolist() == [1, 2, 1, 1]


def test_selecting_from_a_function_evaluates_only_the_kept_pairs(device):
    kept = token_drop.sample(1, 2, 1 << 20, 50, device=device)[0]
    mask = masks.from_function(lambda b, h, i, j: (i - j) % 3 == b).select(kept, 1 << 20)
    expected = (kept[:, :, None] - kept[:, None]) % 3 == torch.arange(2, device=device)[:, None, None]
    assert torch.equal(mask.to_dense(2, 1, 50, 50)[:, 0], expected)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x, mask=None, position_ids=None, position_embeddings=None):
        self.seen = mask, position_ids, position_embeddings
        heads = self.mix(x)[:, None]
        return x + self.gain * anymask.attention(heads, heads, heads, mask)[:, 0], "extra"


@pytest.mark.parametrize("batched", [True, False])
def test_the_layer_gets_its_tokens_with_their_mask_positions_and_tables(batched):
    layer, x, ids = Layer(), torch.randn(2, 100, 8), torch.arange(100) // 30
    positions, table = torch.arange(100)[None], torch.randn(1, 100, 4)
    mask = masks.sliding_window(20) & masks.documents(ids)
    given = (positions, table) if batched else (positions[0], table[0])
    out, extra = RandomTokenDrop(layer, 40)(x, mask, given[0], position_embeddings=(given[1], -given[1]))
    narrowed, kept, (cos, sin) = layer.seen
    assert (
        extra == "extra"
        and kept.dim() == given[0].dim()
        and torch.equal(cos, table[0][kept])
        and torch.equal(sin, -cos)
    )
    kept = kept.expand(2, 40)
    visible = token_drop.slice_mask(mask.to_dense(1, 1, 100, 100), kept[None])[0]
    assert torch.equal(narrowed.to_dense(2, 1, 40, 40), visible) and torch.equal(kept[0], kept[1]) != batched
    assert torch.equal(out, token_drop.scatter(x, layer(token_drop.gather(x, kept), visible)[0], kept))


def test_pytorchs_own_layer_with_dense_masks():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
    x, hidden = torch.randn(30, 2, 8), ~masks.sliding_window(5).to_dense(1, 1, 30, 30)[0, 0]
    out = RandomTokenDrop(layer, 12, batch_first=False)(
        x, hidden, src_key_padding_mask=torch.zeros(2, 30, dtype=torch.bool)
    )
    kept = (out != x).any(-1)[:, 0].nonzero()[:, 0]
    assert len(kept) == 12
    torch.testing.assert_close(out[kept], layer(x[kept], hidden[kept][:, kept]))


def test_wrapping_changes_no_names_and_nothing_in_eval_mode():
    plain = nn.ModuleList([Layer(), Layer()])
    wrapped = copy.deepcopy(nn.ModuleList([RandomTokenDrop(Layer(), 5), RandomTokenDrop(Layer(), 5)]))
    assert list(wrapped.state_dict()) == list(plain.state_dict())
    assert [name for name, _ in wrapped.named_parameters()] == [name for name, _ in plain.named_parameters()]
    wrapped.load_state_dict(plain.state_dict())
    x = torch.randn(1, 20, 8)
    assert torch.equal(wrapped.eval()[1](x)[0], plain[1](x)[0]) and not wrapped[1].mix.training


def test_recomputing_and_compiling_pick_the_same_tokens():
    layer = RandomTokenDrop(Layer(), 30)

    def gradient(call):
        torch.manual_seed(3)
        x = torch.randn(2, 70, 8, requires_grad=True)
        return torch.autograd.grad(call(x, masks.causal())[0].square().sum(), x)[0]

    expected = gradient(layer)
    assert torch.equal(gradient(lambda *given: checkpoint(layer, *given, use_reentrant=False)), expected)
    torch.testing.assert_close(gradient(torch.compile(layer, fullgraph=True, backend="aot_eager")), expected)


def test_the_schedule_grows_in_multiples_and_resumes():
    schedule, lengths = KeepSchedule(100, 300, steps=5, multiple=64), []
    for _ in range(7):
        lengths.append(schedule.keep)
        schedule.step()
    assert lengths == [100, 128, 128, 192, 256, 300, 300]
    schedule.load_state_dict({"start": 100, "end": 300, "steps": 5, "multiple": 64, "done": 3})
    assert schedule.keep == 192 and schedule.state_dict()["done"] == 3
    with pytest.raises(ValueError, match="end is 50"):
        KeepSchedule(100, 50, 5)
