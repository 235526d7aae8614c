"""Published models' kernels compile and fit on every supported card, checked with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The most bytes that a block may have, by compute capability.
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
TENSOR_MEMORY_COLUMNS = 512  # of sm_100

NEMOTRON_H = {"model_type": "nemotron_h", "hybrid_override_pattern": "M*-", "n_groups": 8}
LARGEST_HEADS = {
    "nemotron-nano-12b-v2": {
        "hidden_size": 5120,
        "intermediate_size": 20480,
        "num_attention_heads": 40,
        "mamba_num_heads": 128,
        "mamba_head_dim": 80,
        "ssm_state_size": 128,
    },
    "nemotron-h-47b": {
        "hidden_size": 8192,
        "intermediate_size": 30720,
        "num_attention_heads": 64,
        "mamba_num_heads": 256,
        "mamba_head_dim": 64,
        "ssm_state_size": 256,
    },
}
REFUSED = {"zamba2-7b-legacy"}  # zamba2-7b has its shapes


@pytest.fixture
def largest_heads(tmp_path):
    for name, sizes in LARGEST_HEADS.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(NEMOTRON_H | sizes))
    return sorted(tmp_path.iterdir())


def check_fit(capability, configs, pattern="*", dtype="bfloat16"):
    """Returns the names of the kernels that were compiled."""
    arguments = map(str, [capability, dtype, pattern, *configs])
    command = [sys.executable, "-m", "tests.kernels.published_shapes", *arguments]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)
    largest = max(kernels, key=lambda kernel: kernel["shared"])
    print(f"sm_{capability}: {len(kernels)} kernels, of which the largest is {largest}")
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[capability]] == []
    assert max(kernel["tensor_memory"] for kernel in kernels) <= TENSOR_MEMORY_COLUMNS
    return {kernel["name"] for kernel in kernels}


def test_the_largest_heads_decode_on_the_smallest_card(largest_heads):
    name = "mamba2_decode.decode float32"
    assert check_fit(86, largest_heads, name) == {name}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_published_shape_fits_in_every_state_dtype(capability, largest_heads):
    if not (shared := os.environ.get("STATELINE_SHARED")):
        pytest.skip("needs STATELINE_SHARED")
    configs = [
        path
        for folder in ("models", "quantized")
        for path in sorted(Path(shared, folder).glob("*/config.json"))
        if path.parent.name not in REFUSED
    ]
    names = check_fit(capability, configs + largest_heads)
    recurrent = ["mamba1._selective_scan"] + [
        f"{kind}_{kernel}"
        for kind in ("mamba2", "delta_net")
        for kernel in ("decode.decode", "verify.verify", "prefill.scan")
    ]
    states = ("float32", "float16", "bfloat16")
    assert {f"{kernel} {state}" for kernel in recurrent for state in states} <= names
    assert {f"{kernel} int8" for kernel in recurrent[1:]} <= names


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("model_type", ["kimi_linear", "olmo_hybrid"])
def test_models_whose_defaults_are_their_published_sizes_fit(model_type, capability, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    names = check_fit(capability, [config])
    assert {"delta_net_prefill.solve_chunks", "delta_net_decode.decode int8"} <= names
    assert ("latent_attention._attend_to_latents" in names) == (model_type == "kimi_linear")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "kind"), [("mamba2", "mamba2"), ("qwen3_next", "delta_net")]
)
def test_a_float32_model_fits_the_smallest_card(model_type, kind, tmp_path):
    """These defaults are Codestral's and Qwen3-Next's sizes."""
    (config := tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    names = check_fit(86, [config], f"{kind}_*", "float32")
    kernels = ("decode.decode", "verify.verify", "prefill.scan")
    assert {f"{kind}_{kernel} float32" for kernel in kernels} <= names
    assert ("mamba2_prefill.fill_ring" in names) == (kind == "mamba2")
