"""Runs a tiny, random model of each of transformers' types on anymask, and compares it with eager attention.

A type is skipped if it cannot be shrunk, or does not run under eager attention on the inputs that are guessed for it.
It fails if any type differs or raises.
"""

import argparse
import collections
import contextlib
import copy
import inspect
import re
import signal
import sys
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor

import anymask
from anymask import masks

LENGTH, MOST_PARAMETERS, SECONDS = 40, 60_000_000, 40

# Settings whose names match are lowered to these values.
COUNTS = {
    r"vocab_size(_per_layer_input)?": 128,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|n_inner|mlp_dim": 64,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(encoder|decoder)_layers|depth": 4,
    r"(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_(tok|token)|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"(q|kv)_lora_rank": 16,
    r"sliding_window|attention_chunk_size|index_topk": 12,
}
WIDTH = r"hidden_size|d_model|n_embd|embed_dim|embedding_size|dim"
HEADS = r"(num|n)_(attention_|key_value_|kv_)?heads?|(encoder|decoder)_attention_heads|index_n_heads"

# Each is tried in turn, since much may depend on a width or a head dim.
WAYS_TO_SHRINK = [
    COUNTS | {WIDTH: 64, HEADS: 4, "head_dim|d_kv": 16, "image_size": 64},
    COUNTS | {WIDTH: 256, HEADS: 2},
    COUNTS | {WIDTH: 128, HEADS: 2},
    COUNTS,
]


def shrink(config: Any, limits: dict[str, int]) -> Any:
    layers = vars(config).get("num_hidden_layers")
    for name, value in list(vars(config).items()):
        limit = next((size for pattern, size in limits.items() if re.fullmatch(pattern, name)), None)
        with contextlib.suppress(Exception):  # a setting may be checked against others
            if isinstance(value, transformers.PreTrainedConfig):
                shrink(value, limits)
            elif type(value) is int and limit is not None:
                setattr(config, name, min(value, limit))
            elif type(value) is int and name.endswith("token_id") and value > 127:
                setattr(config, name, 0 if name == "pad_token_id" else 127)
            elif isinstance(value, list) and len(value) == layers and len(value) > 4:
                setattr(config, name, value[:3] + value[-1:])
    return config


def inputs_for(model: Any) -> dict[str, Any]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {}
    if "input_ids" in takes:
        inputs["input_ids"] = torch.randint(3, 100, (2, LENGTH))
        if "attention_mask" in takes:
            inputs["attention_mask"] = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 9]])).long()
    if model.main_input_name == "pixel_values" or ("pixel_values" in takes and "return_loss" in takes):
        size = getattr(getattr(config, "vision_config", config), "image_size", 64)
        inputs["pixel_values"] = torch.randn(2, 3, *([size] * 2 if isinstance(size, int) else size))
    if model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        inputs["input_features"] = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
    if model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(2, 4000)
    if "use_cache" in takes:
        inputs["use_cache"] = False
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(3, 100, (2, 11))
    return inputs


def first_result(model: Any, inputs: dict[str, Any], real: Tensor | None) -> Tensor:
    torch.manual_seed(0)
    with torch.no_grad():
        result: Tensor = model(**inputs)[0]
    return result[real.bool()] if real is not None and result.shape[:2] == real.shape else result


def build(config: Any, implementation: str) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=implementation)
    return model.float().eval()


def differs(got: Tensor, expected: Tensor) -> bool:
    return not bool((got - expected).norm() <= 1e-3 * expected.norm())


def run_eager(kind: str) -> tuple[Any, Any, dict[str, Any], Tensor]:
    """A configuration that works, with its model, its inputs and its result."""
    problem: Exception = ValueError("it is too large, or its result is not finite")
    for limits in WAYS_TO_SHRINK:
        try:
            config = shrink(transformers.AutoConfig.for_model(kind), limits)
            with torch.device("meta"):
                if build(config, "eager").num_parameters() > MOST_PARAMETERS:
                    continue
            eager = build(config, "eager")
            inputs = inputs_for(eager)
            expected = first_result(eager, inputs, inputs.get("attention_mask")).float()
            if expected.isfinite().all():
                return config, eager, inputs, expected
        except (ImportError, TimeoutError):
            raise
        except Exception as error:
            problem = error
    raise problem


def compare(kind: str) -> tuple[str, str]:
    """A verdict, and its detail."""
    try:
        config, eager, inputs, expected = run_eager(kind)
    except Exception as error:
        return "skipped", repr(error)
    real = inputs.get("attention_mask")
    signal.alarm(4 * SECONDS)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours = build(config, "anymask")
        ours.load_state_dict(eager.state_dict())
        if differs(first_result(ours, inputs, real), expected):
            return "FAILED", "it differs"
        if real is not None and (problem := compare_own_mask(eager, ours, inputs)):
            return "FAILED", problem
    except Exception as error:
        return "FAILED", repr(error)
    said = [str(warning.message) for warning in caught if "anymask" in str(warning.message)]
    return ("matches, and warns", said[-1]) if said else ("matches", "")


def compare_own_mask(eager: Any, ours: Any, inputs: dict[str, Any]) -> str:
    """Wherever a model takes a 4-D mask, a `Mask` must mean the same."""
    mask = masks.causal() & (masks.prefix(5) | masks.chunked(16))
    additive = torch.where(mask.to_dense(2, 1, LENGTH, LENGTH), 0, torch.finfo(torch.float32).min)
    try:
        expected = first_result(eager, inputs | {"attention_mask": additive}, None)
    except Exception:
        return ""
    try:
        got = first_result(ours, inputs | {"attention_mask": mask}, None)
    except Exception as error:
        return f"under a Mask: {error!r}"
    return "it differs under a Mask" if expected.isfinite().all() and differs(got, expected) else ""


def time_out(*_: Any) -> None:
    raise TimeoutError


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="by default, all")
    anymask.transformers.register()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, time_out)
    totals: collections.Counter[str] = collections.Counter()
    for model_type in parser.parse_args().types or sorted(transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES):
        signal.alarm(SECONDS)
        verdict, detail = compare(model_type)
        totals[verdict] += 1
        print(f"{model_type:<32} {verdict:<18} {detail[:150]}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {verdict}" for verdict, n in totals.items()))
    sys.exit(1 if totals["FAILED"] else 0)
