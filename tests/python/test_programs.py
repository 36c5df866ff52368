"""The command line and the examples, as a user runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parents[1] / "examples"


def run(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


def output_of(*arguments, **environment):
    result = run(*arguments, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_info_explains_each_back_end():
    lines = output_of("-m", "anymask", "info", CUDA_VISIBLE_DEVICES="").splitlines()
    assert [line.split()[:2] for line in lines[1:]] == [
        *([name, "cannot"] for name in ("hopper", "portable", "generic")),
        ["cpu", "works:"],
    ]


def test_bench_times_anymask_beside_pytorch(tmp_path):
    output_of("-m", "anymask", "bench", "--only", "causal-d64", "--json", tmp_path / "rows.json")
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert {"anymask", "sdpa-flash"} <= set(row["forward_us"])
    assert "matches none" in run("-m", "anymask", "bench", "--only", "nothing").stderr


@pytest.mark.parametrize("name", ["baseline", "avx2", "avx512"])
def test_each_instruction_set(name):
    if "runs only" in run("-m", "anymask", "info", ANYMASK_CPU_ISA=name).stderr:
        pytest.skip(f"this processor has no {name}")
    chosen = "cpu-bfloat16 and (random or extreme)"
    assert " passed" in output_of("-m", "pytest", TESTS / "test_attention.py", "-k", chosen, ANYMASK_CPU_ISA=name)


def test_the_gallery_is_what_its_script_makes(tmp_path):
    docs = TESTS.parents[1] / "docs"
    output_of(docs / "make_gallery.py", tmp_path)
    assert (tmp_path / "gallery.md").read_text() == (docs / "gallery.md").read_text()


def test_the_chart_is_drawn_from_the_saved_results(tmp_path):
    docs = TESTS.parents[1] / "docs"
    output_of(docs / "make_chart.py", tmp_path / "speed.svg")
    assert (tmp_path / "speed.svg").read_text() == (docs / "speed.svg").read_text()


def test_training_follows_the_dense_mask():
    assert "dropping" in output_of(EXAMPLES / "train_packed.py", "--steps", 10, "--drop", 0.5)


def needs_model(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_draft_trees_give_the_greedy_tokens():
    needs_model("HuggingFaceTB/SmolLM2-135M")
    assert "equal greedy decoding" in output_of(EXAMPLES / "draft_trees.py", "--device", "cpu", "--tokens", 24)


def test_all_blocks_as_lists_give_the_full_perplexity():
    needs_model("HuggingFaceTB/SmolLM2-135M")
    lines = output_of(EXAMPLES / "top_blocks.py", "--tokens", 384, "--top", 6, 3).splitlines()
    full, all_blocks, three = (float(line.split()[1]) for line in lines[2:])
    assert all_blocks == pytest.approx(full, rel=0.01) and three != full and three < 2 * full


def test_packed_texts_have_their_own_perplexities(tmp_path):
    needs_model("openai-community/gpt2")
    assert "12 layers" in output_of(EXAMPLES / "packed_perplexity.py", "--save", tmp_path / "layers.pt")
    assert "layer 10" in output_of(EXAMPLES / "real_scores.py", tmp_path / "layers.pt")


def test_one_prompt_gives_the_gradients_of_a_batch_of_copies():
    pytest.importorskip("transformers")
    lines = output_of(EXAMPLES / "shared_prompt.py", "--prompt", 200, "--answers", 3, 20, CUDA_VISIBLE_DEVICES="")
    assert float(lines.splitlines()[-1].split()[3]) < 1e-4


def test_a_video_transformer_runs_under_a_window():
    pytest.importorskip("diffusers")
    assert "in the window" in output_of(EXAMPLES / "video_window.py", CUDA_VISIBLE_DEVICES="")


def test_sharded_training_follows_one_process():
    pytest.importorskip("transformers")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
    lines = output_of(*torchrun, EXAMPLES / "train_sharded.py", "--steps", 4, "--length", 512, CUDA_VISIBLE_DEVICES="")
    sharded, alone = zip(*(map(float, line.split()[1:]) for line in lines.splitlines()[-4:]), strict=True)
    assert sharded == pytest.approx(alone, abs=2e-4) and alone[-1] < alone[0]
