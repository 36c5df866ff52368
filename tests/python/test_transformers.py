"""Models under `attn_implementation="anymask"`, against the same weights under eager attention."""

import copy

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import anymask
from anymask import masks

transformers = pytest.importorskip("transformers")
anymask.transformers.register()

SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
CONFIGS = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "head_dim": 8, "first_k_dense_replace": 2},
    "llama4_text": {
        "attention_chunk_size": 10,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 64,
    },
}
REAL = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}


class Pair:
    def __init__(self, model, device):
        self.device = device
        self.eager = model.to(device, torch.float32 if device == "cpu" else torch.float16).eval()
        self.ours = copy.deepcopy(self.eager)
        self.eager.set_attn_implementation("eager")
        self.ours.set_attn_implementation("anymask")
        assert self.ours.config._attn_implementation == "anymask"

    def assert_close(self, ours, eager):
        assert (ours - eager).float().norm() <= (2e-5 if self.device == "cpu" else 1e-2) * eager.float().norm()

    def check(self, real=None, **inputs):
        with torch.no_grad():
            results = [model(**inputs)[0] for model in (self.ours, self.eager)]
        self.assert_close(*(x if real is None else x[real.bool()] for x in results))

    def check_generation(self, **inputs):
        if self.device != "cpu":
            pytest.skip("in 16 bits, near ties may go either way")
        settings = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        assert torch.equal(*(model.generate(**inputs, **settings) for model in (self.ours, self.eager)))

    def padded(self, left, length=70):
        valid = torch.arange(length, device=self.device) < torch.tensor([[length], [23]], device=self.device)
        tokens = torch.randint(5, 90, (2, length), device=self.device)
        return {"input_ids": tokens, "attention_mask": (valid.flip(1) if left else valid).long()}

    def packed(self):
        positions = torch.cat([torch.arange(n, device=self.device) for n in (30, 5, 65)])[None]
        return {"input_ids": torch.randint_like(positions, 5, 90), "position_ids": positions, "use_cache": False}


def pretrained(loader, name):
    try:
        return loader.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def decoder(name, device):
    if name in REAL:
        return Pair(pretrained(transformers.AutoModelForCausalLM, REAL[name]), device)
    config = transformers.AutoConfig.for_model(name, **(SMALL | CONFIGS[name]))
    return Pair(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="anymask"), device)


@pytest.fixture
def structured_only(monkeypatch):
    for name in "from_function", "dense":
        monkeypatch.setattr(anymask.masks, name, lambda *_: pytest.fail("a mask was evaluated pair by pair"))


@pytest.mark.parametrize("name", [*CONFIGS, *REAL])
def test_padded_and_packed_batches(device, name, structured_only):
    pair = decoder(name, device)
    for left in False, True:
        inputs = pair.padded(left)
        pair.check(inputs["attention_mask"], **inputs)
    pair.check(**pair.packed())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [*CONFIGS, *REAL])
def test_greedy_generation(name, cache):
    if (name, cache) == ("llama4_text", "static"):
        pytest.skip("transformers cannot make chunked masks for a static cache, under eager attention either")
    pair = decoder(name, "cpu")
    pair.check_generation(**pair.padded(left=True, length=30), cache_implementation=cache)


@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
def test_steps_over_a_cache(device, cache):
    pair = decoder("gemma2", device)
    tokens, valid = pair.padded(left=True, length=600).values()

    def steps(model):
        past = getattr(transformers, cache)(
            config=model.config, **({"max_cache_len": 700} if cache == "StaticCache" else {})
        )
        pieces = [(0, 590), (590, 598), (598, 599), (599, 600)]
        return torch.cat([model(tokens[:, a:b], valid[:, :b], past_key_values=past)[0] for a, b in pieces], 1)

    with torch.no_grad():
        pair.assert_close(*(steps(model)[valid.bool()] for model in (pair.ours, pair.eager)))


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_training(device, name, checkpointing):
    pair = decoder(name, device)
    inputs = pair.packed()

    def gradients(model):
        if checkpointing:
            model.gradient_checkpointing_enable()
        model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    pair.assert_close(gradients(pair.ours), gradients(pair.eager))


def test_bert(device, structured_only):
    pair = Pair(pretrained(transformers.AutoModelForMaskedLM, "google-bert/bert-base-uncased"), device)
    pair.check(**pair.padded(left=False))


def test_bert_packed_by_a_users_mask(device):
    pair = Pair(pretrained(transformers.AutoModelForMaskedLM, "google-bert/bert-base-uncased"), device)
    tokens, positions, _ = pair.packed().values()
    visible = anymask.masks.documents_from_positions(positions).to_dense(1, 1, 100, 100)
    additive = torch.zeros_like(visible, dtype=pair.eager.dtype).masked_fill(
        ~visible, torch.finfo(pair.eager.dtype).min
    )
    pair.check(input_ids=tokens, position_ids=positions, attention_mask=additive)
    with torch.no_grad():
        pair.assert_close(*(pair.ours(tokens, mask, position_ids=positions)[0] for mask in (visible, additive)))


def test_gemma_3_with_images(device, structured_only):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 32, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=SMALL | MIXED, vision_config=vision, mm_tokens_per_image=16, image_token_index=3
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    pair = Pair(model, device)
    inputs = pair.padded(left=True)
    inputs["input_ids"][0, 4:20] = inputs["input_ids"][0, 30:46] = inputs["input_ids"][1, 50:66] = 3
    inputs["token_type_ids"] = (inputs["input_ids"] == 3).long()
    inputs["pixel_values"] = torch.randn(3, 3, 32, 32, device=device, dtype=pair.eager.dtype)
    pair.check(inputs["attention_mask"], **inputs)
    if device == "cpu":
        pair.check_generation(**inputs)


@pytest.mark.parametrize("name", ["bart", "t5"])
def test_cross_attention(name):
    sizes = {
        "bart": {
            "encoder_layers": 1,
            "decoder_layers": 2,
            "encoder_ffn_dim": 32,
            "decoder_ffn_dim": 32,
            "init_std": 0.2,
        },
        "t5": {"num_layers": 2, "d_ff": 32},
    }
    config = transformers.AutoConfig.for_model(name, vocab_size=99, d_model=64, decoder_start_token_id=1, **sizes[name])
    models = [
        transformers.AutoModelForSeq2SeqLM.from_config(copy.deepcopy(config), attn_implementation=kind)
        for kind in ("eager", "anymask")
    ]
    pair = Pair(models[0], "cpu")
    models[1].load_state_dict(models[0].state_dict())
    pair.ours = models[1].eval()
    pair.check(**pair.padded(left=False), decoder_input_ids=torch.randint(5, 90, (2, 9)))
    pair.check_generation(**pair.padded(left=False))


def test_t5_trains_on_one_row_of_its_bias():
    config = transformers.T5Config(vocab_size=99, d_model=32, d_ff=32, num_layers=2, dropout_rate=0)
    config.relative_attention_max_distance, config.decoder_start_token_id = 20, 1
    models = [
        transformers.AutoModelForSeq2SeqLM.from_config(copy.deepcopy(config), attn_implementation=kind)
        for kind in ("eager", "anymask")
    ]
    models[1].load_state_dict(models[0].state_dict())
    tokens, saved = torch.randint(5, 90, (2, 2, 77)), []
    models[0](tokens[0], labels=tokens[1]).loss.backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape[-2:]) or x, lambda x: x):
        models[1](tokens[0], labels=tokens[1]).loss.backward()
    assert (77, 77) not in saved
    torch.testing.assert_close(*([x.grad for x in model.parameters()] for model in models), atol=1e-5, rtol=1e-3)


def test_a_model_that_adds_the_mask_itself_gets_a_real_one():
    config = transformers.BloomConfig(vocab_size=99, hidden_size=32, n_layer=1, n_head=4, initializer_range=0.3)
    model = transformers.BloomForCausalLM(config).eval()
    tokens = torch.randint(5, 90, (2, 20))
    expected = model(tokens)[0]
    model.config._attn_implementation = "anymask"
    assert torch.equal(model(tokens)[0], expected)


def test_moving_the_mask_nowhere_keeps_its_plan():
    config = transformers.LlamaConfig(attn_implementation="anymask")
    mask = transformers.masking_utils.create_causal_mask(config, torch.empty(1, 5, 8), None, None)
    assert mask.to("cpu", non_blocking=True).detach().contiguous() is mask
    assert torch.equal(mask.to(torch.float64) == 0, torch.ones(1, 1, 5, 5).tril().bool())


def test_an_unknown_mask_function_is_evaluated():
    config, ids = transformers.LlamaConfig(attn_implementation="anymask"), torch.randint(3, (2, 50))
    given = (torch.empty(2, 50, 8), None, None)
    extra = {"and_mask_function": lambda b, h, i, j: ids[b, i] >= ids[b, j]}
    mask = transformers.masking_utils.create_causal_mask(config, *given, **extra)
    assert torch.equal(mask == 0, (ids[:, None, :, None] >= ids[:, None, None]).tril())


@pytest.mark.parametrize("how", ["padded", "a user's mask", "offsets"])
def test_a_pass_plans_once(monkeypatch, how):
    pair, plans, fill = decoder("mistral", "cpu"), [], anymask._C.fill_plan
    monkeypatch.setattr(anymask._C, "fill_plan", lambda *arguments: plans.append(fill(*arguments)))
    inputs = pair.padded(left=False)
    if how == "a user's mask":
        inputs["attention_mask"] = torch.randn(2, 1, 70, 70)
    if how == "offsets":
        inputs, offsets = pair.packed(), torch.tensor([0, 30, 35, 100])
        expected = pair.eager(**inputs)[0]
        pair.assert_close(
            pair.ours(**inputs | {"use_cache": True}, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0], expected
        )
    else:
        pair.check(inputs["attention_mask"] if how == "padded" else None, **inputs)
    assert len(plans) == 1


def test_an_edited_mask_is_planned_again():
    pair = decoder("mistral", "cpu")
    with torch.inference_mode():
        tokens, mask = torch.randint(5, 90, (1, 70)), torch.zeros(1, 1, 70, 70)
        for hidden in 0, 40:
            mask[..., :hidden] = -torch.inf
            pair.check(input_ids=tokens, attention_mask=mask)


def test_compiled_model():
    pair = decoder("gemma2", "cpu")
    pair.ours.compile(backend="aot_eager")
    for left in False, True:
        inputs = pair.padded(left)
        pair.check(inputs["attention_mask"], **inputs)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_output_attentions(name):
    pair = decoder(name, "cpu")
    inputs = pair.padded(left=False) | {"output_attentions": True}
    ours, eager = (model(**inputs) for model in (pair.ours, pair.eager))
    for got, expected in zip((ours[0], *ours.attentions), (eager[0], *eager.attentions), strict=True):
        pair.assert_close(got[0], expected[0])


def test_a_mask_stays_sparse_when_it_is_cast_or_moved(device):
    from anymask.transformers._model_mask import make_mask

    mask = make_mask(1, 70, 70)
    for moved in (mask.to(torch.bfloat16), mask.half().to(device, non_blocking=True), mask.to(device=device).float()):
        assert torch.is_floating_point(moved) and moved.behind.planned.device == moved.device
        assert moved.behind.spelled_out is None
        assert torch.equal(moved == 0, torch.ones(1, 1, 70, 70, dtype=torch.bool, device=moved.device).tril())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_models_edit_of_its_mask_is_honoured(mode):
    from anymask.transformers._attend import attend
    from anymask.transformers._model_mask import make_mask

    with mode():
        mask, (q, k, v) = make_mask(1, 9, 9), torch.randn(3, 1, 1, 9, 8)
        mask[..., 1:].fill_(-torch.inf)
        torch.testing.assert_close(attend(torch.nn.Module(), q, k, v, mask)[0][:, :, 0], v[:, :, 0].expand(1, 9, 8))


def own_mask(device):
    """Answers that share a prompt, and the same as an additive tensor."""
    mask = masks.causal() & (masks.prefix(20) | masks.documents(torch.arange(70, device=device) // 16))
    return mask, torch.where(mask.to_dense(2, 1, 70, 70), 0, -torch.inf)


@pytest.mark.parametrize("form", ["mask", "plan", "block mask", "by layer type"])
@pytest.mark.parametrize("name", ["gemma2", "gpt2"])
def test_a_mask_of_ones_own_replaces_the_models(device, name, form):
    if (name, form) == ("gpt2", "by layer type"):
        pytest.skip("it has one type of layer")
    pair, (mask, additive) = decoder(name, device), own_mask(device)
    visible, tokens = additive == 0, pair.padded(left=False)["input_ids"]
    given = {
        "mask": lambda: mask,
        "plan": lambda: anymask.plan(mask, (2, 1, 70), (2, 1, 70)),
        "block mask": lambda: create_block_mask(lambda b, h, i, j: visible[b, 0, i, j], 2, 1, 70, 70, device),
        "by layer type": lambda: dict.fromkeys(MIXED["layer_types"], mask),
    }[form]()
    with torch.no_grad():
        expected = pair.eager(tokens, attention_mask=additive.to(pair.eager.dtype))[0]
        pair.assert_close(pair.ours(tokens, attention_mask=given)[0], expected)


def test_a_mask_of_ones_own_over_a_cache_and_for_each_head():
    pair, tokens = decoder("llama", "cpu"), torch.randint(5, 90, (2, 70))
    starts = torch.tensor([0, 50]).view(1, 2, 1, 1).expand(1, 2, 10, 1)
    mask = masks.causal() & masks.intervals(starts, torch.full_like(starts, 70))
    additive = torch.where(mask.to_dense(2, 4, 10, 70), 0, -torch.inf)
    with torch.no_grad():
        results = [
            model(tokens[:, 60:], given, past_key_values=model(tokens[:, :60]).past_key_values)[0]
            for model, given in ((pair.ours, mask), (pair.eager, additive))
        ]
    pair.assert_close(*results)


def test_a_mask_for_a_model_that_has_left_anymask_is_refused():
    pair = decoder("llama", "cpu")
    pair.ours.set_attn_implementation("sdpa")
    with pytest.raises(TypeError, match="attention is 'sdpa'"):
        pair.ours(torch.ones(1, 9, dtype=torch.long), attention_mask=masks.causal())


def test_offsets_run_on_through_a_batch(device):
    pair = decoder("llama", device)
    offsets = torch.tensor([0, 30, 70, 75, 140, 140], device=device)
    positions = torch.cat([torch.arange(n) for n in offsets.diff().tolist()]).view(2, 70).to(device)
    inputs = {"input_ids": torch.randint_like(positions, 5, 90), "position_ids": positions}
    with torch.no_grad():
        got = pair.ours(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0]
        pair.assert_close(got, pair.eager(**inputs, use_cache=False)[0])


def test_the_texts_offsets_do_not_reach_a_vision_tower():
    vision = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4, "initializer_factor": 3.0}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=SMALL | {"model_type": "llama"}, image_token_index=3
    )
    pair, offsets = Pair(transformers.LlavaModel(config), "cpu"), torch.tensor([0, 1, 17])  # both have 17 tokens
    inputs = {"input_ids": torch.tensor([[7] + [3] * 16]), "position_ids": torch.tensor([[0, *range(16)]])}
    inputs |= {"pixel_values": torch.randn(1, 3, 16, 16), "use_cache": False}
    pair.check(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def test_a_sliding_window_of_zero():
    experts = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
    pair = Pair(transformers.Qwen2MoeModel(transformers.Qwen2MoeConfig(**SMALL, **experts)), "cpu")
    inputs = pair.padded(left=True)
    pair.check(inputs["attention_mask"], **inputs)


INDEXER = {"mlp_layer_types": ["dense"] * 2, "index_head_dim": 16}
SPARSE = {
    "deepseek_v32": CONFIGS["deepseek_v3"] | INDEXER | {"index_topk": 12, "index_n_heads": 8},
    "minimax_m3_vl_text": INDEXER
    | {"rotary_dim": 8, "dense_intermediate_size": 48, "index_n_heads": 2, "layer_types": ["minimax_m3_sparse"] * 2}
    | {"index_block_size": 8, "index_topk_blocks": 3},
}


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("name", SPARSE)
def test_models_that_choose_their_keys(name, left, structured_only):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {name}")
    # In a later layer, the choice could depend on what padding tokens gave in the first.
    options = {key: x[:1] if key.endswith("types") else x for key, x in (SMALL | SPARSE[name]).items()}
    config = transformers.AutoConfig.for_model(name, **options | {"num_hidden_layers": 1})
    pair = Pair(transformers.AutoModel.from_config(config), "cpu")
    inputs = pair.padded(left)
    pair.check(inputs["attention_mask"], **inputs)


@pytest.mark.parametrize("name", ["bloom", "gpt_neo"])
def test_a_model_that_cannot_use_anymask_says_so(name):
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(name, **sizes, attention_types=[[["global", "local"], 1]])
    with pytest.warns(UserWarning, match=r"anymask will not run \w+: .* not used by \w+Attention"):
        model = transformers.AutoModel.from_config(config, attn_implementation="anymask")
    assert model(torch.ones(1, 9, dtype=torch.long))[0].isfinite().all()


@pytest.mark.parametrize("given", ["padded", "packed", "own"])
def test_compiled_as_one_graph(given, structured_only):
    pair = decoder("gemma2", "cpu")
    torch.compiler.reset()
    pair.ours.compile(backend="aot_eager", fullgraph=True)
    inputs = pair.packed() if given == "packed" else pair.padded(left=False) | {"use_cache": False}
    if given != "own":
        return pair.check(inputs.get("attention_mask"), **inputs)
    mask, additive = own_mask("cpu")
    with torch.no_grad():
        expected = pair.eager(**inputs | {"attention_mask": additive})[0]
        pair.assert_close(pair.ours(**inputs | {"attention_mask": mask})[0], expected)


def test_an_unknown_mask_function_is_compiled():
    config, ids = transformers.LlamaConfig(attn_implementation="anymask"), torch.randint(3, (2, 50))

    def visible(embeddings):
        extra = {"and_mask_function": lambda b, h, i, j: ids[b, i] >= ids[b, j]}
        return transformers.masking_utils.create_causal_mask(config, embeddings, None, None, **extra) == 0

    got = torch.compile(visible, backend="aot_eager", fullgraph=True)(torch.empty(2, 50, 8))
    assert torch.equal(got, (ids[:, None, :, None] >= ids[:, None, None]).tril())


def test_a_sink_for_each_query():
    from anymask.transformers._attend import attend

    inputs = [torch.randn(2, 3, 20, dim, requires_grad=True) for dim in (8, 8, 8, 1)]
    mask = masks.causal() & ~masks.prefix(2)  # the first rows see nothing
    fused, plain = (
        attend(torch.nn.Module(), *inputs[:3], mask, sinks=inputs[3], output_attentions=spelled_out)[0]
        for spelled_out in (False, True)
    )
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.square().sum(), inputs)) for x in (fused, plain)))


def test_other_implementations_still_compile_as_one_graph():
    pair = decoder("gemma2", "cpu")
    pair.ours.set_attn_implementation("eager")
    torch.compiler.reset()
    pair.ours.compile(backend="eager", fullgraph=True)
    pair.check(**pair.packed())


def test_a_compiled_model_that_computes_with_its_mask():
    config = transformers.BloomConfig(vocab_size=99, hidden_size=32, n_layer=1, n_head=4, initializer_range=0.3)
    model, tokens = transformers.BloomModel(config).eval(), torch.randint(5, 90, (2, 20))
    expected = model(tokens)[0]
    model.config._attn_implementation = "anymask"
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(tokens, use_cache=False)[0], expected)


def test_exported_for_any_length():
    pair, length = decoder("mistral", "cpu"), torch.export.Dim("length", min=30, max=999)
    shapes = {"input_ids": {1: length}, "attention_mask": {1: length}, "use_cache": None}
    program = torch.export.export(pair.ours, (), pair.padded(False) | {"use_cache": False}, dynamic_shapes=shapes)
    assert "anymask.attention" in program.graph_module.code
    pair.ours, inputs = program.module(), pair.padded(left=True, length=200)
    pair.check(inputs["attention_mask"], **inputs, use_cache=False)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_continuous_batching(monkeypatch, device, name):
    if not hasattr(transformers, "ContinuousBatchingConfig"):
        pytest.skip("this version of transformers has no settings for continuous batching")
    from anymask.transformers import _batching

    cache_tokens = []

    def attend(q, k_cache, *args, **kwargs):
        cache_tokens.append(k_cache.shape[0] * k_cache.shape[2])
        return anymask.paged_attention(q, k_cache, *args, **kwargs)

    monkeypatch.setattr(_batching, "paged_attention", attend)
    pair, prompts = decoder(name, device), [torch.randint(5, 90, (n,)).tolist() for n in (5, 50, 1, 17)]
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    settings = {page: 16, "num_blocks": 64, "max_batch_tokens": 32, "use_cuda_graph": False, "return_logprobs": True}
    greedy = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    results = pair.ours.generate_batch(prompts, greedy, transformers.ContinuousBatchingConfig(**settings)).values()
    for prompt, result in zip(prompts, results, strict=True):
        with torch.no_grad():
            logits = pair.eager(torch.tensor([prompt + result.generated_tokens], device=device)).logits
        expected = logits[0, len(prompt) - 1 : -1].float().log_softmax(-1).cpu()[range(6), result.generated_tokens]
        pair.assert_close(torch.tensor(result.logprobs), expected)
    assert {tokens > 200 for tokens in cache_tokens} == {True, name == "llama"}  # only a window's keys are gathered
