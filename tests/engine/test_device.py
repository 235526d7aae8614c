"""What start-up chooses where the user leaves it open: the dtypes and the kernels."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks import state_drift
from tests.engine.parity import make_llm


@pytest.mark.parametrize(
    ("kind", "configured", "argument", "expected"),
    [
        ("mamba", None, "auto", "float16"),
        ("mamba2", None, "auto", "float16"),
        ("qwen3_next", None, "auto", "float16"),
        ("nemotron_h", None, "auto", "float32"),
        ("nemotron_h", "auto", "auto", "float32"),
        ("nemotron_h", "float16", "auto", "float16"),
        ("nemotron_h", None, "bfloat16", "bfloat16"),
    ],
)
def test_the_state_of_a_bfloat16_model(checkpoint, kind, configured, argument, expected):
    arguments = {"dtype": "bfloat16", "mamba_ssm_cache_dtype": argument}
    llm = make_llm(
        checkpoint(kind), hf_overrides={"mamba_ssm_cache_dtype": configured}, **arguments
    )
    assert llm.facts.state_dtype == expected


@pytest.mark.slow
@pytest.mark.parametrize("model", state_drift.MODELS)
def test_the_default_state_drifts_little_more_than_the_noise(model):
    errors = state_drift.measure(model, time_constant=10_000, positions=[8000])
    assert errors.default[0] < 1.5 * errors.noise[0]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("native", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_avx512_keeps_bfloat16_only_with_its_instructions(
    checkpoint, monkeypatch, native, expected
):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    llm = make_llm(checkpoint("llama"), dtype="auto", hf_overrides={"dtype": "bfloat16"})
    assert llm.facts.dtype == expected


def test_a_missing_c_compiler_is_named_with_its_remedy(checkpoint, tmp_path):
    """Triton keeps its driver and its compiler once found, so this needs a process of its own."""
    program = """
import sys, torch
from stateline import LLM
torch.cuda.is_available = lambda: True
torch.cuda.current_device = lambda: 0
torch.cuda.get_device_capability = lambda device: (9, 0)
LLM(sys.argv[1], skip_tokenizer_init=True)
"""
    empty = dict.fromkeys(["PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH"], str(tmp_path))
    environment = {name: value for name, value in os.environ.items() if name != "CC"} | empty
    command = [sys.executable, "-c", program, checkpoint("llama")]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    error = run.stderr.strip().rpartition("\n")[2]
    assert error.startswith("stateline.errors.InvalidArgumentError"), run.stderr
    assert "apt install gcc" in error and "Failed to find C compiler" in error
