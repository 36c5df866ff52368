"""Models from diffusers under `anymask.diffusers.use`, against the same weights with their own attention."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import anymask
from anymask import masks

diffusers = pytest.importorskip("diffusers")

GRID = (3, 4, 5)
NEAR = masks.neighborhood(GRID, 1)


class Pair:
    def __init__(self, model, device):
        self.device, self.dtype = device, torch.float32 if device == "cpu" else torch.float16
        self.stock = model.to(device, self.dtype).eval()
        self.ours = copy.deepcopy(self.stock)

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def give_stock(self, suffix, mask, length):
        visible = mask.to_dense(1, 1, length, length, device=self.device)
        for name, module in self.stock.named_modules():
            if name.endswith(suffix):
                module.register_forward_pre_hook(lambda _, args: (*args[:2], visible, *args[3:]))

    def check(self, run, run_stock=None):
        """The output, and the gradients of the weights."""
        results = []
        for model, own in (self.ours, run), (self.stock, run_stock or run):
            with sdpa_kernel(SDPBackend.MATH):  # a fused one gives NaN gradients under some of these masks
                out = own(model).sample
                gradients = torch.autograd.grad(out.float().square().sum(), list(model.parameters()), allow_unused=True)
            results.append((out, torch.cat([x.flatten() for x in gradients if x is not None])))
        for got, expected in zip(*results, strict=True):
            assert (got - expected).float().norm() <= (1e-4 if self.device == "cpu" else 2e-2) * expected.float().norm()


@pytest.fixture
def calls(monkeypatch):
    """The mask of each attention that anymask runs."""
    seen, attend = [], anymask.diffusers.masked_sdpa
    monkeypatch.setattr(
        anymask.diffusers, "masked_sdpa", lambda *args, **kw: seen.append(args[0]) or attend(*args, **kw)
    )
    return seen


def wan(device):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "text_dim": 24, "freq_dim": 16, "ffn_dim": 48}
    pair = Pair(diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=2, **sizes), device)
    # There are as many tokens of text as of video, so lengths alone do not tell cross-attention.
    inputs = pair.randn(1, 4, 3, 8, 10), torch.tensor([9], device=device), pair.randn(1, 60, 24)
    return pair, lambda model: model(*inputs)


@pytest.mark.parametrize("how", ["mask", "plan", "function", "checkpointed", "copied", "compiled"])
def test_a_mask_applies_to_the_video_alone(device, how):
    pair, run = wan(device)
    given = {"plan": anymask.plan(NEAR, (1, 2, 60), (1, 2, 60), device=device), "function": lambda name, tokens: NEAR}
    anymask.diffusers.use(pair.ours, given.get(how, NEAR))
    pair.give_stock("attn1", NEAR, 60)
    if how == "checkpointed":
        pair.ours.enable_gradient_checkpointing()
    if how == "copied":
        original, pair.ours = pair.ours, copy.deepcopy(pair.ours)
        original.zero_grad(), original.requires_grad_(False), [x.zero_() for x in original.parameters()]
    if how == "compiled":
        pair.ours.compile(backend="aot_eager", fullgraph=True)
    pair.check(run)


def test_the_last_call_holds_and_other_models_are_left_alone(calls):
    pair, run = wan("cpu")
    anymask.diffusers.use(pair.ours, NEAR)
    anymask.diffusers.use(pair.ours)
    pair.check(run)
    assert calls == [None] * 4
    assert list(pair.ours.state_dict()) == list(pair.stock.state_dict())


def test_a_joint_sequence_of_text_and_image(device):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 24, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(1, 4, None, 1, 1, axes_dims_rope=(4, 6, 6), **sizes)
    pair, mask = Pair(model, device), masks.with_global_tokens(masks.neighborhood((8, 8), 1), before=9)
    inputs = *(pair.randn(*x) for x in ((2, 64, 4), (2, 9, 24), (2, 8), (2,), (64, 3), (9, 3))),  # fmt: skip
    anymask.diffusers.use(pair.ours, mask)
    dense = {"attention_mask": mask.to_dense(1, 1, 73, 73, device=device)}
    pair.check(lambda model: model(*inputs), lambda model: model(*inputs, joint_attention_kwargs=dense))


def test_a_unet_is_asked_for_a_mask_at_each_resolution(device, calls):
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "block_out_channels": (16, 32)}
    blocks |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "layers_per_block": 1, "norm_num_groups": 8}
    pair, asked = (
        Pair(diffusers.UNet2DConditionModel(cross_attention_dim=24, attention_head_dim=2, **blocks), device),
        [],
    )
    anymask.diffusers.use(pair.ours, lambda name, tokens: asked.append((name[-5:], tokens)))
    inputs, valid = (pair.randn(2, 4, 8, 8), 10, pair.randn(2, 9, 24)), torch.tensor([[1] * 9, [1] * 4 + [0] * 5])
    pair.check(lambda model: model(*inputs, encoder_attention_mask=valid.to(device)))
    assert len(calls) == 8 and set(asked) == {("attn1", 64), ("attn1", 16)}


def test_a_layer_that_attends_to_each_batch_entry_in_turn(calls):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "pooled_projection_dim": 16, "text_embed_dim": 16}
    model = diffusers.MochiTransformer3DModel(num_layers=1, in_channels=4, time_embed_dim=4, **sizes)
    anymask.diffusers.use(model, mask := masks.window(3, 3))
    model(torch.randn(2, 4, 2, 8, 8), torch.randn(2, 16, 16), torch.ones(2), torch.ones(2, 16, dtype=torch.bool))
    assert [given is mask for given in calls] == [False, True, True]  # the first pools the text


def test_a_vae_that_calls_pytorch_itself(calls):
    pair = Pair(diffusers.AutoencoderKLWan(base_dim=4, z_dim=2, dim_mult=[1, 1], temperal_downsample=[False]), "cpu")
    anymask.diffusers.use(pair.ours)
    latents = pair.randn(1, 2, 1, 4, 4)
    pair.check(lambda model: model.decode(latents))
    assert calls


def test_a_layer_that_anymask_cannot_run_is_reported():
    layer = diffusers.models.attention_processor.Attention(
        16, processor=diffusers.models.attention_processor.AttnProcessor()
    )
    anymask.diffusers.use(layer)
    with pytest.warns(UserWarning, match="anymask cannot run it"):
        layer(torch.randn(1, 5, 16))
    anymask.diffusers.use(layer, masks.causal())
    with pytest.raises(ValueError, match="mask is given"):
        layer(torch.randn(1, 5, 16))


def test_a_mask_is_refused_where_text_joins_only_the_keys():
    kinds = diffusers.models.attention_processor
    layer = kinds.Attention(32, added_kv_proj_dim=8, norm_num_groups=2, processor=kinds.AttnAddedKVProcessor2_0())
    anymask.diffusers.use(layer, masks.causal())
    with pytest.raises(ValueError, match="adds the text to its keys"):
        layer(torch.randn(1, 32, 3, 3), torch.randn(1, 5, 8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a pipeline",), "model is a str"),
        ((torch.nn.Linear(1, 1),), "no attention"),
        ((torch.nn.ReLU(), 3), "mask is"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        anymask.diffusers.use(*arguments)
